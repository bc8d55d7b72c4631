// The rows that a warp has brought into shared memory, on their way to being pooled.
#pragma once

#include "rows/floats.cuh"
#include "rows/sums/team.cuh"

namespace hotloop::rows {

/// What planning makes of one term.
template <class Real>
struct BasicStep {
  const char* row;
  Real weight;
  std::uint8_t lanes;         ///< Member::lanes_in for `row`. It is 0 if there is no term.
  std::uint8_t target_lanes;  ///< It is 0 unless the term ends a segment that has somewhere to go.
  bool is_bad;
  char* target;
};

/// Spread words are staged in the order of their row, so that a warp's copies have no bank
/// conflict.
template <class Floats>
__device__ auto* spread_element(Floats* word, int i) {
  return (word - gpu::Warp::rank())->values + i * gpu::warp_size + gpu::Warp::rank();
}

template <class Floats>
__device__ auto staged_bits(const Floats* word) {
  Floats own;
  if constexpr (Floats::is_spread) {
#pragma unroll
    for (int i = 0; i < Floats::width; ++i) own.values[i] = *spread_element(word, i);
  } else {
    own = *word;
  }
  return bits_as<typename Floats::Bits>(own);
}

/// One team's part in staging: up to Depth steps, a warp's teams apart. A lane that has no word in
/// a step's row gets zeros.
template <class Floats, class Step, int Depth>
struct Share {
  const Step* steps;
  uint32_t teams;
  uint32_t count;  ///< It is the same for the whole warp, since steps past the last are empty.
  Floats* words;
  uint32_t pitch;

  template <class Body>
  __device__ void for_each(Body body) const {
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
      if (k >= count) return;
      body(k, steps[k * teams]);
    }
  }

  /// Loads this lane's word for each step into registers, from `address(step)`.
  template <class Word, class Address>
  __device__ void load(typename Word::Bits (&bits)[Depth], int bytes, const Member& me,
                       Address address) const {
    Word::load(bytes, [&](auto load) {
      for_each([&](int k, const Step& step) {
        bits[k] = {};
        if (me.lane < step.lanes) load(bits[k], address(step));
      });
    });
  }

  /// Starts to stage the rows as they are stored, by asynchronous copies, which take no registers.
  __device__ void copy_rows(const RowsFormat& format, const Member& me) const {
    if constexpr (sizeof(Floats) == 16 && !Floats::is_spread) {
      // Those copies are slower than plain loads at reading host memory.
      if (format.is_pinned && format.bytes == sizeof(typename Floats::Value)) {
#pragma unroll 2
        for (uint32_t k = 0; k < count; ++k) {
          const Step& step = steps[k * teams];
          words[k * pitch] =
              me.lane < step.lanes ? reinterpret_cast<const Floats*>(step.row)[me.word] : Floats{};
        }
        return;
      }
    }
    copy<false>(words, format, me);
  }

  /// The same for what is now at the targets, which go `Depth` rows further on.
  __device__ void copy_targets(const Format& format, const Member& me) const {
    copy<true>(words + Depth * gpu::warp_size, format, me);
  }

 private:
  template <bool OfTargets>
  __device__ void copy(Floats* to, const Format& format, const Member& me) const {
    const int64_t offset = me.column<Floats>() * format.bytes;
    const auto address = [=](const Step& step) {
      return (OfTargets ? step.target : step.row) + offset;
    };
    const auto has_word = [&](const Step& step, int turn = 0) {
      return me.lane + turn * gpu::warp_size < (OfTargets ? step.target_lanes : step.lanes);
    };
    if constexpr (Floats::width == 1) {
      if (format.bytes == 2) {  // No copy is as short as that.
        uint32_t bits[Depth];
        for_each([&](int k, const Step& step) {
          bits[k] = has_word(step) ? *reinterpret_cast<const std::uint16_t*>(address(step)) : 0;
        });
        return for_each(
            [&](int k, const Step&) { *reinterpret_cast<uint32_t*>(to + k * pitch) = bits[k]; });
      }
    }
    const auto copy_as = [&]<class Stored>(Stored) {
      const Step* step = steps;
#pragma unroll 4
      for (uint32_t k = 0; k < count; ++k, step += teams, to += pitch) {
        if (OfTargets && !has_word(*step)) continue;
        const auto* const from = reinterpret_cast<const Stored*>(address(*step));
        if constexpr (Floats::is_spread) {
#pragma unroll
          for (int i = 0; i < Floats::width; ++i)
            gpu::copy_async_cached(spread_element(to, i), from + i * gpu::warp_size,
                                   has_word(*step, i));
        } else {
          gpu::copy_async_cached(reinterpret_cast<Stored*>(to), from, has_word(*step));
        }
      }
    };
    if constexpr (Floats::is_spread) {
      copy_as(typename Floats::Value{});
    } else if (format.bytes == sizeof(typename Floats::Value)) {
      copy_as(Word<sizeof(Floats)>{});
    } else {
      copy_as(Word<max_of<int>(sizeof(Floats) / 2, 4)>{});
    }
  }
};

/// What is at a step's target: staged, or if `staged` is null, loaded now.
template <class Floats>
__device__ Floats word_at(const char* target, const Floats* staged, const Format& format,
                          int reach) {
  if (staged == nullptr) return Floats::at(target, format, reach);
  return Floats::from(staged_bits(staged), format.dtype);
}

/// Some terms of one segment, as one lane finds them staged.
template <class Floats, class Step>
struct Staged {
  const Step* steps;
  uint32_t step_pitch;
  const Floats* words;
  uint32_t pitch;
  uint32_t count;
  uint32_t present;  ///< A bit for each term that counts.
  int64_t position;  ///< Of the first.

  /// Calls `body(i, word)` for each in order. They were staged in the type `dtype`.
  template <class Body>
  __device__ void for_each(DType dtype, Body body) const {
    Floats::unpack_as(dtype, [&](auto unpack) {
      const Floats* word = words;
#pragma unroll 4
      for (uint32_t i = 0; i < count; ++i, word += pitch) body(i, unpack(staged_bits(word)));
    });
  }
};

}  // namespace hotloop::rows
