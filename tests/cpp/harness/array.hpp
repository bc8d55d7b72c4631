// Dense host arrays, for making inputs and reading results.
#pragma once

#include <algorithm>
#include <cstddef>
#include <random>
#include <span>
#include <vector>

#include "core/scalar.hpp"
#include "hotloop/core.hpp"

namespace hotloop::test {

struct Array {
  DType dtype;
  Dims shape;
  std::vector<std::byte> bytes;

  Array(DType dtype, const Dims& shape)
      : dtype(dtype), shape(shape), bytes(shape.product() * size_of(dtype)) {}

  template <class T>
  Array(const Dims& shape, const std::vector<T>& values) : Array(dtype_of<T>(), shape) {
    if (std::ssize(values) != size()) throw std::logic_error("the values do not fill the shape");
    std::ranges::copy(std::as_bytes(std::span(values)), bytes.begin());
  }

  int64_t size() const { return shape.product(); }

  template <class T>
  std::span<T> as() {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  template <class T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  /// Any element of a real or index type, as a double.
  double operator[](int64_t i) const {
    switch (dtype) {
      case DType::int32: return as<int32_t>()[i];
      case DType::int64: return static_cast<double>(as<int64_t>()[i]);
      case DType::bfloat16: return widen(as<BFloat16>()[i]);
      case DType::float16: return widen(as<Float16>()[i]);
      case DType::float32: return as<float>()[i];
      case DType::float64: return as<double>()[i];
      default: throw std::logic_error("not a real or index type");
    }
  }

  void set(int64_t i, double value) {
    switch (dtype) {
      case DType::int32: as<int32_t>()[i] = static_cast<int32_t>(value); break;
      case DType::int64: as<int64_t>()[i] = static_cast<int64_t>(value); break;
      case DType::bfloat16: as<BFloat16>()[i] = narrow<BFloat16>(static_cast<float>(value)); break;
      case DType::float16: as<Float16>()[i] = narrow<Float16>(static_cast<float>(value)); break;
      case DType::float32: as<float>()[i] = static_cast<float>(value); break;
      case DType::float64: as<double>()[i] = value; break;
      default: throw std::logic_error("not a real or index type");
    }
  }

  /// The bytes of one index along the first axis.
  std::vector<std::byte> item(int64_t i) const {
    const int64_t length = std::ssize(bytes) / shape[0];
    return {bytes.begin() + i * length, bytes.begin() + (i + 1) * length};
  }

  MutableView view() { return {bytes.data(), dtype, shape, dense_strides(shape)}; }
  View view() const { return {bytes.data(), dtype, shape, dense_strides(shape)}; }
  bool operator==(const Array&) const = default;
};

inline Dims with_dim(Dims shape, int64_t dim) {
  shape.push_back(dim);
  return shape;
}

/// An array whose element i is `value(i)`.
template <class Value>
Array generate(DType dtype, const Dims& shape, Value value) {
  Array array(dtype, shape);
  for (int64_t i = 0, size = array.size(); i < size; ++i)
    array.set(i, static_cast<double>(value(i)));
  return array;
}

inline Array normal(DType dtype, const Dims& shape, unsigned seed, double deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<double> distribution(0, deviation);
  return generate(dtype, shape, [&](int64_t) { return distribution(random); });
}

/// Whole numbers in [low, high).
inline Array integers(DType dtype, const Dims& shape, unsigned seed, int64_t low, int64_t high) {
  std::mt19937 random(seed);
  std::uniform_int_distribution<int64_t> distribution(low, high - 1);
  return generate(dtype, shape, [&](int64_t) { return distribution(random); });
}

}  // namespace hotloop::test
