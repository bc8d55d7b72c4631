// A bad index in the data. Both back ends describe one the same way, so both give one message.
#pragma once

#include "core/atomic.hpp"
#include "core/parallel.hpp"
#include "core/strided.hpp"

namespace hotloop {

/// The words of the message. A GPU reports long after the call, so a site must be static.
struct FaultSite {
  const char* operation;
  const char* argument;
  const char* limit;  ///< What the limit counts, such as "rows in the table".
  /// For a fault that is no index: throws the error in place of the usual one.
  void (*raise)(const FaultSite& site, int64_t position, int64_t value) = nullptr;
};

[[noreturn]] void throw_fault(const FaultSite& site, int64_t position, int64_t value,
                              int64_t limit);

/// Warns, once, if a kernel on this GPU met a bad index that synchronize() has yet to report.
void warn_of_unreported_fault(int device);

/// The first item in [begin, end) that `is_bad`, or `end`.
template <class IsBad>
int64_t find_first(int threads, int64_t begin, int64_t end, IsBad is_bad) {
  int64_t from_end = 0;
  parallel_for(threads, end - begin, grain_for(sizeof(int64_t)), [&](Piece piece) {
    for (int64_t i = begin + piece.begin; i < begin + piece.end; ++i) {
      if (!is_bad(i)) continue;
      atomic_raise(&from_end, end - i);
      return;
    }
  });
  return end - from_end;
}

/// The CPU's check, made before anything is written: throws for the first index that `is_bad`.
template <class IsBad>
void check_indices(int threads, const FaultSite& site, const Indices& indices, int64_t limit,
                   IsBad is_bad) {
  const int64_t position =
      find_first(threads, 0, indices.count, [&](int64_t i) { return is_bad(indices[i]); });
  if (position < indices.count) throw_fault(site, position, indices[position], limit);
}

}  // namespace hotloop
