// What one lane of a GPU keeps of a segment. A pool of zeros is empty, and pools are made of whole
// 32-bit words.
#pragma once

#include "rows/floats.cuh"
#include "rows/sums/segments.hpp"

namespace hotloop::rows {

template <class Floats>
struct Total {
  using Real = typename Floats::Value;

  Floats row;
  Real count;

  __device__ void take(const Floats& term, Real weight) {
    row.add(term, weight);
    count += 1;
  }

  __device__ void spoil() { row.scale(not_a_number<Real>); }

  __device__ void append(const Total& later) {
    row.add(later.row, 1);
    count += later.count;
  }

  __device__ void average() {
    if (count == 0) return;
#pragma unroll
    for (Real& value : row.values) value /= count;
  }
};

/// A winner is a position among the terms, or -1 in a spoilt pool.
template <class Floats, Marks Kind>
struct Greatest {
  using Real = typename Floats::Value;
  using Mark = std::conditional_t<Kind == Marks::winners, int64_t, Real>;

  Mark marks[Floats::width];
  Floats row;
  int32_t has_terms;

  __device__ void take(const Floats& term, int64_t position) {
    compare(term, [&](int) { return Kind == Marks::winners ? position : 1; });
  }

  __device__ void spoil() {
    row.scale(not_a_number<Real>);
    has_terms = 1;
#pragma unroll
    for (Mark& mark : marks) mark = Kind == Marks::winners ? -1 : 1;
  }

  __device__ void append(const Greatest& later) {
    if (later.has_terms != 0) compare(later.row, [&](int i) { return later.marks[i]; });
  }

 private:
  template <class MarkOf>
  __device__ void compare(const Floats& term, MarkOf mark_of) {
#pragma unroll
    for (int i = 0; i < Floats::width; ++i) {
      if (has_terms == 0 || beats(term.values[i], row.values[i])) {
        row.values[i] = term.values[i];
        marks[i] = mark_of(i);
      } else if (Kind == Marks::ties && attains(term.values[i], row.values[i])) {
        marks[i] += mark_of(i);
      }
    }
    has_terms = 1;
  }
};

}  // namespace hotloop::rows
