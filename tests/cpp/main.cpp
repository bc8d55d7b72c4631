// Runs the tests, or exits with the code for "skipped" if what was asked for cannot run here.
#include <gmock/gmock.h>

#include <iostream>
#include <string>

#include "hotloop/core.hpp"

namespace {

constexpr int skipped = 77;

// Why none of the chosen tests can run; empty if some can.
std::string obstacle() {
  try {
    const hotloop::Info info = hotloop::info();
    return GTEST_FLAG_GET(filter).ends_with(".*/cuda") ? info.why_no_gpu : "";
  } catch (const hotloop::ValueError& lacks_instruction_set) {
    return lacks_instruction_set.what();
  }
}

}  // namespace

int main(int count, char** arguments) {
  testing::InitGoogleMock(&count, arguments);
  if (const std::string why = obstacle(); !why.empty()) {
    std::cout << "Skipped: " << why << '\n';
    return skipped;
  }
  return RUN_ALL_TESTS();
}
