// A few neighbouring elements in registers. Their type in memory is a run-time flag, which costs a
// uniform branch and spares a kernel for every pair of types.
#pragma once

#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"
#include "rows/convert.hpp"

namespace hotloop::rows {

/// An aligned object of this many bytes, which one instruction loads or stores.
template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<Bytes == 8, uint2,
                       std::conditional_t<Bytes == 4, uint32_t,
                                          std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

/// The elements of a *spread* word lie a warp's lanes apart in memory, as `Real`. Each is loaded
/// alone, so a row needs no alignment, but a lane still has 16 bytes to show for each row that it
/// looks up.
template <class Real, int Width, bool IsSpread = false>
struct alignas(Width * sizeof(Real)) Floats {
  static_assert(Width == 1 || sizeof(Real) * Width == 16);
  static constexpr int width = Width;
  static constexpr bool is_spread = IsSpread;
  static constexpr bool doubles = std::is_same_v<Real, double>;
  static constexpr DType own_type = doubles ? DType::float64 : DType::float32;
  using Value = Real;

  /// Elements as they were stored, in the low bytes. Nothing waits for them until they are read.
  struct Bits {
    uint32_t words[Width * sizeof(Real) / 4];
  };

  Real values[Width];

  /// `each(load)` calls `load(bits, address)` for all that are wanted. They come under one branch,
  /// so that they are in flight together.
  template <class Each>
  __device__ static void load(int element_bytes, Each each) {
    if (element_bytes == 2) return each(Loader<Word<2 * Width>>{});
    if (element_bytes == 4 || !doubles) return each(Loader<Word<4 * Width>>{});
    each(Loader<Word<sizeof(Bits)>>{});
  }

  /// `each(unpack)` calls `unpack(bits)` for all that are wanted, again under one branch.
  template <class Each>
  __device__ static auto unpack_as(DType dtype, Each each) {
    const auto as = [&]<class T>(T) {
      return each([](const Bits& bits) { return unpack<T>(bits); });
    };
    if (is_spread) return as(Real{});
    if (dtype == DType::float32) return as(float{});
    if (doubles && dtype == DType::float64) return as(Real{});
    if (dtype == DType::float16) return as(Float16{});
    return as(BFloat16{});
  }

  __device__ static Floats from(const Bits& bits, DType dtype) {
    return unpack_as(dtype, [&](auto unpack) { return unpack(bits); });
  }

  /// Loads one, and waits for it.
  __device__ static Floats at(const void* address, const Format& format) {
    Bits bits;
    load(format.bytes, [&](auto load) { load(bits, address); });
    return from(bits, format.dtype);
  }

  /// The same for a word that may be spread, in a row that goes on for `reach` columns from it.
  __device__ static Floats at(const char* address, const Format& format, int reach) {
    if (!is_spread) return at(address, format);
    const auto* const from = reinterpret_cast<const Real*>(address);
    Floats floats;
    for_each_spread(
        [&](int i, int column) { floats.values[i] = column < reach ? from[column] : 0; });
    return floats;
  }

  __device__ static Floats of(const Real (&values)[Width]) {
    Floats floats;
#pragma unroll
    for (int i = 0; i < Width; ++i) floats.values[i] = values[i];
    return floats;
  }

  __device__ void store(void* to, DType dtype) const {
    if (dtype == DType::float32) return store_as<float>(to);
    if (doubles && dtype == DType::float64) return store_as<Real>(to);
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

  __device__ void store(char* to, const Format& format, int reach) const {
    if (!is_spread) return store(to, format.dtype);
    for_each_spread([&](int i, int column) {
      if (column < reach) reinterpret_cast<Real*>(to)[column] = values[i];
    });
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
  __device__ static void for_each_spread(auto body) {
#pragma unroll
    for (int i = 0; i < Width; ++i) body(i, i * gpu::warp_size);
  }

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
  if (a.bytes == 8 && b.bytes == 8 && a.splits_into(dim, 2) && b.splits_into(dim, 2))
    return body(Floats<double, 2>{});
  if (working_type(a.dtype, b.dtype) == DType::float64) return body(Floats<double, 1>{});
  if (a.splits_into(dim, 4) && b.splits_into(dim, 4)) return body(Floats<float, 4>{});
  body(Floats<float, 1>{});
}

/// The same, but with a spread word for unaligned rows that fill over half of a warp's.
template <class A, class B, class Body>
void with_any_floats(const A& a, const B& b, int64_t dim, Body body) {
  constexpr int most_unspread_bytes = 8 * gpu::warp_size;
  with_floats(a, b, dim, [&]<class Real, int Width>(Floats<Real, Width> packed) {
    if (Width > 1 || dim * sizeof(Real) <= most_unspread_bytes || a.bytes != sizeof(Real) ||
        b.bytes != sizeof(Real))
      return body(packed);
    body(Floats<Real, 16 / sizeof(Real), true>{});
  });
}

}  // namespace hotloop::rows
