// The operations on fields, on a CPU. Each thread takes runs of pixels, and the latency of the
// scattered reads is the bound.
#include "match/fields/fields.hpp"

#include "core/interrupt.hpp"
#include "core/simd/row.hpp"

namespace hotloop::match {
namespace {

// Calls `body(layer, first pixel, end pixel)` on runs that cover every layer.
template <class Body>
void for_each_run(int threads, int64_t layers, int32_t pixels, Body body) {
  constexpr int32_t length = 1024;
  const int64_t runs = ceil_div(pixels, length);
  interruptible_for(threads, layers * runs, 1, [&](Piece piece) {
    const auto first = static_cast<int32_t>(piece.begin % runs * length);
    body(piece.begin / runs, first, min_of(first + length, pixels));
  });
}

void take_step(int threads, const CheckField& job) {
  const Field& field = job.field;
  const auto entry = [&](int64_t pixel) { return field(field.point(pixel)); };
  const int64_t bad = find_first(threads, 0, field.pixels(),
                                 [&](int64_t pixel) { return field.is_bad(entry(pixel)); });
  if (bad < field.pixels())
    throw_bad_entry(*job.site, field.in_batch(bad, field.pixels()), bits_as<int64_t>(entry(bad)));
}

template <class Job>
void take_step(int threads, const Job& job) {
  with_step_type(job, [&]<class T>(T) {
    for_each_run(threads, job.layers(), job.pixels(),
                 [&](int64_t layer, int32_t first, int32_t end) {
                   for (int32_t pixel = first; pixel < end; ++pixel) job(T{}, layer, pixel);
                 });
  });
}

// Not by std::visit, whose code for throwing the linker would share between instruction sets.
template <class... Jobs>
void take_any(int threads, const std::variant<Jobs...>& step) {
  ((std::holds_alternative<Jobs>(step) ? take_step(threads, *std::get_if<Jobs>(&step)) : void()),
   ...);
}

int64_t channels_of(const BlockedMap& channel_blocks, int64_t channel_block) {
  return min_of<int64_t>(channel_blocks.map.channels - channel_block * channel_blocks.width,
                         channel_blocks.width);
}

template <class T>
void copy_run(const BlockedMap& channel_blocks, int64_t channel_block, int32_t first, int32_t end) {
  const int64_t channels = channels_of(channel_blocks, channel_block);
  for (int32_t pixel = first; pixel < end; ++pixel) {
    const T* const from = &channel_blocks.map.at<T>(channel_block * channel_blocks.width,
                                                    channel_blocks.map.point(pixel));
    float* const to = channel_blocks.at(channel_block, pixel);
    for (int64_t k = 0; k < channel_blocks.width; ++k)
      to[k] = k < channels ? widen(from[k * channel_blocks.map.channel_stride]) : 0;
  }
}

template <class T>
void vote_run(const Vote& job, int64_t channel_block, int32_t first, int32_t end) {
  const int64_t channels = channels_of(job.source, channel_block);
  const int64_t side = 2 * int64_t{job.radius} + 1;
  const int64_t most_votes = min_of<int64_t>(side * side, job.field.pixels());
  InterruptPoller poller;
  for (int32_t pixel = first; pixel < end; ++pixel) {
    poller.did(most_votes);
    float sums[BlockedMap::widest] = {};
    const float votes = job.count(pixel, [&](int32_t from) {
      simd::for_each_vector<float>(
          channels, [&, row = job.source.at(channel_block, from)](auto at) {
            simd::store(sums + at.index, simd::load(sums + at.index) + at.load(row));
          });
    });
    for (float& sum : sums) sum /= votes;
    T* const to = &job.out.at<T>(channel_block * job.source.width, job.out.point(pixel));
    for (int64_t k = 0; k < channels; ++k) to[k * job.out.channel_stride] = narrow<T>(sums[k]);
  }
}

}  // namespace

template <>
void take(Cpu<simd::isa> cpu, const Step& step) {
  take_any(cpu.threads, step);
}

template <>
void take(Cpu<simd::isa> cpu, const BlockedMap& channel_blocks) {
  with_map_type(channel_blocks.map.dtype, [&]<class T>(T) {
    for_each_run(cpu.threads, channel_blocks.count(), channel_blocks.map.pixels(),
                 [&](auto... run) { copy_run<T>(channel_blocks, run...); });
  });
}

template <>
void take(Cpu<simd::isa> cpu, const Vote& job) {
  with_map_type(job.out.dtype, [&]<class T>(T) {
    for_each_run(cpu.threads, job.source.count(), job.out.pixels(),
                 [&](auto... run) { vote_run<T>(job, run...); });
  });
}

}  // namespace hotloop::match
