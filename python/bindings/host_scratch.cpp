#include "host_scratch.hpp"

#include <sys/mman.h>

#include <atomic>

namespace hotloop::python {

struct HostScratch::Block {
  explicit Block(std::size_t bytes)
      : bytes(bytes),
        data(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {}
  ~Block() {
    if (data != MAP_FAILED) munmap(data, bytes);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  const std::size_t bytes;
  void* const data;
  std::size_t used = 0;  // By the call that has it.
};

namespace {

// A call takes it away while it runs, so calls on other threads, or nested ones, make their own.
std::atomic<HostScratch::Block*> spare;

}  // namespace

HostScratch::HostScratch() = default;

HostScratch::~HostScratch() {
  if (!block_) return;
  madvise(block_->data, block_->used, MADV_FREE);
  delete spare.exchange(block_.release());
}

void* HostScratch::take(std::size_t bytes) {
  if (!block_) block_.reset(spare.exchange(nullptr));
  if (block_ && block_->bytes < bytes) block_.reset();
  if (!block_) block_ = std::make_unique<Block>(bytes);
  if (block_->data == MAP_FAILED) {
    block_.reset();
    return nullptr;
  }
  block_->used = bytes;
  return block_->data;
}

}  // namespace hotloop::python
