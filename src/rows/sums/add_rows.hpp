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

#include <utility>

#include "core/simd/cache.hpp"
#include "core/simd/few.hpp"
#include "rows/convert.hpp"

namespace hotloop::rows {
inline namespace HOTLOOP_ISA {

/// In a half. Eight sums leave every instruction set registers for the rest.
inline constexpr int most_vectors = 4;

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

/// The sum of the terms in [begin, end), for rows of T that are `width` wide, from the column
/// `first` on. `Half` comes from choose_loop. It calls `store(column, values, count)` for each
/// vector of the sum, where `count` is how many terms counted, and returns that.
template <class T, int Half, class Terms, class Store>
HOTLOOP_INLINE int64_t add_rows(const Terms& terms, int64_t begin, int64_t end, int64_t first,
                                int64_t width, Store store) {
  using Real = decltype(widen(T{}));
  constexpr int lanes = Half * sizeof(Real) < 16 ? 1 : min_of(Half, simd::lanes<Real>);
  constexpr int vectors = Half / lanes;
  using Values = simd::Few<Real, lanes>;
  for (const int64_t last = first + width - Half;; first = min_of(first + 2 * Half, last)) {
    const int64_t second = min_of(first + Half, last);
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
        low[k] = simd::fused(weight, simd::load_few<lanes>(row + first + k * lanes), low[k]);
        high[k] = simd::fused(weight, simd::load_few<lanes>(row + second + k * lanes), high[k]);
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < vectors; ++k) {
      store(first + k * lanes, low[k], count);
      store(second + k * lanes, high[k], count);
    }
    if (vectors < most_vectors || second == last) return count;
  }
}

/// Returns `make.operator()<T, Half>()` for rows of this type and width, or null unless they have
/// any columns and their working type is Real.
template <class Real, class Make>
auto choose_loop(DType dtype, int64_t width, Make make) {
  decltype(make.template operator()<Real, 1>()) chosen = nullptr;
  with_real_type(dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<decltype(widen(T{})), Real>) {
      // The least that covers the width, or else the greatest.
      const auto offer = [&]<int... Halves>(std::integer_sequence<int, Halves...>) {
        int covered = 0;
        ((chosen = width > covered ? make.template operator()<T, Halves>() : chosen,
          covered = 2 * Halves),
         ...);
      };
      constexpr int lanes = simd::lanes<Real>;
      offer(std::integer_sequence<int, 1, min_of(2, lanes), min_of(4, lanes), min_of(8, lanes),
                                  lanes, 2 * lanes, 3 * lanes, most_vectors * lanes>{});
    }
  });
  return chosen;
}

/// add_rows into a row of Real.
template <class Real, class Terms>
class RowAdder {
 public:
  RowAdder(DType dtype, int64_t width)
      : width_(width), loop_(choose_loop<Real>(dtype, width, []<class T, int Half>() -> Loop {
          return add<T, Half>;
        })) {}

  HOTLOOP_INLINE bool is_possible() const { return loop_ != nullptr; }

  HOTLOOP_INLINE int64_t operator()(const Terms& terms, int64_t begin, int64_t end, int64_t first,
                                    Real* sum) const {
    return loop_(terms, begin, end, first, width_, sum);
  }

 private:
  using Loop = int64_t (*)(const Terms&, int64_t, int64_t, int64_t, int64_t, Real*);

  template <class T, int Half>
  static int64_t add(const Terms& terms, int64_t begin, int64_t end, int64_t first, int64_t width,
                     Real* sum) {
    return add_rows<T, Half>(terms, begin, end, first, width,
                             [=](int64_t column, auto values, int64_t) {
                               __builtin_memcpy(sum + column, &values, sizeof values);
                             });
  }

  int64_t width_;
  Loop loop_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::rows
