// The CPU's inner loop: a weighted sum of scattered rows, kept in registers.
//
// It takes as many columns at a time as registers allow, as two halves. One half starts where the
// columns do, and the other ends where they do. So any width is a pair of loads of one size, with
// no masks; where the halves overlap, both get the same sum. A row that is exactly one vector, of
// any size, needs only one half.
//
//   11 columns     [ 0  1  2  3  4  5  6  7 ]
//                            [ 3  4  5  6  7  8  9  10 ]
#pragma once

#include <utility>

#include "core/simd/cache.hpp"
#include "core/simd/few.hpp"
#include "rows/convert.hpp"

namespace hotloop::rows {
inline namespace HOTLOOP_ISA {

/// In a half. The sums then take half of the registers, of which AVX-512 has 32.
inline constexpr int most_vectors = simd::lanes<float> == 16 ? 8 : 4;

inline constexpr int most_terms_ahead = 32;

/// How many terms ahead to prefetch rows of this many bytes.
HOTLOOP_INLINE int64_t terms_ahead(int64_t row_bytes) {
  return min_of<int64_t>(max_of<int64_t>(2 * simd::prefetch_bytes / (row_bytes + 1), 4),
                         most_terms_ahead);
}

/// Of a long row, it asks for the start, and leaves the rest to the processor's own prefetcher.
HOTLOOP_INLINE void prefetch_row(const char* row, int64_t bytes) {
  constexpr int64_t most_bytes = 1024;
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(row) % simd::cache_line);
  for (int64_t done = -lead; done < min_of(bytes, most_bytes); done += simd::cache_line)
    simd::prefetch(simd::unchecked_row(row, done, 1));
}

/// Rows and their weights, as plan.hpp lists them.
template <class Real>
struct Terms {
  const char* const* rows;
  Real* weights;
  const char* const* later_rows;  ///< Those to prefetch while on each, or null.
  int64_t lead;                   ///< Bytes to add to their addresses.

  HOTLOOP_INLINE Terms after(int64_t count) const {
    return {rows + count, weights + count, later_rows != nullptr ? later_rows + count : nullptr,
            lead};
  }
};

/// The columns that the loop takes at a time.
struct Span {
  int half;
  int halves = 2;
};

/// The sum of `count` terms, for rows of T that are `width` wide from the column `first` on. The
/// span comes from choose_loop. It calls `store(column, values)` for each vector of the sum.
template <class T, Span Takes, class Real, class Store>
HOTLOOP_INLINE void add_rows(const Terms<Real> terms, int64_t count, int64_t first, int64_t width,
                             Store store) {
  constexpr int half = Takes.half, halves = Takes.halves;
  constexpr int lanes = half * sizeof(Real) < 16 ? 1 : min_of(half, simd::lanes<Real>);
  constexpr int vectors = half / lanes;
  using Values = simd::Few<Real, lanes>;
  for (const int64_t last = first + width - half;; first = min_of(first + 2 * half, last)) {
    const int64_t second = min_of(first + half, last);
    const auto add = [&](Values(&sums)[2][vectors], int64_t i) __attribute__((always_inline)) {
      if (terms.later_rows != nullptr) {
        constexpr int bytes = halves * half * sizeof(T);
        const char* const later =
            simd::unchecked_row(terms.later_rows[i], first * sizeof(T) + terms.lead, 1);
        for (int k = 0; k < bytes; k += simd::cache_line)
          simd::prefetch(simd::unchecked_row(later, k, 1));
        if (bytes >= 32)
          simd::prefetch(simd::unchecked_row(later, second + half - first - 1, sizeof(T)));
      }
      const Values weight = terms.weights[i] - Values{};
      const auto* const row = reinterpret_cast<const T*>(terms.rows[i]);
      for (int side = 0; side < halves; ++side) {
        const T* columns = row + (side == 0 ? first : second);
        // Or else GCC gives each vector's offset a register of its own, and runs out of them.
        if (vectors > 2) asm("" : "+r"(columns));
        for (int k = 0; k < vectors; ++k)
          sums[side][k] =
              simd::fused(weight, simd::load_few<lanes>(columns + k * lanes), sums[side][k]);
      }
    };
    // So few sums would wait for their own additions, so odd terms then have a second set.
    Values sums[2][vectors] = {}, odd[2][vectors] = {};
    int64_t i = 0;
    for (; vectors <= 2 && i + 1 < count; i += 2) add(sums, i), add(odd, i + 1);
    for (; i < count; ++i) add(sums, i);
#pragma GCC unroll 8
    for (int k = 0; k < vectors; ++k) {
      store(first + k * lanes, vectors <= 2 ? sums[0][k] + odd[0][k] : sums[0][k]);
      if (halves == 2)
        store(second + k * lanes, vectors <= 2 ? sums[1][k] + odd[1][k] : sums[1][k]);
    }
    if (vectors < most_vectors || second == last) return;
  }
}

/// Returns `make.operator()<T, Span>()` for rows of this type and width, or null unless they have
/// any columns and their working type is Real.
template <class Real, class Make>
auto choose_loop(DType dtype, int64_t width, Make make) {
  decltype(make.template operator()<Real, Span{1}>()) chosen = nullptr;
  with_real_type(dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<decltype(widen(T{})), Real>) {
      // The least that covers the width, or else the greatest.
      const auto offer = [&]<int... Halves>(std::integer_sequence<int, Halves...>) {
        int covered = 0;
        ((chosen = width > covered ? make.template operator()<T, Span{Halves}>() : chosen,
          covered = 2 * Halves),
         ...);
      };
      constexpr int lanes = simd::lanes<Real>;
      offer(
          std::integer_sequence<int, 1, min_of(2, lanes), min_of(4, lanes), min_of(8, lanes), lanes,
                                2 * lanes, 3 * lanes, 4 * lanes, min_of(5, most_vectors) * lanes,
                                min_of(6, most_vectors) * lanes, most_vectors * lanes>{});
      const auto offer_whole = [&]<int... Widths>(std::integer_sequence<int, Widths...>) {
        ((chosen = width == Widths ? make.template operator()<T, Span{Widths, 1}>() : chosen), ...);
      };
      offer_whole(std::integer_sequence<int, 1, min_of(4, lanes), min_of(8, lanes), lanes>{});
    }
  });
  return chosen;
}

/// add_rows into a row of Real.
template <class Real>
class RowAdder {
 public:
  RowAdder(DType dtype, int64_t width)
      : width_(width), loop_(choose_loop<Real>(dtype, width, []<class T, Span Takes>() -> Loop {
          return add<T, Takes>;
        })) {}

  HOTLOOP_INLINE bool is_possible() const { return loop_ != nullptr; }

  HOTLOOP_INLINE void operator()(const Terms<Real>& terms, int64_t count, int64_t first,
                                 Real* sum) const {
    loop_(terms, count, first, width_, sum);
  }

 private:
  using Loop = void (*)(const Terms<Real>&, int64_t, int64_t, int64_t, Real*);

  template <class T, Span Takes>
  static void add(const Terms<Real>& terms, int64_t count, int64_t first, int64_t width,
                  Real* sum) {
    add_rows<T, Takes>(terms, count, first, width, [=](int64_t column, auto values) {
      __builtin_memcpy(sum + column, &values, sizeof values);
    });
  }

  int64_t width_;
  Loop loop_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::rows
