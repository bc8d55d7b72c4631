// A team that keeps its vectors in registers: some neighbouring lanes of a warp, one GPU thread, or
// one CPU thread. Not part of the public interface.
#pragma once

#include "hotloop/detail/core/compiled/pack.hpp"
#include "hotloop/detail/core/compiled/team.hpp"
#include "hotloop/detail/core/compiled/unrolled.hpp"

namespace hotloop::compiled {

/// `Count` elements for each lane, in the widest chunks that divide them.
template <class T, int Count>
struct Chunked {
  static constexpr int width = Count % 4 == 0 && sizeof(T) == 4 ? 4 : Count % 2 == 0 ? 2 : 1;
  static constexpr int chunks = Count / width;

  struct alignas(width * sizeof(T)) Chunk {
    T values[width];
  };

  /// A lane's first chunk. A warp's are interleaved, so its lanes never meet in a bank of shared
  /// memory, even when each reads a different row.
  Chunk* first;

  HOTLOOP_INLINE Chunk& chunk(int i) const { return first[i * warp_lanes]; }
  HOTLOOP_INLINE T& operator[](int k) const { return chunk(k / width).values[k % width]; }
};

/// Each member holds `Count` elements of every vector, and works on `Width` of them at once; only a
/// CPU has a `Width` above 1. A member's k-th element is variable k * lanes + rank, or 0 past the
/// last variable.
template <class T, int Count, int Width = 1>
struct LaneTeam {
  using Scalar = T;
  using Pack = typename PackOf<T, Width>::type;
  static constexpr int count = Count;

  struct Vector {
    alignas(Pack) T values[Count];
  };

  struct At {
    int k;

    HOTLOOP_INLINE Pack load(const T* vector) const {
      if constexpr (Width == 1) {
        return vector[k];
      } else {
        return *reinterpret_cast<const Pack*>(vector + k);
      }
    }

    HOTLOOP_INLINE T load(Chunked<T, Count> row) const { return row[k]; }

    HOTLOOP_INLINE void store(T* vector, Pack pack) const {
      if constexpr (Width == 1) {
        vector[k] = pack;
      } else {
        *reinterpret_cast<Pack*>(vector + k) = pack;
      }
    }
  };

  int n;
  int lanes = 1;  ///< A power of two.
  int lane = 0;   ///< Within the warp.

  HOTLOOP_INLINE int rank() const { return lane & (lanes - 1); }
  HOTLOOP_INLINE bool leads() const { return rank() == 0; }
  HOTLOOP_INLINE unsigned members() const {
    return lanes == warp_lanes ? ~0U : ((1U << lanes) - 1) << (lane - rank());
  }

  template <class Body>
  HOTLOOP_INLINE static void each(const Body& body) {
    unrolled<Count, Width>([&](int k) { body(At{k}); });
  }

  /// body(k, i) for each of this member's elements, whether or not the variable i is in use.
  template <class Body>
  HOTLOOP_INLINE void each_element(const Body& body) const {
    unrolled<Count>([&](int k) { body(k, k * lanes + rank()); });
  }

  /// A null row opens as zeros.
  HOTLOOP_INLINE Vector open(const T* row) const {
    Vector vector;
    each_element([&](int k, int i) { vector.values[k] = row != nullptr && i < n ? row[i] : 0; });
    return vector;
  }

  HOTLOOP_INLINE static Vector blank(const T*) { return {}; }

  HOTLOOP_INLINE void close(const Vector& vector, T* row) const {
    each_element([&](int k, int i) {
      if (i < n) row[i] = vector.values[k];
    });
  }

  template <class... Totals>
  HOTLOOP_INLINE void reduce(Totals&... totals) const {
    ((totals.total = fold<Totals, Width>(totals.part)), ...);
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int distance = 1; distance < warp_lanes; distance *= 2) {
      if (distance >= lanes) break;
      ((totals.total =
            Totals::combine(totals.total, __shfl_xor_sync(members(), totals.total, distance))),
       ...);
    }
#endif
  }

  template <class Body>
  HOTLOOP_INLINE T sum_over(Body body) const {
    // A CPU would wait on each addition of a long sum, so it keeps several going.
    constexpr int chains = 4, step = chains * Width, whole = Count / step * step;
    if constexpr (Width == 1 || whole == 0) {
      return plain_sum(*this, body);
    } else {
      Pack parts[chains] = {};
      unrolled<whole, step, 4>([&](int first) {
        unrolled<chains>([&](int j) { parts[j] += body(At{first + j * Width}); });
      });
      unrolled<(Count - whole) / Width>([&](int j) { parts[j] += body(At{whole + j * Width}); });
      return fold<Sum<LaneTeam>, Width>((parts[0] + parts[1]) + (parts[2] + parts[3]));
    }
  }

  /// Orders the members' accesses to memory.
  HOTLOOP_INLINE void sync() const {
#ifdef __CUDA_ARCH__
    if (lanes > 1) __syncwarp(members());
#endif
  }

 private:
  template <class Total, int Wide>
  HOTLOOP_INLINE static T fold(typename PackOf<T, Wide>::type pack) {
    if constexpr (Wide == 1) {
      return pack;
    } else if constexpr (Wide == 4 && sizeof(T) == 4) {
      // Whole registers are shuffled, since GCC would sum half of one by a slow horizontal add.
      using Four = decltype(pack);
      const Four pairs = Total::combine(pack, Four{pack[2], pack[3], pack[0], pack[1]});
      return Total::combine(pairs, Four{pairs[1], pairs[0], pairs[3], pairs[2]})[0];
    } else {
      typename PackOf<T, Wide / 2>::type halves[2];
      __builtin_memcpy(halves, &pack, sizeof pack);
      return fold<Total, Wide / 2>(Total::combine(halves[0], halves[1]));
    }
  }
};

}  // namespace hotloop::compiled
