// Converts a row from one element type to another.
#include "rows/convert.hpp"

#include "core/simd/row.hpp"

namespace hotloop::rows {
namespace {

template <class To, class From>
void convert_row(void* to, const void* from, int64_t dim) {
  auto* const __restrict out = static_cast<To*>(to);
  const auto* const __restrict in = static_cast<const From*>(from);
  if constexpr (std::is_integral_v<To>) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are numbers, and keep their sign.
    for (int64_t i = 0; i < dim; ++i) out[i] = static_cast<To>(in[i]);
  } else if constexpr (sizeof(To) == 8 || sizeof(From) == 8) {
    for (int64_t i = 0; i < dim; ++i) out[i] = rounded<To>(in[i]);
  } else {
    simd::for_each_vector<float>(dim, [=](auto at) { at.store(out, at.load(in)); });
  }
}

// The sign of an integer's new type does not change its bits.
template <class From>
ConvertRow integer_converter(int bytes) {
  return bytes == 1   ? convert_row<std::uint8_t, From>
         : bytes == 2 ? convert_row<std::uint16_t, From>
         : bytes == 4 ? convert_row<uint32_t, From>
                      : convert_row<uint64_t, From>;
}

}  // namespace

template <>
ConvertRow converter(Cpu<simd::isa>, DType to, DType from) {
  ConvertRow found = nullptr;
  if (to == from) return found;
  with_real_type(from, [&]<class From>(From) {
    with_real_type(to, [&]<class To>(To) {
      if constexpr (!std::is_same_v<To, From>) found = convert_row<To, From>;
    });
  });
  with_dtype<std::int8_t, std::int16_t, int32_t, int64_t, std::uint8_t, std::uint16_t, uint32_t,
             uint64_t>(from,
                       [&]<class From>(From) { found = integer_converter<From>(size_of(to)); });
  return found;
}

}  // namespace hotloop::rows
