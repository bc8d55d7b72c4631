// The CPU's team for checking/team.hpp: one thread, with one column in each lane of a `Value`. A
// column is a system, or one right-hand side of a system. The `Factors` are in lanes too, or else
// they are one matrix's, which every lane shares.
#pragma once

#include "sparse/checking/team.hpp"
#include "sparse/cpu/factors.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

/// Columns from `first` up to `end`, of which each system has `per_system` in a row.
struct Columns {
  int64_t first;
  int64_t end;
  int64_t per_system = 1;
};

/// The Values that a team needs for itself: what a frontal substitution gathers, its vector, and
/// its copy of the right-hand sides.
inline int64_t team_size(const Uploaded& plan) {
  return round_up<int64_t>(
      2 * int64_t{plan.matrix.n} + int64_t{plan.fronts.most_strips} * strip_rows, 16);
}

template <class T, class V, class Factors>
class CpuTeam {
 public:
  using Scalar = T;
  using Value = V;
  using Real = RealOf<Value>;
  using Condition = decltype(Real{} == 0);
  static constexpr int width = width_of<Value>;
  static constexpr bool writes_anywhere = true;

  // Lanes past the last column repeat it, and write nothing.
  CpuTeam(const Solve& job, const Factors& factors, Columns columns, Value* memory)
      : job_(job),
        factors_(factors),
        gathered_(memory),
        vector_(memory + int64_t{job.plan.fronts.most_strips} * strip_rows),
        count_(static_cast<int>(min_of<int64_t>(width, columns.end - columns.first))) {
    int64_t system = columns.first / columns.per_system;
    int64_t side = columns.first % columns.per_system;
    for (int lane = 0; lane < width; ++lane) {
      systems_[lane] = system;
      rhs_.starts[lane] = job.rhs.row<T>(system, side);
      x_.starts[lane] = job.x.row<T>(system, side);
      if (lane + 1 < count_ && ++side == columns.per_system) ++system, side = 0;
    }
  }

  int lanes() const { return count_; }
  int64_t system(int lane) const { return systems_[lane]; }

  template <class Lanewise>
  static auto in_lane(const Lanewise& values, int lane) {
    return lane_of(values, lane);
  }

  Condition is_active() const {
    return gather<Real>([&](int lane) {
             return RealOf<T>(lane < count_ && job_.is_active(systems_[lane]));
           }) != 0;
  }

  Value& vector(int32_t pivot) const { return vector_[pivot]; }
  auto inverse_pivot(int32_t pivot) const { return factors_.inverse_pivot(pivot); }
  HOTLOOP_INLINE auto value(int32_t position) const { return factors_.value(position); }

  void begin_side(int64_t side) const {
    if constexpr (width > 1) rhs_.read(side * job_.rhs.side_stride, job_.plan.matrix.n, sides_);
  }

  HOTLOOP_INLINE Value rhs(int64_t side, int32_t i) const {
    return width > 1 ? sides_[i] : rhs_(side * job_.rhs.side_stride, i);
  }

  HOTLOOP_INLINE Value x(int64_t side, int32_t i) const { return x_(side * job_.x.side_stride, i); }

  template <class Fetch>
  HOTLOOP_INLINE void set_x(int64_t side, Condition where, Fetch value) const {
    x_.write(side * job_.x.side_stride, job_.plan.matrix.n, bits_of(where) & ((1U << count_) - 1),
             value);
  }

  void solve(bool) const {
    factors_.substitute(vector_, job_.transposed(), gathered_);
    poller_.did(job_.plan.fill);
  }

  template <class Body>
  HOTLOOP_INLINE static void each(int32_t count, Body body) {
    for (int32_t i = 0; i < count; ++i) body(i);
  }

  template <class Fetch, class Use>
  HOTLOOP_INLINE static void each(int32_t count, Fetch fetch, Use use) {
    walk(0, count, fetch, use);
  }

  template <class Fetch, class Use>
  HOTLOOP_INLINE static void walk(int32_t begin, int32_t end, Fetch fetch, Use use) {
    for (int32_t i = begin; i < end; ++i) use(i, fetch(i));
  }

  template <class Body>
  HOTLOOP_INLINE void each_slice(Body body) const {
    const int32_t* const start = job_.equations().start;
    for (int32_t i = 0; i < job_.plan.matrix.n; ++i) body(Slice{start[i], start[i + 1], i, 0});
  }

  template <class... Sums>
  static void total(Slice, Sums&...) {}
  static Sizes<Real> max(Sizes<Real> sizes) { return sizes; }

  template <class Number>
  static Number sum(Number number) {
    return number;
  }

  static bool any(Condition condition) { return bits_of(condition) != 0; }

 private:
  static uint32_t bits_of(Condition condition) {
    if constexpr (width == 1) {
      return condition ? 1 : 0;
    } else {
      return simd::lane_bits(condition);
    }
  }

  const Solve& job_;
  const Factors& factors_;
  Value* const gathered_;
  Value* const vector_;
  Value* const sides_ = vector_ + job_.plan.matrix.n;
  const int count_;
  int64_t systems_[width];
  LaneRows<T, Value> rhs_{{}, job_.rhs.stride};
  LaneRows<T, Value> x_{{}, job_.x.stride};
  mutable InterruptPoller poller_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse
