// A large workspace on the CPU. malloc gives a block of over 32 MiB straight back to the system, so
// a loop of calls would fault every page of it in again each time, which can take several times as
// long as the work. The process therefore keeps one such block from call to call. In between, its
// pages are marked as free: the system takes them back only if it runs short.
#pragma once

#include <cstddef>
#include <memory>

namespace hotloop::python {

class HostScratch {
 public:
  /// Whether a workspace is too large for malloc to keep, and small enough for this to.
  static bool suits(std::size_t bytes) { return bytes > (16 << 20) && bytes <= (1 << 30); }

  HostScratch();
  ~HostScratch();
  HostScratch(const HostScratch&) = delete;
  HostScratch& operator=(const HostScratch&) = delete;

  /// The memory lasts as long as this object, or until the next take. Null if there is none.
  void* take(std::size_t bytes);

  struct Block;

 private:
  std::unique_ptr<Block> block_;
};

}  // namespace hotloop::python
