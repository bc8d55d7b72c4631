#include "hotloop/core/dtype.hpp"

#include <ostream>

namespace hotloop {
namespace {

struct Description {
  const char* name;
  int bytes;
};

// In DType's order.
constexpr Description descriptions[] = {
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
};

}  // namespace

int size_of(DType dtype) { return descriptions[static_cast<int>(dtype)].bytes; }

const char* name_of(DType dtype) { return descriptions[static_cast<int>(dtype)].name; }

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

}  // namespace hotloop
