// The vector layer: compiler vector extensions at the width of the instruction set being built.
// Operators, comparisons and ?: come from the compiler; this adds memory access and reductions.
//
// Only *.cpu.cpp files include it. Everything is in a namespace named after the instruction set, so
// that the linker cannot give one build's code to another.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/backend.hpp"
#include "core/scalar.hpp"

namespace hotloop::simd {
inline namespace HOTLOOP_ISA {

inline constexpr Isa isa = Isa::HOTLOOP_ISA;
inline constexpr int vector_bytes = isa == Isa::avx512 ? 64 : isa == Isa::avx2 ? 32 : 16;

template <class T, int Bytes>
struct VectorOf {
  using type [[gnu::vector_size(Bytes)]] = T;
};

template <class T, int Bytes = vector_bytes>
using Vec = typename VectorOf<T, Bytes>::type;

template <class T>
inline constexpr int lanes = vector_bytes / sizeof(T);

template <class T>
HOTLOOP_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // Unlike adding zero, this keeps -0 and so compiles to nothing.
}

template <class T>
  requires std::is_arithmetic_v<T>
HOTLOOP_INLINE auto load(const T* from) {
  Vec<T> value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T, class V>
  requires std::is_arithmetic_v<T>
HOTLOOP_INLINE void store(T* to, V value) {
  static_assert(std::is_same_v<V, Vec<T>>);
  __builtin_memcpy(to, &value, sizeof value);
}

// The 16-bit types are storage formats: they are loaded to, and stored from, a full vector of
// floats.
using Halves = Vec<std::uint16_t, vector_bytes / 2>;

HOTLOOP_INLINE Vec<float> load(const BFloat16* from) {
  Halves packed;
  __builtin_memcpy(&packed, from, sizeof packed);
  // g++ 12 would widen the two halves apart.
#ifdef __AVX512F__
  const auto wide = _mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(packed));
#elif defined(__AVX2__)
  const auto wide = _mm256_cvtepu16_epi32(bits_as<__m128i>(packed));
#else
  const auto wide = __builtin_convertvector(packed, Vec<uint32_t>);
#endif
  return bits_as<Vec<float>>(bits_as<Vec<uint32_t>>(wide) << 16);
}

HOTLOOP_INLINE void store(BFloat16* to, Vec<float> value) {
  const Vec<uint32_t> rounded = round_to_bfloat16(bits_as<Vec<uint32_t>>(value));
#ifdef __AVX512F__
  const auto packed = _mm512_maskz_cvtepi32_epi16(0xFFFF, bits_as<__m512i>(rounded));
#else
  const auto packed = __builtin_convertvector(rounded, Halves);
#endif
  __builtin_memcpy(to, &packed, sizeof packed);
}

// The AVX-512 forms are the masked ones, since g++ 12 warns of the others' undefined source.
HOTLOOP_INLINE Vec<float> load(const Float16* from) {
  Halves packed;
  __builtin_memcpy(&packed, from, sizeof packed);
#ifdef __AVX512F__
  return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(packed));
#elif defined(__F16C__) && defined(__AVX2__)
  return _mm256_cvtph_ps(bits_as<__m128i>(packed));
#else
  return float16_value<Vec<float>>(__builtin_convertvector(packed, Vec<uint32_t>));
#endif
}

HOTLOOP_INLINE void store(Float16* to, Vec<float> value) {
#ifdef __AVX512F__
  const auto packed = _mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__) && defined(__AVX2__)
  const auto packed = _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
  const auto packed = __builtin_convertvector(round_to_float16<Vec<uint32_t>>(value), Halves);
#endif
  __builtin_memcpy(to, &packed, sizeof packed);
}

/// a * b + c, for floats or doubles, alone or in vectors. It is rounded once if the instruction set
/// can do that, whatever the compiler would have chosen.
template <class V>
HOTLOOP_INLINE V fused(V a, V b, V c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  if constexpr (std::is_same_v<V, float>) {
    return __builtin_fmaf(a, b, c);
  } else if constexpr (std::is_same_v<V, double>) {
    return __builtin_fma(a, b, c);
#ifdef __FMA__
  } else if constexpr (std::is_same_v<V, Vec<float, 16>>) {
    return _mm_fmadd_ps(a, b, c);
  } else if constexpr (std::is_same_v<V, Vec<double, 16>>) {
    return _mm_fmadd_pd(a, b, c);
  } else if constexpr (std::is_same_v<V, Vec<float, 32>>) {
    return _mm256_fmadd_ps(a, b, c);
  } else if constexpr (std::is_same_v<V, Vec<double, 32>>) {
    return _mm256_fmadd_pd(a, b, c);
  } else if constexpr (std::is_same_v<V, Vec<float, 64>>) {
    return _mm512_fmadd_ps(a, b, c);
  } else if constexpr (std::is_same_v<V, Vec<double, 64>>) {
    return _mm512_fmadd_pd(a, b, c);
#endif
  } else {
    for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; ++lane)
      c[lane] = fused(a[lane], b[lane], c[lane]);
    return c;
  }
#else
  return a * b + c;
#endif
}

/// Combines all lanes, halving the vector each step.
template <class V, class Combine>
HOTLOOP_INLINE auto fold(V value, Combine combine) {
  using T = std::remove_cvref_t<decltype(value[0])>;
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return combine(T{value[0]}, T{value[1]});
  } else {
    Vec<T, sizeof(V) / 2> halves[2];
    __builtin_memcpy(halves, &value, sizeof value);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
HOTLOOP_INLINE auto sum(V value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

/// The greatest lane, of a vector that holds no NaN.
template <class V>
HOTLOOP_INLINE auto max(V value) {
  return fold(value, [](auto a, auto b) { return max_of(a, b); });
}

/// A bit for each lane in which a comparison held.
template <class Mask>
HOTLOOP_INLINE uint32_t lane_bits(Mask mask) {
  constexpr bool wide = sizeof(mask[0]) == 8;
#ifdef __x86_64__
  if constexpr (sizeof mask == 64) {
    return wide ? _mm512_movepi64_mask(bits_as<__m512i>(mask))
                : _mm512_movepi32_mask(bits_as<__m512i>(mask));
  } else if constexpr (sizeof mask == 32) {
    return wide ? _mm256_movemask_pd(bits_as<__m256d>(mask))
                : _mm256_movemask_ps(bits_as<__m256>(mask));
  } else {
    return wide ? _mm_movemask_pd(bits_as<__m128d>(mask)) : _mm_movemask_ps(bits_as<__m128>(mask));
  }
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < (wide ? 2 : 4); ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
#endif
}

template <class Mask>
HOTLOOP_INLINE bool any(Mask mask) {
  return lane_bits(mask) != 0;
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd
