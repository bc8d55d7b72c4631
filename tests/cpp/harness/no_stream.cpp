#include "harness/stream.hpp"

namespace hotloop::test {

Stream test_stream(Device) { return nullptr; }

bool capture_and_launch(Stream, const std::function<void()>&, const std::function<void()>&) {
  throw std::logic_error("this build has no CUDA");
}

}  // namespace hotloop::test
