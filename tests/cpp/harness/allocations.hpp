#pragma once

#include <cstdint>

namespace hotloop::test {

/// How many times this program has called operator new.
std::int64_t allocations();

}  // namespace hotloop::test
