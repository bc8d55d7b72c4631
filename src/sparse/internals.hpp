// What the tests and the Python package need of a plan, beyond its public interface.
#pragma once

#include "hotloop/sparse.hpp"

namespace hotloop::sparse {

/// How to analyse, where that is not as analyze() does.
struct Method {
  /// Tests choose it, so that small matrices can go through both.
  std::optional<Engine> engine = {};
  /// The plan is for one solve with one matrix, and serves no other device. Its pivots are untried.
  std::optional<Device> once_on = {};
};

struct Internals {
  static Plan make(const View& indptr, const View& indices, const View& values,
                   const AnalyzeOptions& options, const Method& method);

  /// Solves one system with no plan, if it is a band or a triangle that this suits (see
  /// planless/planless.hpp). Otherwise it returns false, and the result is unspecified. It waits.
  static bool solve_without_plan(const View& indptr, const View& indices, const View& values,
                                 const View& rhs, const Result& result, const SolveOptions& options,
                                 const Context& context);

  /// Factors in an array of the caller's, which autograd can save and free like any other. It is
  /// uint8 [factors_bytes] or longer, aligned to 64 bytes. The solve must be given the same values.
  static std::size_t factors_bytes(const Plan& plan, const View& values);
  static void factor_into(const Plan& plan, const View& values, const MutableView& factors,
                          const Context& context);
  static void solve_from(const Plan& plan, const View& values, const View& factors, const View& rhs,
                         const Result& result, const SolveOptions& options, const Context& context);
};

}  // namespace hotloop::sparse
