// How a CPU keeps a query's k greatest rankings.
//
// A heap would mispredict a branch at every level, for each ranking that it takes in. Here rankings
// are simply appended until there are 2 k, and a partition with no branches then drops the lesser
// half. The bar that a ranking must beat rises only at those times, which lets in a few more.
#pragma once

#include "core/simd/vec.hpp"

namespace hotloop::match {
inline namespace HOTLOOP_ISA {

class Reservoir {
 public:
  /// The memory must hold 2 k rankings.
  Reservoir(uint64_t* memory, int k) : at_(memory), k_(k) {}

  /// No ranking up to this is among the k greatest. It is 0 at first, which stands for none.
  uint64_t bar() const { return bar_; }

  /// The rankings that are not 0 must all differ.
  void offer(uint64_t ranking) {
    at_[count_] = ranking;
    count_ += ranking > bar_ ? 1 : 0;
    if (count_ < 2 * k_) return;
    bring_forward<false>(at_, count_, k_);
    count_ = k_;
    bar_ = at_[k_ - 1];
  }

  /// Writes the k greatest in order, and 0 in any places that are left over.
  void write(uint64_t* to) const {
    bring_forward<true>(at_, count_, k_);
    for (int i = 0; i < k_; ++i) to[i] = i < count_ ? at_[i] : 0;
  }

 private:
  // So few are sorted by counting how many beat each, which takes no branches either.
  static constexpr int few = 16;

  // Hoare's quickselect: moves the `wanted` greatest to the front, with the least of them last. If
  // they are to be `Sorted` it is quicksort.
  template <bool Sorted>
  static void bring_forward(uint64_t* at, int count, int wanted) {
    while (count > few && wanted > 0) {
      const int pivot = partition(at, count);
      if (pivot >= wanted) {
        count = pivot;
        continue;
      }
      if (Sorted) bring_forward<true>(at, pivot, pivot);
      at += pivot + 1, count -= pivot + 1, wanted -= pivot + 1;
    }
    if (wanted == 0) return;
    uint64_t given[few] = {};
    for (int i = 0; i < count; ++i) given[i] = at[i];
    for (int i = 0; i < count; ++i) {
      int64_t place = 0;
      for (const uint64_t other : given) place += other > given[i] ? 1 : 0;
      at[place] = given[i];
    }
  }

  // Lomuto's, about the median of three. Returns where that ends up, after all that are greater.
  static int partition(uint64_t* at, int count) {
    uint64_t &a = at[count / 4], &b = at[count / 2], &last = at[count - 1];
    const uint64_t least = min_of(min_of(a, b), last), most = max_of(max_of(a, b), last);
    const uint64_t pivot = a ^ b ^ last ^ least ^ most;
    a = most, b = least;
    int greater = 0;
    for (int i = 0; i + 1 < count; ++i) {
      const uint64_t next = at[i];
      at[i] = at[greater];
      at[greater] = next;
      greater += next > pivot ? 1 : 0;
    }
    last = at[greater];
    at[greater] = pivot;
    return greater;
  }

  uint64_t* at_;
  int k_;
  int count_ = 0;
  uint64_t bar_ = 0;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::match
