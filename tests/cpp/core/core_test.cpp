#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <numeric>
#include <set>
#include <thread>

#include "core/cuda/compatibility.hpp"
#include "core/interrupt.hpp"
#include "core/overlap.hpp"
#include "core/parallel.hpp"
#include "core/strided.hpp"
#include "harness/promises.hpp"
#include "hotloop/rows.hpp"

namespace hotloop::test {
namespace {

std::multiset<const float*> addresses(const View& view) {
  std::multiset<const float*> found;
  for (int64_t i = 0; i < view.shape[0]; ++i) {
    for (int64_t j = 0; j < view.shape[1]; ++j) {
      found.insert(static_cast<const float*>(view.data) + i * view.strides[0] +
                   j * view.strides[1]);
    }
  }
  return found;
}

TEST(Overlap, IsNeverMissed) {
  const std::vector<float> memory(400);
  std::mt19937 random(1);
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution<int64_t>(low, high)(random);
  };
  const auto any_view = [&] {
    return View(&memory[pick(190, 210)], DType::float32, {pick(1, 4), pick(1, 4)},
                {pick(-12, 12), pick(-3, 3)});
  };
  for (int i = 0; i < 20000; ++i) {
    const View a = any_view();
    const View b = any_view();
    const auto in_a = addresses(a);
    const bool shared =
        std::ranges::any_of(addresses(b), [&](auto* at) { return in_a.contains(at); });
    const bool repeated = std::ranges::adjacent_find(in_a) != in_a.end();
    ASSERT_TRUE(!shared || may_overlap(a, b));
    ASSERT_TRUE(!repeated || may_overlap_itself(a));
  }
}

TEST(Overlap, SeesThroughColumnSlicesAndInterleavedRows) {
  const std::vector<float> memory(80);
  const auto slice = [&](int start, const Dims& shape, int64_t stride) {
    return View(&memory[start], DType::float32, shape, {stride, 1});
  };
  EXPECT_FALSE(may_overlap(slice(0, {8, 4}, 10), slice(4, {8, 6}, 10)));
  EXPECT_TRUE(may_overlap(slice(0, {8, 5}, 10), slice(4, {8, 6}, 10)));
  EXPECT_FALSE(may_overlap(slice(0, {4, 10}, 20), slice(10, {4, 10}, 20)));
  EXPECT_FALSE(may_overlap_itself(slice(0, {8, 4}, 10)));
}

TEST(Layout, MergesAxesWithoutChangingOffsets) {
  const View view(nullptr, DType::int16, {2, 1, 3, 4}, {-40, 7, 8, 2});
  const Layout layout(view, 4);
  for (int64_t i = 0; i < 24; ++i) EXPECT_EQ(layout.offset(i), 2 * (i / 12 * -40 + i % 12 * 2));
}

TEST(Scalar, RoundsToTheNearestEvenBFloat16) {
  const auto rounded = [](float value) { return widen(narrow<BFloat16>(value)); };
  EXPECT_EQ(rounded(257), 256);
  EXPECT_EQ(rounded(259), 260);
  EXPECT_EQ(rounded(257.01F), 258);
  EXPECT_EQ(rounded(-largest<float>), -infinity<float>);
  EXPECT_TRUE(std::isnan(rounded(bits_as<float>(0x7F800001))));
  EXPECT_TRUE(std::isnan(rounded(bits_as<float>(0xFFFFFFFF))));
}

int64_t parallel_sum(int64_t count) {
  std::atomic<int64_t> sum = 0;
  parallel_for(threads(), count, 7, [&](Piece piece) {
    for (int64_t i = piece.begin; i < piece.end; ++i) sum += i + 1;
  });
  return sum;
}

TEST(ParallelFor, VisitsEachItemOnce) {
  for (const int64_t count : {0, 1, 7, 8, 1000})
    EXPECT_EQ(parallel_sum(count), count * (count + 1) / 2);
}

TEST(InterruptibleFor, StopsEveryThreadAndThrowsTheFirstError) {
  std::atomic<int64_t> begun = 0;
  const auto spin = [&] {
    interruptible_for(3, 1000, 1, [&](Piece) {
      ++begun;
      while (true) poll_interrupt();
    });
  };
  set_interrupt_check([] { throw ValueError("stop"); });
  EXPECT_THAT(spin, throws<ValueError>("stop"));
  set_interrupt_check(nullptr);
  EXPECT_LE(begun, 3);
  interruptible_for(3, 1000, 1, [&](Piece) { ++begun; });
  EXPECT_GE(begun, 1000);
}

TEST(InterruptibleFor, IsStoppedAfterTheCallerHasRunOutOfWork) {
  if (!info().openmp) GTEST_SKIP() << "this build has no OpenMP";
  static std::atomic<bool> other_has_begun;
  static std::atomic<bool> caller_is_done;
  const auto spin = [] {
    interruptible_for(2, 2, 1, [](Piece piece) {
      if (piece.worker != 0) other_has_begun = true;
      while (piece.worker != 0) poll_interrupt();
      while (!other_has_begun) std::this_thread::yield();
      caller_is_done = true;
    });
  };
  set_interrupt_check([] {
    if (caller_is_done) throw ValueError("stop");
  });
  EXPECT_THAT(spin, throws<ValueError>("stop"));
  set_interrupt_check(nullptr);
}

TEST(ParallelFor, WorksInAForkedChild) {
  set_threads(3);
  ASSERT_EQ(parallel_sum(1000), 500500);
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(parallel_sum(1000) == 500500 ? 0 : 1);
  }
  set_threads(0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Arguments, MalformedViewsAreRefused) {
  std::vector<float> memory(64);
  const int32_t id = 0;
  const auto gather_from = [&](const View& table) {
    return [&, table] { rows::gather(table, {&id, {1}}, {&memory[32], {1, 2}}); };
  };
  const auto* start = reinterpret_cast<const char*>(memory.data());
  EXPECT_THAT(gather_from({nullptr, DType::float32, {2, 2}, {2, 1}}),
              throws<ValueError>("null pointer"));
  EXPECT_THAT(gather_from({start + 1, DType::float32, {2, 2}, {2, 1}}),
              throws<ValueError>("aligned"));
  EXPECT_THAT(gather_from({start, DType::float32, {-2, 2}, {2, 1}}),
              throws<ValueError>("negative"));
  EXPECT_THAT(gather_from({start, DType::float32, {2, 2}, {1}}), throws<ValueError>("strides"));
  EXPECT_THAT(gather_from({start, DType::float32, {2, 2}, {1, 2}}),
              throws<ValueError>("contiguous"));
}

TEST(Arguments, AnUnusableGpuIsNamed) {
  EXPECT_THAT([] { Buffer(Device::cuda(63), 16); }, throws<DeviceError>("cannot use cuda:63"));
}

HOTLOOP_TEST_ON_EACH_DEVICE(Memory);

TEST_P(Memory, ARequestTooLargeFailsWithItsSizeAndSpoilsNothing) {
  EXPECT_THAT([] { Buffer(device(), std::size_t{1} << 60); },
              throws<MemoryError>("1152921504606846976 bytes"));
  const Array values = normal(DType::float32, {5}, 1);
  Array back(DType::float32, {5});
  const Buffer buffer(device(), 20);
  copy(values.view(), buffer.view(DType::float32, {5}));
  copy(buffer.view(DType::float32, {5}), back.view());
  EXPECT_EQ(back, values);
  EXPECT_THAT([&] { buffer.view(DType::float32, {6}); }, throws<ValueError>("does not fit"));
}

TEST_P(Memory, CopiesFollowStrides) {
  for (const DType dtype : {DType::bfloat16, DType::float64}) {
    const Array values = normal(dtype, {3, 4, 5}, 1);
    const Scenario within = [&](Trial& trial) {
      const View from = trial.input(values, Strides::any);
      const MutableView to = trial.output(dtype, values.shape, Strides::any);
      trial.run([&](const Context& context) { copy(from, to, context.stream); });
    };
    const Scenario through_the_host = [&](Trial& trial) {
      const View from = trial.input(values, Strides::any);
      const MutableView to = trial.output(dtype, values.shape, Strides::any);
      Array memory(dtype, values.shape);
      const MutableView transposed(memory.bytes.data(), dtype, values.shape, {1, 3, 12});
      trial.run_waiting(0, [&](const Context& context) {
        copy(from, transposed, context.stream);
        copy(transposed, to, context.stream);
      });
    };
    for (const Scenario& scenario : {within, through_the_host}) {
      hold_to_promises(device(), scenario,
                       [&](const Outputs& out) { EXPECT_TRUE(out[0] == values); });
    }
  }
}

TEST_P(Memory, TheCallersAllocatorIsAskedOnce) {
  run_once({device()}, [](Trial& trial) {
    const MutableView table = trial.in_place(normal(DType::float32, {4, 4}, 1));
    const View ids = trial.input(integers(DType::int32, {9}, 2, 0, 4));
    const View source = trial.input(normal(DType::float32, {9, 4}, 3));
    std::vector<Buffer> lent;
    const auto lend = [&](std::size_t bytes) { return lent.emplace_back(device(), bytes).data(); };
    rows::scatter_add(table, ids, source, {}, {.stream = trial.stream(), .allocate = lend});
    ASSERT_EQ(lent.size(), 1);
    EXPECT_EQ(lent[0].bytes(), rows::scatter_add_workspace(table, ids, source));
  });
}

HOTLOOP_TEST_ON_EACH_DEVICE(Faults);

TEST_P(Faults, TheFirstIsReportedOnceAndLaterCallsOnlyWarn) {
  static std::vector<std::string> warnings;
  warnings.clear();
  set_warning_handler([](const char* message) { warnings.emplace_back(message); });
  Trial trial({device()});
  const View table = trial.input(normal(DType::float32, {4, 4}, 1));
  const MutableView out = trial.output(DType::float32, {2, 4});
  const auto gather = [&](const std::vector<int32_t>& ids) {
    rows::gather(table, trial.input({{2}, ids}), out, {}, {trial.stream()});
    trial.outputs();  // Waits, without reporting.
  };
  if (device().is_cuda()) {
    gather({0, 7});
    gather({9, 0});
    gather({0, 1});
    EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("an earlier rows.gather")));
    EXPECT_THAT(synchronize, throws<IndexError>("ids[1] is 7"));
  } else {
    EXPECT_THAT([&] { gather({0, 7}); }, throws<IndexError>("ids[1] is 7"));
  }
  warnings.clear();
  gather({0, 1});
  EXPECT_NO_THROW(synchronize());
  EXPECT_THAT(warnings, testing::IsEmpty());
  set_warning_handler(nullptr);
}

TEST(Compatibility, AnOlderDriverServesOnlyGpusThatHaveMachineCode) {
  const auto why = [](int capability, int driver) {
    return gpu::why_cannot_run(capability, {80, 90, 103}, driver, 12'090);
  };
  for (const int capability : {80, 89, 90, 103}) EXPECT_EQ(why(capability, 12'040), "");
  for (const int capability : {100, 120}) {
    EXPECT_THAT(why(capability, 12'080), testing::HasSubstr("CUDA 12.8 but must support 12.9"));
    EXPECT_EQ(why(capability, 12'090), "");
  }
  EXPECT_THAT(why(75, 13'000), testing::HasSubstr("is 7.5, and 8.0 is needed"));
}

}  // namespace
}  // namespace hotloop::test
