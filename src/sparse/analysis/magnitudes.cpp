// What analysis reads from the sample values: how large each entry is.
#include <cmath>
#include <complex>

#include "core/strided.hpp"
#include "sparse/analysis/analysis.hpp"

namespace hotloop::sparse {
namespace {

// The cost of an entry that is zero: far above any double's, so it is a pivot only if it must be.
constexpr double cost_of_zero = 1e4;

// This is log 2, so a diagonal entry counts as twice its size. A pivot off the diagonal breaks a
// symmetric pattern and adds fill, which a slightly larger pivot does not repay.
constexpr double diagonal_bonus = 0.693;

// Returns body(magnitude), where magnitude(sample, entry) is that of the sum of an entry's repeats.
template <class Result, class Body>
Result with_magnitudes(const Pattern& pattern, const View& samples, Body body) {
  Result result{};
  with_number(samples.dtype, [&]<class T>(T) {
    result = body([&](int64_t sample, int32_t entry) -> double {
      const T* const values = static_cast<const T*>(samples.data) + sample * samples.shape[1];
      T sum{};
      for (int32_t i = position_of(pattern.sources[entry]); i != none; i = pattern.next_repeat[i])
        sum += values[i];
      return modulus(sum);
    });
  });
  return result;
}

}  // namespace

// The costs are averaged over the samples, so that a pivot must be large in all of them. Values
// that are not finite are left out.
std::vector<double> entry_costs(const Pattern& pattern, const View& samples) {
  return with_magnitudes<std::vector<double>>(pattern, samples, [&](auto magnitude_of) {
    std::vector<double> costs(pattern.columns.size());
    for (int32_t row = 0, entry = 0; row < pattern.n; ++row) {
      for (; entry < pattern.row_start[row + 1]; ++entry) {
        double total = 0;
        int64_t finite = 0;
        for (int64_t sample = 0; sample < samples.shape[0]; ++sample) {
          const double value = magnitude_of(sample, entry);
          if (!std::isfinite(value)) continue;
          total += value == 0 ? cost_of_zero : -std::log(value);
          ++finite;
        }
        costs[entry] = (finite > 0 ? total / static_cast<double>(finite) : cost_of_zero) -
                       (pattern.columns[entry] == row ? diagonal_bonus : 0);
      }
    }
    return costs;
  });
}

bool are_dominant(const Pattern& pattern, const View& samples, const std::vector<int32_t>& row_of) {
  constexpr double slack = 1 + 1e-6;  // For a pivot that is its row's sum, rounded.
  return with_magnitudes<bool>(pattern, samples, [&](auto magnitude_of) {
    for (int64_t sample = 0; sample < samples.shape[0]; ++sample) {
      for (int32_t column = 0; column < pattern.n; ++column) {
        const int32_t row = row_of[column];
        double pivot = 0;
        double others = 0;
        for (int32_t entry = pattern.row_start[row]; entry < pattern.row_start[row + 1]; ++entry) {
          const double value = magnitude_of(sample, entry);
          pivot = pattern.columns[entry] == column ? value : pivot;
          others += pattern.columns[entry] == column ? 0 : value;
        }
        const bool outweighs = pivot > 0 && others <= slack * pivot;  // Never for a NaN.
        if (!outweighs) return false;
      }
    }
    return true;
  });
}

}  // namespace hotloop::sparse
