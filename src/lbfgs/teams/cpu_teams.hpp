// On the CPU a team is one thread, with a problem's variables across its vector lanes. There is one
// for each size of problem. Small problems are bound by the latency of each pass's reduction, and
// large ones by bandwidth.
#pragma once

#include "core/parallel.hpp"
#include "core/simd/row.hpp"
#include "hotloop/detail/core/compiled/lane_team.hpp"
#include "lbfgs/problems.hpp"

namespace hotloop::lbfgs {
inline namespace HOTLOOP_ISA {

// A long sum is cut into pieces whether or not threads share it, so that its bits are the same.
inline constexpr int64_t shortest_piece = 1 << 15;
inline constexpr int64_t most_pieces = 256;

template <class T>
struct VectorTeam {
  using Scalar = T;
  using Pack = simd::Vec<T>;

  int64_t n;
  int helpers;  // Threads, itself included.

  template <class Body>
  void each(Body body) const {
    simd::for_each_vector<T>(n, body);
  }

  template <class... Totals>
  static void reduce(Totals&... totals) {
    ((totals.total = simd::fold(totals.part, [](auto a, auto b) { return Totals::combine(a, b); })),
     ...);
  }

  template <class Body>
  HOTLOOP_INLINE T sum_over(Body body) const {
    detail::Sum<VectorTeam> sum;
    each_apart(*this, [&](auto at, auto& own) { own.add(body(at)); }, sum);
    return sum.total;
  }

  static detail::InPlace<T> open(T* row) { return {row}; }
  static detail::InPlace<T> open(detail::InPlace<T> row) { return row; }
  static detail::InPlace<T> blank(T* row) { return {row}; }
  template <class Row>
  static void close(detail::InPlace<T>, Row) {}
  static bool leads() { return true; }

  template <class Body, class... Totals>
  HOTLOOP_INLINE friend void each_apart(const VectorTeam& team, Body body, Totals&... totals) {
    if (team.n > shortest_piece) return team.in_pieces(body, totals...);
    team.each([&](auto at) { body(at, totals...); });
    reduce(totals...);
  }

 private:
  template <class Body, class... Totals>
  [[gnu::noinline]] void in_pieces(Body body, Totals&... totals) const {
    const int64_t grain = round_up(ceil_div(n, most_pieces), shortest_piece);
    T parts[most_pieces][sizeof...(Totals) + 1];
    parallel_by_shares(helpers, n, grain, [&](Piece piece) {
      [&, body](Totals... own) {
        simd::for_each_vector<T>(piece.end - piece.begin, [&, begin = piece.begin](auto at) {
          at.index += begin;
          body(at, own...);
        });
        reduce(own...);
        [[maybe_unused]] T* part = parts[piece.begin / grain];
        ((*part++ = own.total), ...);
      }(Totals{}...);
    });
    for (int64_t i = 0; i < ceil_div(n, grain); ++i) {
      [[maybe_unused]] const T* part = parts[i];
      ((totals.total = Totals::combine(totals.total, *part++)), ...);
    }
  }
};

// A team for a few variables. It keeps its vectors in registers, where a masked store would make
// the next load wait. Its own rows are padded with zeros to `Count`, and aligned.
template <class T, int Count,
          class Base = detail::LaneTeam<T, Count, min_of(Count, simd::lanes<T>)>>
struct ShortTeam : Base {
  using Vector = typename Base::Vector;
  using Base::blank;

  Vector open(const T* row) const {
    Vector vector{};
    simd::for_each_vector<T>(row != nullptr ? this->n : 0, [&](auto at) {
      const simd::Vec<T> values = at.load(row);
      __builtin_memcpy(vector.values + at.index, &values, sizeof(typename Base::Pack));
    });
    return vector;
  }

  void close(const Vector& vector, T* row) const {
    // So few values are stored sooner one by one than they are widened to a vector.
    if constexpr (Count <= 4 && Count < simd::lanes<T>) return Base::close(vector, row);
    simd::for_each_vector<T>(this->n, [&](auto at) {
      simd::Vec<T> values{};
      __builtin_memcpy(&values, vector.values + at.index, sizeof(typename Base::Pack));
      at.store(row, values);
    });
  }

  static detail::InPlace<T> open(detail::InPlace<T> row) { return row; }
  static void close(detail::InPlace<T>, detail::InPlace<T>) {}
};

// The same for a few vectors' worth, which stay in the cache. The caller's rows are copied.
template <class T>
struct PaddedTeam {
  using Scalar = T;
  using Pack = simd::Vec<T>;

  struct Vector {
    Vector() {}  // Only the part in use is written.
    alignas(Pack) T values[most_padded_variables];
  };

  int n;

  template <class Body>
  void each(Body body) const {
    for (int i = 0; i < n; i += simd::lanes<T>) body(simd::Whole{i});
  }

  static void reduce(auto&... totals) { VectorTeam<T>::reduce(totals...); }
  T sum_over(auto body) const { return detail::plain_sum(*this, body); }

  Vector open(const T* row) const {
    Vector vector;
    simd::for_each_vector<T>(n,
                             [&](auto at) { simd::store(vector.values + at.index, at.load(row)); });
    return vector;
  }

  static Vector blank(const T*) { return {}; }

  void close(const Vector& vector, T* row) const {
    simd::for_each_vector<T>(n,
                             [&](auto at) { at.store(row, simd::load(vector.values + at.index)); });
  }

  static detail::InPlace<T> open(detail::InPlace<T> row) { return row; }
  static void close(detail::InPlace<T>, detail::InPlace<T>) {}
  static bool leads() { return true; }
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::lbfgs
