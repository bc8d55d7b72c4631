// The CPU's team for walk.hpp: one thread, which takes four vectors of a row at a time and the rest
// one by one. A row's bits therefore depend on neither the threads nor its address.
#pragma once

#include "core/parallel.hpp"
#include "core/simd/exp.hpp"
#include "core/simd/row.hpp"
#include "loss/walk/walk.hpp"

namespace hotloop::loss {
inline namespace HOTLOOP_ISA {

template <class R>
struct CpuTeam {
  using Real = R;
  using Value = simd::Vec<Real>;

  static constexpr int lanes = simd::lanes<Real>;
  static constexpr int64_t span = 256 * int64_t{lanes};

  /// `Count` vectors from `first` on, which is one of core/simd/row.hpp's places.
  template <class Place, int Count>
  struct At {
    Place first;

    HOTLOOP_INLINE Place vector(int i) const {
      Place place = first;
      place.index += int64_t{i} * lanes;
      return place;
    }

    HOTLOOP_INLINE Group<Value, Count> load(TypedRow<const void> row, Real fill) const {
      Group<Value, Count> group;
      with_elements<Real>(row, [&](const auto* data) __attribute__((always_inline)) {
        for (int i = 0; i < Count; ++i) group[i] = vector(i).or_else(vector(i).load(data), fill);
      });
      return group;
    }

    HOTLOOP_INLINE void store(TypedRow<void> row, const Group<Value, Count>& group) const {
      with_elements<Real>(row, [&](auto* data) __attribute__((always_inline)) {
        for (int i = 0; i < Count; ++i) vector(i).store(data, group[i]);
      });
    }

    /// 1 within the row, and 0 past its end.
    HOTLOOP_INLINE Group<Value, Count> inside() const {
      Group<Value, Count> group;
      for (int i = 0; i < Count; ++i) group[i] = vector(i).or_else(Value{} + 1, Real{0});
      return group;
    }
  };

  template <class Visit>
  HOTLOOP_INLINE static void each(int64_t begin, int64_t end, Visit visit) {
    constexpr int together = 4;
    for (; begin + together * lanes <= end; begin += together * lanes)
      visit(At<simd::Whole, together>{{begin}});
    for (; begin < end; begin += lanes)
      visit(At<simd::Remainder, 1>{{begin, static_cast<int>(min_of<int64_t>(end - begin, lanes))}});
  }

  static constexpr bool leads() { return true; }
  static void sync() {}
  HOTLOOP_INLINE static Real max(Value values) { return simd::max(values); }
  HOTLOOP_INLINE static Real sum(Value values) { return simd::sum(values); }
  HOTLOOP_INLINE static Value exp(Value x) { return simd::exp(x); }
  HOTLOOP_INLINE static Real exp(Real x) { return std::exp(x); }
  HOTLOOP_INLINE static Value tanh(Value x) { return simd::tanh(x); }
  HOTLOOP_INLINE static Value product(Value a, Real b) {
    return simd::fused(a, simd::broadcast(b), Value{});
  }
};

/// Calls `body(Team{}, row)` on rows of `count` logits of this type.
template <class Body>
void walk_rows(int threads, DType dtype, int64_t rows, int64_t count, const Body& body) {
  constexpr int64_t bytes_like_a_logit = 16;  // Mostly its exponential.
  with_dtype<float, double>(real_of(dtype), [&]<class Real>(Real) {
    parallel_for(threads, rows, grain_for((count + 64) * bytes_like_a_logit),
                 [&](Piece piece) __attribute__((flatten)) {
                   for (int64_t row = piece.begin; row < piece.end; ++row)
                     body(CpuTeam<Real>{}, row);
                 });
  });
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::loss
