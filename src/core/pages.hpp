// Huge pages for large blocks of host memory. With small ones, the faults of a block's first use
// can take longer than the work that is done in it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace hotloop {

/// Only advice, for the whole huge pages inside the block. The system may ignore it.
inline void prefer_huge_pages(void* block, std::size_t bytes) {
  constexpr std::size_t huge_page = 2 << 20;
  if (std::align(huge_page, huge_page, block, bytes) != nullptr)
    madvise(block, bytes - bytes % huge_page, MADV_HUGEPAGE);
}

}  // namespace hotloop
