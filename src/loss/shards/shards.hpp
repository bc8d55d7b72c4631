// Cross entropy where each rank holds only some of the classes, as its back ends see it.
//
// Ranks exchange a few numbers for each row, and never the logits, as in Shoeybi et al.,
// "Megatron-LM: Training Multi-Billion Parameter Language Models Using Model Parallelism", 2019.
// Here each shard sums its exponentials against its own maximum, and the merge rescales them to the
// greatest, so one collective is enough:
//
//   logits --Summarize--> summary --all-gather--> summaries --Merge--> loss, merged
//   logits, merged --ShardGradient--> this rank's columns of the gradient
//
// A summary is a Header followed by a RowSummary for each target. A merged RowSummary holds the
// sums of the whole row, so the formulas of Row apply unchanged.
#pragma once

#include "hotloop/loss/shards.hpp"
#include "loss/cross_entropy/cross_entropy.hpp"

namespace hotloop::loss {

/// The classes that one rank holds.
struct Columns {
  int64_t first;
  int64_t count;

  HOTLOOP_INLINE bool holds(int64_t target) const {
    return target >= first && target - first < count;
  }
};

/// Checks that `count` classes from the shard's first lie among its classes.
Columns check_columns(const Call& call, const Shard& shard, int64_t count);

/// A hash of the options that sums depend on.
uint64_t fingerprint_options(const CrossEntropy& job);

struct Header {
  Columns columns;
  double weight;         ///< Of those classes. Only for smoothing.
  uint64_t fingerprint;  ///< Of all that the ranks must share. Never 0.
};

template <class Real>
struct RowSummary {
  Sums<Real> sums;
  Real target_logit = 0;  ///< 0 in the shards that do not have it.
};

/// A fingerprint lets the merge detect ranks that disagree on the targets or the options. It is the
/// options' hash plus this term for each target, a sum that threads may take in any order. The hash
/// is odd and the terms are even, so it is never 0, which marks a missing summary.
HOTLOOP_INLINE uint64_t fingerprint_term(int64_t row, int64_t target) {
  return 2 * scramble(scramble(row + 1) ^ target);
}

struct Summarize {
  CrossEntropy whole;  ///< Its logits are the shard's, and all else is of every class.
  Columns columns;
  uint64_t options_fingerprint;  ///< Odd.
  Header* header;

  template <class Real>
  HOTLOOP_INLINE RowSummary<Real>& row(int64_t number) const {
    return reinterpret_cast<RowSummary<Real>*>(header + 1)[number];
  }
};

/// What can be wrong with a summary: a fault's value.
enum class Mismatch : std::uint8_t { none, missing, foreign, overlapping, leaves_gap };

extern const FaultSite mismatch_site;

struct Merge {
  CrossEntropy whole;
  uint64_t options_fingerprint;
  SpacedSource summaries;
  int64_t shards;
  Sink merged;

  HOTLOOP_INLINE const Header& header(int64_t shard) const { return *summaries.at<Header>(shard); }

  HOTLOOP_INLINE Mismatch origin_mismatch(int64_t shard, uint64_t fingerprint) const {
    const uint64_t theirs = header(shard).fingerprint;
    return theirs == fingerprint ? Mismatch::none
           : theirs == 0         ? Mismatch::missing
                                 : Mismatch::foreign;
  }

  /// Shards that do not overlap hold every class if their counts add up.
  HOTLOOP_INLINE Mismatch place_mismatch(int64_t shard) const {
    const Columns mine = header(shard).columns;
    int64_t held = mine.count;
    for (int64_t other = 0; other < shard; ++other) {
      const Columns theirs = header(other).columns;
      if (max_of(mine.first, theirs.first) <
          min_of(mine.first + mine.count, theirs.first + theirs.count))
        return Mismatch::overlapping;
      held += theirs.count;
    }
    return shard + 1 == shards && held < whole.classes ? Mismatch::leaves_gap : Mismatch::none;
  }

  /// Writes a row of `merged`, and returns its loss.
  template <class Real>
  HOTLOOP_INLINE Real merge(const Totals& totals, int64_t row, bool mismatch) const {
    const int64_t target = whole.targets[row];
    auto& result = *reinterpret_cast<RowSummary<Real>*>(merged.at<Real>(row));
    if (const bool bad = mismatch || whole.is_bad(target); bad || whole.is_ignored(target)) {
      const Real value = bad ? not_a_number<Real> : 0;
      result = {{value, value, value}, value};
      return value;
    }

    const auto part = [&](int64_t shard) {
      return reinterpret_cast<const RowSummary<Real>*>(&header(shard) + 1)[row];
    };
    Real max = -largest<Real>;
    Real target_logit = 0;
    for (int64_t shard = 0; shard < shards; ++shard) {
      max = max_of(max, part(shard).sums.max);
      target_logit += part(shard).target_logit;
    }
    double sum = 0;
    double spread = 0;
    for (int64_t shard = 0; shard < shards; ++shard) {
      const Sums<Real> sums = part(shard).sums;
      sum += sums.sum * std::exp(sums.max - max);
      spread += sums.spread + weighted(header(shard).weight, double{max} - sums.max);
    }
    result = {{max, static_cast<Real>(sum), static_cast<Real>(spread)}, target_logit};
    return Row<Real>(whole, totals, row, target, target_logit, result.sums).loss;
  }
};

struct ShardGradient {
  CrossEntropy whole;
  Columns columns;
  Source merged;

  template <class Real>
  HOTLOOP_INLINE RowSummary<Real> row(int64_t number) const {
    return *reinterpret_cast<const RowSummary<Real>*>(merged.at<Real>(number));
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Summarize& job, Arena& arena);
void run(const Cuda& gpu, const Summarize& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const Merge& job, Arena& arena);
void run(const Cuda& gpu, const Merge& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const ShardGradient& job, Arena& arena);
void run(const Cuda& gpu, const ShardGradient& job, Arena& arena);

}  // namespace hotloop::loss
