// Copying a fit's streams to where its evaluations will read them, as the type of the work.
#pragma once

#include "hotloop/detail/fit/job.hpp"

namespace hotloop::fit::detail {

/// Calls `body(read)`, where `read(address)` gives an element of this type as a T.
template <class T, class Body>
HOTLOOP_INLINE void with_reader(Element type, const Body& body) {
  const auto plain = [&]<class From>(From) {
    body([](const char* at) { return static_cast<T>(*reinterpret_cast<const From*>(at)); });
  };
  if (type == (sizeof(T) == 4 ? Element::f32 : Element::f64)) return plain(T{});
  if (type == Element::u16) return plain(static_cast<unsigned short>(0));
  // The other types are rarer, and share one loop.
  body([type](const char* at) -> T {
    const auto read = [at]<class From>(From) { return *reinterpret_cast<const From*>(at); };
    switch (type) {
      case Element::i8: return read(static_cast<signed char>(0));
      case Element::i16: return read(short{});
      case Element::i32: return static_cast<T>(read(0));
      case Element::i64: return static_cast<T>(read(0LL));
      case Element::u8: return read(static_cast<unsigned char>(0));
      case Element::u32: return static_cast<T>(read(0U));
      case Element::u64: return static_cast<T>(read(0ULL));
      case Element::f16:
        return float16_value<float>(unsigned{read(static_cast<unsigned short>(0))});
      case Element::bf16:
        return bits_as<float>(unsigned{read(static_cast<unsigned short>(0))} << 16);
      case Element::f32: return read(0.0F);
      default: return static_cast<T>(read(0.0));
    }
  });
}

/// The points first, first + step, ... of one fit, and where a stream's values for them go.
template <class T>
struct Stager {
  const Job& job;
  long long fit;
  long long first;
  long long step;
  long long count;
  int pitch;  ///< From one staged value to the next.

  HOTLOOP_INLINE void copy(const Operand& from, T* to) const {
    const char* const row = from.row(job.batch, fit) + first * from.stride;
    const long long stride = step * from.stride;
    with_reader<T>(from.type, [&](auto read) {
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
      for (long long k = 0; k < count; ++k) to[k * pitch] = read(row + k * stride);
    });
  }

  /// 1 / |sigma|, or -1 for a point that the mask leaves out.
  HOTLOOP_INLINE void weigh(T* to) const {
    const bool has_sigma = job.sigma.data != nullptr;
    if (has_sigma) copy(job.sigma, to);
    const Operand& mask = job.mask;
    const char* const row = mask.data != nullptr ? mask.row(job.batch, fit) : nullptr;
    for (long long k = 0; k < count; ++k) {
      const bool counts = row == nullptr || row[(first + k * step) * mask.stride] != 0;
      to[k * pitch] = !counts ? -1 : has_sigma ? 1 / magnitude(to[k * pitch] + 0) : 1;
    }
  }
};

}  // namespace hotloop::fit::detail
