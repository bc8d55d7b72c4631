// The operations on fields, on a CPU. Each thread takes runs of pixels, and the latency of the
// scattered reads is the bound.
#include "match/fields/fields.hpp"

#include "core/atomic.hpp"
#include "core/interrupt.hpp"
#include "match/pixel_runs.hpp"

namespace hotloop::match {
namespace {

// Calls `body(layer, first pixel, end pixel)` on runs that cover every layer.
template <class Body>
void for_each_run(int threads, int64_t layers, int32_t pixels, Body body) {
  constexpr int32_t length = PixelRun::longest;
  const int64_t runs = ceil_div(pixels, length);
  interruptible_for(threads, layers * runs, 1, [&](Piece piece) {
    const auto first = static_cast<int32_t>(piece.begin % runs * length);
    body(piece.begin / runs, first, min_of(first + length, pixels));
  });
}

void take_step(int threads, const CheckField& job) {
  const Field& field = job.field;
  // A first look has no branches, so that it is done in vectors.
  int32_t has_bad = 0;
  parallel_for(threads, field.pixels(), grain_for(sizeof(Point)), [&](Piece piece) {
    int32_t found = 0;
    for (int64_t first = piece.begin; first < piece.end; first += PixelRun::longest) {
      const PixelRun run{static_cast<int32_t>(first),
                         static_cast<int32_t>(min_of(piece.end - first, PixelRun::longest))};
      Point buffer[PixelRun::longest];
      const Point* const matches = run.read(field, buffer);
      for (int32_t i = 0; i < run.count; ++i) found |= field.is_bad(matches[i]) ? 1 : 0;
    }
    atomic_raise(&has_bad, found);
  });
  if (has_bad == 0) return;
  const auto entry = [&](int64_t pixel) { return field(field.point(pixel)); };
  const int64_t bad = find_first(threads, 0, field.pixels(),
                                 [&](int64_t pixel) { return field.is_bad(entry(pixel)); });
  throw_bad_entry(*job.site, field.in_batch(bad, field.pixels()), bits_as<int64_t>(entry(bad)));
}

// One row of taps, of some channels. The field has been checked, so nothing is spoilt.
template <class T>
void fetch_run(const Fetch& job, int64_t channel, int64_t end_channel, int32_t row, PixelRun run) {
  const Map map = job.map;
  Point buffer[PixelRun::longest];
  const Point* const matches = run.read(job.field, buffer);
  InterruptPoller poller;
  for (int32_t column = 0; column < job.side(); ++column) {
    constexpr int64_t outside = largest<int64_t>;
    int64_t offsets[PixelRun::longest];
    int32_t any_outside = 0;
    const Point shift{column - job.radius, row - job.radius};
    for (int32_t i = 0; i < run.count; ++i) {
      const Point from{matches[i].x + shift.x, matches[i].y + shift.y};
      const bool holds = (matches[i].x >= 0) & map.holds(from);
      offsets[i] = holds ? from.y * map.row_stride + from.x * map.column_stride : outside;
      any_outside |= holds ? 0 : 1;
    }
    MutableMap out = job.out;
    out.data = static_cast<T*>(out.data) + (row * job.side() + column) * job.tap_stride;
    for (int64_t c = channel; c < end_channel; ++c) {
      const T* const from = static_cast<const T*>(map.data) + c * map.channel_stride;
      run.write<T>(out, c, [&, count = run.count](T* to) {
        if (any_outside == 0) {
          for (int32_t i = 0; i < count; ++i) to[i] = from[offsets[i]];
        } else {
          for (int32_t i = 0; i < count; ++i)
            to[i] = offsets[i] != outside ? from[offsets[i]] : T{};
        }
      });
      poller.did(run.count);
    }
  }
}

void take_step(int threads, const Fetch& job) {
  // The channels that are read together share the work on the field, but should stay in L2.
  constexpr int64_t cached_bytes = 512 << 10, most_channels = 32;
  const Map& map = job.map;
  const int64_t plane_bytes = max_of<int64_t>(map.pixels(), 1) * size_of(map.dtype);
  const int64_t together = map.channel_stride == 1
                               ? most_channels
                               : min_of(ceil_div(cached_bytes, plane_bytes), most_channels);
  with_step_type(job, [&]<class T>(T) {
    for_each_run(threads, ceil_div(map.channels, together) * job.side(), job.out.pixels(),
                 [&](int64_t layer, int32_t first, int32_t end) {
                   const int64_t channel = layer / job.side() * together;
                   fetch_run<T>(job, channel, min_of(channel + together, map.channels),
                                static_cast<int32_t>(layer % job.side()), {first, end - first});
                 });
  });
}

// These channels share one reading of the mask.
constexpr int blended_together = 8;

template <class T>
void blend_run(const Blend& job, int64_t layer, PixelRun run) {
  std::uint8_t flags[PixelRun::longest];
  const std::uint8_t* const mixes = run.read(job.mask, flags);
  const int64_t first = layer * blended_together;
  for (int64_t c = first; c < min_of(first + blended_together, job.map.channels); ++c) {
    T buffers[2][PixelRun::longest], mixed[PixelRun::longest];
    const T *const a = run.read(job.map, c, buffers[0]), *const b =
                                                             run.read(job.other, c, buffers[1]);
    simd::for_each_vector<float>(
        run.count, [&](auto at) { at.store(mixed, job.mix(at.load(a), at.load(b))); });
    run.write<T>(job.out, c, [&, count = run.count](T* to) {
      using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, uint32_t>;
      for (int32_t i = 0; i < count; ++i) {
        const Bits kept = bits_as<Bits>(b[i]), changed = bits_as<Bits>(mixed[i]);
        const Bits chosen = kept ^ ((kept ^ changed) & (mixes[i] != 0 ? ~Bits{0} : 0));
        __builtin_memcpy(to + i, &chosen, sizeof chosen);
      }
    });
  }
}

void take_step(int threads, const Blend& job) {
  with_step_type(job, [&]<class T>(T) {
    for_each_run(threads, ceil_div(job.map.channels, blended_together), job.out.pixels(),
                 [&](int64_t layer, int32_t first, int32_t end) {
                   blend_run<T>(job, layer, {first, end - first});
                 });
  });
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
