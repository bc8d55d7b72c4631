// Large arrays on the host are mapped afresh each time that they are allocated, and faulting in
// their pages one by one can take several times as long as the work that fills them.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace hotloop {

/// Asks Linux for huge pages where they lie wholly within this memory. It is only a hint.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t page = std::size_t{2} << 20;
  if (bytes < 2 * page) return;
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(memory) % page;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

}  // namespace hotloop
