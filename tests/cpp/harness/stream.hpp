// A CUDA stream for one trial. It does not synchronise with the default stream, so work that strays
// onto that one is a race, and cannot be captured.
#pragma once

#include <functional>

#include "hotloop/core.hpp"

namespace hotloop::test {

/// One for the whole run; null on the CPU.
Stream test_stream(Device device);

/// Captures what `enqueue` puts on the stream, calls `before_launch`, then launches the graph.
/// Returns whether the graph allocates memory.
bool capture_and_launch(Stream stream, const std::function<void()>& enqueue,
                        const std::function<void()>& before_launch);

}  // namespace hotloop::test
