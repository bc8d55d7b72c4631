// The CPU's inner loop: a weighted sum of scattered rows, kept in registers.
//
// It takes up to eight vectors of columns at a time, as two halves. One half starts where the
// columns do, and the other ends where they do. So any width is a pair of loads of one size, with
// no masks; where the halves overlap, both get the same sum.
//
//   11 columns     [ 0  1  2  3  4  5  6  7 ]
//                            [ 3  4  5  6  7  8  9  10 ]
//
// `Terms` supplies `row(i)`, which is null for a term that does not count; `weight<Real>(i)`; and
// if it `prefetches()`, `later_row(i)`: a row to ask for while on term i, which may be any address.
#pragma once

#include "core/simd/cache.hpp"
#include "core/simd/few.hpp"
#include "rows/convert.hpp"

namespace hotloop::rows {
inline namespace HOTLOOP_ISA {

/// How many terms ahead to prefetch rows of this many bytes.
HOTLOOP_INLINE int64_t terms_ahead(int64_t row_bytes) {
  return min_of<int64_t>(max_of<int64_t>(2 * simd::prefetch_bytes / (row_bytes + 1), 4), 32);
}

/// Of a long row, it asks for the start, and leaves the rest to the processor's own prefetcher.
HOTLOOP_INLINE void prefetch_row(const char* row, int64_t bytes) {
  constexpr int64_t most_bytes = 1024;
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(row) % simd::cache_line);
  for (int64_t done = -lead; done < min_of(bytes, most_bytes); done += simd::cache_line)
    simd::prefetch(simd::unchecked_row(row, done, 1));
}

template <class Real, class Terms>
class RowAdder {
 public:
  /// For rows whose own working type is Real.
  RowAdder(DType dtype, int64_t width) : width_(width) {
    with_real_type(dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<decltype(widen(T{})), Real>) {
        whole_ = add_columns<T, block / 2>;
        rest_ = loop_for<T, block / 2>((width - 1) % block + 1);
      }
    });
  }

  HOTLOOP_INLINE bool is_possible() const { return rest_ != nullptr; }

  /// Writes `width` columns of the sum, from `first` on. Returns how many terms counted.
  HOTLOOP_INLINE int64_t operator()(const Terms& terms, int64_t begin, int64_t end, int64_t first,
                                    Real* sum) const {
    int64_t left = width_;
    for (; left > block; left -= block, first += block)
      whole_(terms, begin, end, first, block, sum);
    return rest_(terms, begin, end, first, left, sum);
  }

 private:
  static constexpr int block = 8 * simd::lanes<Real>;

  using Loop = int64_t (*)(const Terms&, int64_t, int64_t, int64_t, int64_t, Real*);

  template <class T, int Half>
  static Loop loop_for(int64_t width) {
    if constexpr (Half > 1) {
      if (width <= Half) return loop_for<T, Half / 2>(width);
    }
    return add_columns<T, Half>;
  }

  template <class T, int Half>
  static int64_t add_columns(const Terms& terms, int64_t begin, int64_t end, int64_t first,
                             int64_t width, Real* sum) {
    constexpr int lanes = Half * sizeof(Real) < 16 ? 1 : min_of(Half, simd::lanes<Real>);
    constexpr int vectors = Half / lanes;
    using Values = simd::Few<Real, lanes>;
    const int64_t second = first + width - Half;
    Values low[vectors] = {}, high[vectors] = {};
    int64_t count = end - begin;
    for (int64_t i = begin; i < end; ++i) {
      if (terms.prefetches()) {
        const auto ask = [later = terms.later_row(i)](int64_t column) {
          simd::prefetch(simd::unchecked_row(later, column, sizeof(T)));
        };
        for (int k = 0; k < 2 * Half; k += simd::cache_line / sizeof(T))
          ask(k < Half ? first + k : second + k - Half);
        if (Half * sizeof(T) >= 16) ask(second + Half - 1);
      }
      const auto* const row = reinterpret_cast<const T*>(terms.row(i));
      if (row == nullptr) [[unlikely]] {
        --count;
        continue;
      }
      const Values weight = terms.template weight<Real>(i) - Values{};
      for (int k = 0; k < vectors; ++k) {
        low[k] += weight * simd::load_few<lanes>(row + first + k * lanes);
        high[k] += weight * simd::load_few<lanes>(row + second + k * lanes);
      }
    }
    for (int k = 0; k < vectors; ++k) {
      __builtin_memcpy(sum + first + k * lanes, &low[k], sizeof(Values));
      __builtin_memcpy(sum + second + k * lanes, &high[k], sizeof(Values));
    }
    return count;
  }

  int64_t width_;
  Loop whole_ = nullptr;
  Loop rest_ = nullptr;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::rows
