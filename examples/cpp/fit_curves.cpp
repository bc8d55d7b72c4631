// Fits a exp(-k t) to a thousand noisy series, with the model compiled into the solver. Built by
// nvcc, it uses a GPU if there is one.
#include <cmath>
#include <hotloop/hotloop.hpp>
#include <iostream>
#include <random>
#include <vector>

namespace {

namespace fit = hotloop::fit;
using hotloop::DType;

// Only the value: the solver calls it with dual numbers, and so gets the derivatives.
struct Decay {
  template <class Number>
  HOTLOOP_INLINE Number operator()(const double* t, const Number* p) const {
    return p[0] * exp(-p[1] * t[0]);
  }
};

bool fit_on(hotloop::Device device) {
  constexpr std::int64_t count = 1000, samples = 20;
  const auto true_rate = [](std::int64_t series) { return 0.1 + 0.001 * series; };
  std::mt19937 random(1);
  std::normal_distribution<double> noise(0, 0.01);
  std::vector<double> times(samples), values(count * samples), guess{1, 0.5};
  for (std::int64_t i = 0; i < count * samples; ++i) {
    const double t = times[i % samples] = static_cast<double>(i % samples);
    values[i] = 3 * std::exp(-true_rate(i / samples) * t) + noise(random);
  }

  std::vector<hotloop::Buffer> memory;
  const auto array = [&](DType dtype, const hotloop::Dims& shape) {
    return memory.emplace_back(device, shape.product() * size_of(dtype)).view(dtype, shape);
  };
  const auto upload = [&](const std::vector<double>& from, const hotloop::Dims& shape) {
    const auto to = array(DType::float64, shape);
    hotloop::copy({from.data(), shape}, to);
    return to;
  };
  const fit::Result result{.params = array(DType::float64, {count, 2}),
                           .errors = array(DType::float64, {count, 2}),
                           .at_bound = array(DType::boolean, {count, 2}),
                           .covariance = array(DType::float64, {count, 2, 2}),
                           .cost = array(DType::float64, {count}),
                           .status = array(DType::int32, {count}),
                           .iterations = array(DType::int32, {count})};
  fit::curve_fit<double, 2>(Decay{}, {upload(times, {samples})}, upload(values, {count, samples}),
                            upload(guess, {2}), result);

  std::vector<double> fitted(count * 2), errors(count * 2);
  std::vector<fit::Status> status(count);
  hotloop::copy(result.params, {fitted.data(), {count, 2}});
  hotloop::copy(result.errors, {errors.data(), {count, 2}});
  hotloop::copy(result.status, {status.data(), {count}});
  int right = 0;
  for (std::int64_t b = 0; b < count; ++b) {
    const double miss = std::abs(fitted[2 * b + 1] - true_rate(b));
    if (status[b] == fit::Status::converged && miss < 6 * errors[2 * b + 1]) ++right;
  }
  std::cout << device << ": " << right << " of " << count << " rates are within their errors\n";
  return right == count;
}

}  // namespace

int main() try {
  auto device = hotloop::Device::cpu();
#ifdef __CUDACC__
  if (const auto gpus = hotloop::info().gpus; !gpus.empty())
    device = hotloop::Device::cuda(gpus[0].index);
#endif
  return fit_on(device) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
