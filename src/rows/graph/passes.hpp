// The passes that a graph's operations make around their reductions.
#pragma once

#include "rows/dots/dots.hpp"

namespace hotloop::rows {

/// Divides each upstream gradient among the terms that share it, an element to an item. With
/// `best`, a row of `shares` goes on with the maxima, as Reduction::own wants.
template <class Real>
struct ShareOut {
  TypedSource upstream;
  SpacedSource counts;
  TypedSource best;
  int64_t dim;
  Real* shares;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    const bool is_extreme = best.data != nullptr;
    for (int64_t row = begin / dim, first = begin - row * dim; row * dim < end; ++row, first = 0) {
      const int64_t last = min_of(end - row * dim, dim);
      Real* const to = shares + row * dim * (is_extreme ? 2 : 1);
      const Real* const count = counts.at<Real>(row);
      widen_columns(to, upstream, row, first, last);
      if (is_extreme) {
        widen_columns(to + dim, best, row, first, last);
        for (int64_t j = first; j < last; ++j) to[j] /= max_of<Real>(count[j], 1);
      } else if (const Real all = *count; all > 1) {
        for (int64_t j = first; j < last; ++j) to[j] /= all;
      }
    }
  }

 private:
  HOTLOOP_INLINE static void widen_columns(Real* to, const TypedSource& from, int64_t row,
                                           int64_t first, int64_t last) {
    if (from.bytes == sizeof(Real)) {
      for (int64_t j = first; j < last; ++j) to[j] = from.spaced().at<Real>(row)[j];
    } else {
      for (int64_t j = first; j < last; ++j)
        to[j] = number_at<Real>(from.even_row(row, j), from.dtype);
    }
  }
};

struct ListEdgePairs {
  Lookup targets;
  Lookup senders;  ///< If it has no ids, each edge has its own row.
  SpacedSource source;
  SpacedSource upstream;
  int64_t width;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end, Pair* pairs) const {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t to = targets.ids.listed(i);
      const int64_t from = senders.count() > 0 ? senders.ids.listed(i) : i;
      const bool counts = targets.names_row(to) && senders.names_row(from);
      pairs[i - begin] =
          counts ? Pair{source.at<char>(from), upstream.at<char>(to), width} : Pair{};
    }
  }
};

/// The elementwise steps of a softmax over edges, a score to an item. With s for the scores, y for
/// their softmax and g for its gradient, `per_edge` and `per_node` are dense scratch:
///
///   forward    per_node = max(s);   per_edge = exp(s - per_node);   per_node = sum(per_edge);
///              y = per_edge / per_node
///   backward   per_edge = y g;   per_node = sum(per_edge);   the gradient is y (g - per_node)
template <class Real>
struct SoftmaxStep {
  enum class Stage : std::uint8_t { exponentiate, divide, multiply, subtract };

  Stage stage;
  Lookup lookup;
  int64_t heads;
  TypedSource given;  ///< s, or y.
  TypedSource upstream;
  TypedSink out;
  Real* per_edge;
  Real* per_node;

  /// Takes an edge's heads from `first` up to `last`. `T` is the scores' type, or void if that is
  /// to be looked up for each. `exp` is for the device to supply.
  template <class T, class Exp>
  HOTLOOP_INLINE void take(int64_t edge, int64_t first, int64_t last, Exp exp) const {
    const auto read = [&](const TypedSource& from, int64_t head) -> Real {
      if constexpr (std::is_void_v<T>) {
        return number_at<Real>(from.even_row(edge, head), from.dtype);
      } else {
        return widen(from.spaced().at<T>(edge)[head]);
      }
    };
    const auto write = [&](auto result) {
      for (int64_t head = first; head < last; ++head) {
        if constexpr (std::is_void_v<T>) {
          store_number(out.even_row(edge, head), out.dtype, result(head));
        } else {
          out.spaced().template at<T>(edge)[head] = narrow<T>(result(head));
        }
      }
    };
    Real* const own = per_edge + edge * heads;
    const auto keep = [&](auto result) {
      for (int64_t head = first; head < last; ++head) own[head] = result(head);
    };
    if (stage == Stage::multiply)
      return keep([&](int64_t head) { return read(given, head) * read(upstream, head); });

    const int64_t node = lookup.ids.listed(edge);
    if (!lookup.names_row(node)) {
      const Real result = lookup.is_bad(node) ? not_a_number<Real> : 0;
      const auto constant = [=](int64_t) { return result; };
      return stage == Stage::exponentiate ? keep(constant) : write(constant);
    }
    const Real* const shared = per_node + node * heads;
    if (stage == Stage::exponentiate)
      return keep([&](int64_t head) { return exp(read(given, head) - shared[head]); });
    if (stage == Stage::divide)
      return write([&](int64_t head) { return own[head] / shared[head]; });
    write([&](int64_t head) { return read(given, head) * (read(upstream, head) - shared[head]); });
  }
};

template <Isa isa, class Real>
void take_step(Cpu<isa> cpu, const SoftmaxStep<Real>& step);
template <class Real>
void take_step(const Cuda& gpu, const SoftmaxStep<Real>& step);

}  // namespace hotloop::rows
