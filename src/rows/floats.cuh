// A few neighbouring elements in registers. Their type in memory is a run-time flag, which costs a
// uniform branch and spares a kernel for every pair of types.
#pragma once

#include "core/cuda/ptx.cuh"
#include "rows/convert.hpp"

namespace hotloop::rows {

/// An aligned object of this many bytes, which one instruction loads or stores.
template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<Bytes == 8, uint2,
                       std::conditional_t<Bytes == 4, uint32_t,
                                          std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

/// A width of 8 is only for the 16-bit types.
template <class Real, int Width>
struct Floats {
  static_assert(Width == 1 || (sizeof(Real) == 4 && (Width == 4 || Width == 8)));
  static constexpr bool halves = Width == 8;
  static constexpr int width = Width;
  static constexpr bool doubles = std::is_same_v<Real, double>;
  using Value = Real;

  /// Elements as they were stored, in the low bytes. Nothing waits for them until they are read.
  struct Bits {
    uint32_t words[halves ? 4 : Width * sizeof(Real) / 4];
  };

  Real values[Width];

  /// `each(load)` calls `load(bits, address)` for all that are wanted. They come under one branch,
  /// so that they are in flight together.
  template <class Each>
  __device__ static void load(int element_bytes, Each each) {
    if (element_bytes == 2 || halves) return each(Loader<Word<2 * Width>>{});
    if (element_bytes == 4 && doubles) return each(Loader<uint32_t>{});
    each(Loader<Word<sizeof(Bits)>>{});
  }

  __device__ static Floats from(const Bits& bits, DType dtype) {
    if constexpr (!halves) {
      if (dtype == DType::float32) return unpack<float>(bits);
      if (doubles && dtype == DType::float64) return unpack<Real>(bits);
    }
    return dtype == DType::float16 ? unpack<Float16>(bits) : unpack<BFloat16>(bits);
  }

  /// Loads one, and waits for it.
  __device__ static Floats at(const void* address, const Format& format) {
    Bits bits;
    load(format.bytes, [&](auto load) { load(bits, address); });
    return from(bits, format.dtype);
  }

  __device__ void store(void* to, DType dtype) const {
    if constexpr (!halves) {
      if (dtype == DType::float32) return store_as<float>(to);
      if (doubles && dtype == DType::float64) return store_as<Real>(to);
    }
    const auto single = [&](int i) { return doubles ? round_to_odd(values[i]) : values[i]; };
    uint32_t pairs[(Width + 1) / 2];
#pragma unroll
    for (int i = 0; i < Width; i += 2) {
      const float first = single(i);
      const float second = single((i + 1) % Width);
      pairs[i / 2] = dtype == DType::float16 ? gpu::pack_float16(first, second)
                                             : gpu::pack_bfloat16(first, second);
    }
    put<2 * Width>(to, pairs);
  }

  __device__ void add(const Floats& other, Real factor) {
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] += factor * other.values[i];
  }

  __device__ void scale(Real factor) {
#pragma unroll
    for (Real& value : values) value *= factor;
  }

 private:
  template <class Stored>
  struct Loader {
    __device__ void operator()(Bits& bits, const void* from) const {
      __builtin_assume(__isGlobal(from));
      const Stored word = *static_cast<const Stored*>(from);
      if constexpr (sizeof word == 2) {
        bits.words[0] = word;
      } else {
        memcpy(&bits, &word, sizeof word);
      }
    }
  };

  template <class T>
  __device__ static Floats unpack(const Bits& bits) {
    T stored[Width];
    memcpy(stored, &bits, sizeof stored);
    Floats floats;
#pragma unroll
    for (int i = 0; i < Width; ++i) floats.values[i] = widen(stored[i]);
    return floats;
  }

  template <class T>
  __device__ void store_as(void* to) const {
    T stored[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) stored[i] = static_cast<T>(values[i]);
    put<sizeof stored>(to, stored);
  }

  template <int Bytes>
  __device__ static void put(void* to, const void* registers) {
    Word<Bytes> word;
    memcpy(&word, registers, Bytes);
    __builtin_assume(__isGlobal(to));
    *static_cast<Word<Bytes>*>(to) = word;
  }
};

/// Calls `body(Floats<...>{})` with the widest kind that suits both arrays of rows.
template <class A, class B, class Body>
void with_floats(const A& a, const B& b, int64_t dim, Body body) {
  if (working_type(a.dtype, b.dtype) == DType::float64) return body(Floats<double, 1>{});
  if (a.splits_into(dim, 4) && b.splits_into(dim, 4)) return body(Floats<float, 4>{});
  body(Floats<float, 1>{});
}

}  // namespace hotloop::rows
