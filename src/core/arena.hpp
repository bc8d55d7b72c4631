// Carves a workspace into arrays.
//
// A back end runs twice: first with an arena that only adds up, then with one that has the memory.
// It takes its arrays and returns if sizing(), so the size and the carving cannot disagree.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/scalar.hpp"

namespace hotloop {

class Arena {
 public:
  static constexpr std::size_t alignment = 256;

  int batch = 1;  ///< How many arrays take_each takes. See batch.hpp.

  Arena() = default;
  explicit Arena(void* memory) : sizing_(false) {
    const auto address = reinterpret_cast<std::uintptr_t>(memory);
    base_ = static_cast<char*>(memory) + (round_up(address, alignment) - address);
  }

  template <class T>
  HOTLOOP_INLINE T* take(int64_t count) {
    const std::size_t start = used_;
    used_ += round_up(count * sizeof(T), alignment);
    return sizing_ ? nullptr : reinterpret_cast<T*>(base_ + start);
  }

  HOTLOOP_INLINE bool sizing() const { return sizing_; }

  /// What was taken, with room to align a workspace that starts anywhere.
  std::size_t bytes() const { return used_ == 0 ? 0 : used_ + alignment - 1; }

 private:
  char* base_ = nullptr;
  std::size_t used_ = 0;
  bool sizing_ = true;
};

}  // namespace hotloop
