// What one lane of a GPU keeps of a segment. A pool of zeros is empty, and pools are made of whole
// 32-bit words.
#pragma once

#include "rows/sums/segments.hpp"
#include "rows/sums/stage.cuh"

namespace hotloop::rows {

template <class Floats>
struct Total {
  using Real = typename Floats::Value;

  Real values[Floats::width];
  Real count;

  template <class Step>
  __device__ void take(const Staged<Floats, Step>& terms, DType dtype, bool weighs) {
    terms.for_each(dtype, [&](uint32_t i, const Floats& word) {
      add(word.values, weighs ? terms.steps[i * terms.step_pitch].weight : 1);
    });
    count += static_cast<Real>(__popc(terms.present));
  }

  /// One term that was not staged.
  __device__ void take(const BasicStep<Real>& step, const Floats& word) {
    add(word.values, step.weight);
    count += step.lanes > 0 ? 1 : 0;
    if (step.is_bad) spoil();
  }

  __device__ void spoil() {
#pragma unroll
    for (Real& value : values) value = not_a_number<Real>;
  }

  __device__ void append(const Total& later) {
    add(later.values, 1);
    count += later.count;
  }

  __device__ Floats row(bool is_mean = false) const {
    auto result = Floats::of(values);
    if (!is_mean || count == 0) return result;
#pragma unroll
    for (Real& value : result.values) value /= count;
    return result;
  }

 private:
  __device__ void add(const Real* more, Real weight) {
#pragma unroll
    for (int i = 0; i < Floats::width; ++i) values[i] += weight * more[i];
  }
};

/// A winner is a position among the terms, or -1 in a spoilt pool.
template <class Floats, Marks Kind>
struct Greatest {
  using Real = typename Floats::Value;
  using Mark = std::conditional_t<Kind == Marks::winners, int64_t, Real>;

  Mark marks[Floats::width];
  Real values[Floats::width];
  int32_t has_terms;

  template <class Step>
  __device__ void take(const Staged<Floats, Step>& terms, DType dtype, bool) {
    terms.for_each(dtype, [&](uint32_t i, const Floats& word) {
      if ((terms.present >> i & 1) == 0) return;
      compare(word.values, [&](int) { return Kind == Marks::winners ? terms.position + i : 1; });
    });
  }

  __device__ void spoil() {
    has_terms = 1;
#pragma unroll
    for (int i = 0; i < Floats::width; ++i) {
      values[i] = not_a_number<Real>;
      marks[i] = Kind == Marks::winners ? -1 : 1;
    }
  }

  __device__ void append(const Greatest& later) {
    if (later.has_terms != 0) compare(later.values, [&](int i) { return later.marks[i]; });
  }

  __device__ Floats row() const { return Floats::of(values); }

 private:
  template <class MarkOf>
  __device__ void compare(const Real* term, MarkOf mark_of) {
#pragma unroll
    for (int i = 0; i < Floats::width; ++i) {
      if (has_terms == 0 || beats(term[i], values[i])) {
        values[i] = term[i];
        marks[i] = mark_of(i);
      } else if (Kind == Marks::ties && attains(term[i], values[i])) {
        marks[i] += mark_of(i);
      }
    }
    has_terms = 1;
  }
};

}  // namespace hotloop::rows
