// A slice is one team's part of a row of logits. A row may start at any element, so it is split
// into aligned 16-byte vectors and a few loose elements at either end. With four threads:
//
//   element or vector   | . . | vector | vector | vector | vector | vector | . |
//   thread                0 1      0        1        2        3        0     2
//
// A thread has the same elements in both passes. It can therefore keep its vectors in shared
// memory, or overwrite them in place, with no barrier.
#pragma once

#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"
#include "loss/walk/walk.hpp"

namespace hotloop::loss {

/// Some neighbouring logits.
template <int Count>
using Logits = Group<float, Count>;

template <class T>
inline constexpr int vector_length = sizeof(uint4) / sizeof(T);

template <class T>
__device__ Logits<vector_length<T>> unpack(uint4 bits) {
  T stored[vector_length<T>];
  memcpy(stored, &bits, sizeof bits);
  Logits<vector_length<T>> logits;
#pragma unroll
  for (int i = 0; i < vector_length<T>; ++i) logits.values[i] = widen(stored[i]);
  return logits;
}

template <class T>
__device__ uint4 pack(const Logits<vector_length<T>>& logits) {
  if constexpr (std::is_same_v<T, float>) {
    return bits_as<uint4>(logits);
  } else {
    const auto pair = [&](int i) {
      const float* const two = logits.values + 2 * i;
      return std::is_same_v<T, BFloat16> ? gpu::pack_bfloat16(two[0], two[1])
                                         : gpu::pack_float16(two[0], two[1]);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
}

/// The most vectors in each of a row's parts.
template <class T>
HOTLOOP_INLINE int64_t vectors_per_part(int64_t length, int parts) {
  return ceil_div(length / vector_length<T>, parts);
}

/// Teams for short rows. The work that is done once for a row costs a warp the same however many
/// rows it has, and with a few hundred logits that is most of the work.
using Quad = gpu::Lanes<4>;
using Octet = gpu::Lanes<8>;

template <class Team>
concept IsQuad = std::is_base_of_v<Quad, Team>;

template <class Team>
concept IsOctet = std::is_base_of_v<Octet, Team>;

/// Where a team's part of a row lies. The loose elements go with the first part.
template <class Team, class T>
struct Peeling {
  /// A row can have 14 loose elements, so an octet's lanes may have two each.
  static constexpr int most_loose = IsOctet<Team> && vector_length<T> > 4 ? 2 : 1;

  int64_t first;  ///< The column of its first vector.
  int vectors;
  int64_t loose[most_loose];  ///< The columns of this thread's loose elements, or -1.

  __device__ Peeling(const T* row, int64_t length, int64_t part_vectors) {
    constexpr int width = vector_length<T>;
    const auto head =
        min_of<int64_t>(-reinterpret_cast<uintptr_t>(row) % sizeof(uint4) / sizeof(T), length);
    const int64_t all = (length - head) / width;
    const int64_t before = Team::part() * part_vectors;
    first = head + before * width;
    vectors = static_cast<int>(max_of<int64_t>(min_of(all - before, part_vectors), 0));
#pragma unroll
    for (int k = 0; k < most_loose; ++k) {
      const int number = Team::rank() + k * Team::size();
      const bool is_mine = Team::part() == 0 && number < length - all * width;
      loose[k] = !is_mine ? -1 : number < head ? number : number + all * width;
    }
  }

  /// Calls body(k) for each of `loose` that is a column.
  __device__ void each_loose(auto body) const {
#pragma unroll
    for (int k = 0; k < most_loose; ++k) {
      if (loose[k] >= 0) body(k);
    }
  }

  /// Whether this thread has that column.
  __device__ bool owns(int64_t column) const {
    const int64_t i = (column - first) / vector_length<T>;
    return column == loose[0] || column == loose[most_loose - 1] ||
           (column >= first && i < vectors && static_cast<int>(i) % Team::size() == Team::rank());
  }

  __device__ void fill(T* row, float value) const {
    Logits<vector_length<T>> values;
    for (float& each : values.values) each = value;
    for (int i = Team::rank(); i < vectors; i += Team::size())
      __stcs(reinterpret_cast<uint4*>(row + first) + i, pack<T>(values));
    each_loose([&](int k) { row[loose[k]] = narrow<T>(value); });
  }
};

/// Reads and writes a slice. If `Held`, the constructor starts copying it into shared memory, where
/// both passes find it. Otherwise each pass reads it from global memory.
template <class Team, class T, bool Held>
class Slice {
 public:
  static constexpr int width = vector_length<T>;

  const Peeling<Team, T> place;

  __device__ Slice(const T* row, int64_t length, int64_t part_vectors)
      : place(row, length, part_vectors), row_(row) {
    if constexpr (Held) {
#pragma unroll 4
      for (int i = Team::rank(); i < place.vectors; i += Team::size())
        gpu::copy_async(gpu::dynamic_shared<uint4>() + i, body() + i);
      gpu::commit_copies();
    }
    place.each_loose([&](int k) { loose_[k] = widen(row[place.loose[k]]); });
  }

  /// Calls visit(logits, column) on all of this thread's.
  template <class Visit>
  __device__ void read(Visit visit) const {
    place.each_loose([&](int k) { visit(Logits<1>{loose_[k]}, place.loose[k]); });
    for_each_vector<false>([&](int i, uint4 bits) { visit(unpack<T>(bits), column_of(i)); });
  }

  /// out[column] = value(logit, column), for all of this thread's. `out` may be the row itself.
  template <class Value>
  __device__ void write(T* out, Value value) const {
    place.each_loose(
        [&](int k) { out[place.loose[k]] = narrow<T>(value(loose_[k], place.loose[k])); });
    T* const to = out + place.first;
    const bool aligned = reinterpret_cast<uintptr_t>(to) % sizeof(uint4) == 0;
    for_each_vector<true>([&](int i, uint4 bits) {
      Logits<width> logits = unpack<T>(bits);
#pragma unroll
      for (int k = 0; k < width; ++k) logits.values[k] = value(logits.values[k], column_of(i) + k);
      bits = pack<T>(logits);
      if (aligned && Held) {
        reinterpret_cast<uint4*>(to)[i] = bits;
      } else if (aligned) {
        __stcs(reinterpret_cast<uint4*>(to) + i, bits);  // Leaves L2 to rows that are read again.
      } else {
        memcpy(to + int64_t{i} * width, &bits, sizeof bits);
      }
    });
  }

 private:
  // The loads that a thread issues before it uses any. More would hide more of memory's latency,
  // but take registers.
  static constexpr int in_flight = 4;

  __device__ const uint4* body() const {
    return reinterpret_cast<const uint4*>(row_ + place.first);
  }
  __device__ int64_t column_of(int vector) const { return place.first + int64_t{vector} * width; }

  // From memory, the last pass goes backwards, so that it starts on what L2 still holds.
  template <bool Last, class Body>
  __device__ void for_each_vector(Body use) const {
    if constexpr (Held) {
      gpu::await_copies<0>();
#pragma unroll 2
      for (int i = Team::rank(); i < place.vectors; i += Team::size())
        use(i, gpu::dynamic_shared<uint4>()[i]);
    } else {
      const int step = in_flight * Team::size();
      const int rounds = ceil_div(place.vectors, step);
#pragma unroll 1
      for (int round = 0; round < rounds; ++round) {
        const int first = (Last ? rounds - 1 - round : round) * step + Team::rank();
        uint4 loaded[in_flight];
#pragma unroll
        for (int k = 0; k < in_flight; ++k) {
          if (const int i = first + k * Team::size(); i < place.vectors)
            loaded[k] = Last ? __ldcs(body() + i) : __ldcg(body() + i);
        }
#pragma unroll
        for (int k = 0; k < in_flight; ++k) {
          if (const int i = first + k * Team::size(); i < place.vectors) use(i, loaded[k]);
        }
      }
    }
  }

  const T* const row_;
  float loose_[Peeling<Team, T>::most_loose] = {};
};

/// A row of a few dozen logits has too few vectors to be worth peeling, so a quad's
/// lanes take its elements in turn, and L1 holds them between the passes.
inline constexpr int64_t most_quad_classes = 96;

template <IsQuad Team, class T>
struct Peeling<Team, T> {
  int length;

  __device__ Peeling(const T*, int64_t length, int64_t) : length(static_cast<int>(length)) {}

  __device__ static bool owns(int64_t column) { return column % Quad::size() == Quad::rank(); }

  __device__ void each(auto body) const {
#pragma unroll 2
    for (int i = Quad::rank(); i < length; i += Quad::size()) body(i);
  }

  __device__ void fill(T* row, float value) const {
    each([&](int i) { row[i] = narrow<T>(value); });
  }
};

template <IsQuad Team, class T>
class Slice<Team, T, false> {
 public:
  const Peeling<Team, T> place;

  __device__ Slice(const T* row, int64_t length, int64_t) : place(row, length, 0), row_(row) {}

  __device__ void read(auto visit) const {
    place.each([&](int i) { visit(Logits<1>{widen(row_[i])}, i); });
  }

  __device__ void write(T* out, auto value) const {
    place.each([&](int i) { out[i] = narrow<T>(value(widen(row_[i]), i)); });
  }

 private:
  const T* const row_;
};

}  // namespace hotloop::loss
