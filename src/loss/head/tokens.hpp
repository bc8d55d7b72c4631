// The jobs of hotloop/loss/head.hpp on tiles and on tokens, for both devices.
//
// A token's loss needs only a few sums over its logits, which can be gathered a tile at a time.
// From those come the coefficients of its gradient, so each tile's gradient then needs no other:
//
//   tiles --SummarizeTile--> TokenSums --Conclude--> losses
//                                \--FindSlopes--> Slopes --TileGradient--> each tile's gradient
#pragma once

#include "hotloop/loss/head.hpp"
#include "loss/shards/shards.hpp"
#include "loss/walk/walk.hpp"

namespace hotloop::loss {

/// A kept exponential is exp(z - reference - kept_margin). bfloat16 has float32's range, which
/// holds that for any z within kept_reach of the shift, and leaves room for the products.
inline constexpr float kept_margin = 30;
inline constexpr float kept_reach = 40;

/// The arithmetic of a team of one, for work on a token's few numbers.
template <class R>
struct Scalars {
  using Real = R;

  HOTLOOP_INLINE static Real exp(Real x) { return std::exp(x); }
};

template <class Real>
struct TokenSums {
  Real max;
  Real sum;
  Real spread;
  Real weight;
  Real target_logit;
  Real seal;  ///< Head::seal of the classes that these are the sums of.

  /// Zeros are the sums of no classes.
  template <class Team = Scalars<Real>>
  HOTLOOP_INLINE Tally<Team, Real> tally() const {
    return {sum == 0 ? -largest<Real> : max, sum, spread, weight};
  }
};

/// For a class with shaped logit z and weight w, and d = z - shift, the gradient is
///
///   scale * ((factor + tilt * d) * exp(d) - even * w) * the cap's slope
///
/// or scale * target at the target. Tiles leave out `scale`.
template <class Real>
struct Slopes {
  Real scale = 1;
  Real shift = 0;
  Real factor = 0;
  Real tilt = 0;
  Real even = 0;
  Real target = 0;
  Real is_stale = 0;  ///< 1 if the token's kept exponentials are not its tiles' rows.
};

static_assert(sizeof(TokenSums<float>) == sums_width * sizeof(float));
static_assert(sizeof(Slopes<float>) == slopes_width * sizeof(float));

/// What all the jobs have.
struct Head {
  CrossEntropy whole;  ///< Its logits are the tile's, and all else is of every class.
  Columns columns;
  Spread spread;
  uint64_t fingerprint;  ///< Of the options.

  HOTLOOP_INLINE bool counts(int64_t target) const {
    return !whole.is_ignored(target) && !whole.is_bad(target);
  }

  /// A hash of a run of classes, as the difference of a hash of its two ends. The seals of runs
  /// that follow each other add up, modulo 2^24, to that of their union. So one comparison finds a
  /// gap, an overlap, and a run that was summed for another target or other options.
  HOTLOOP_INLINE uint32_t seal(int64_t target, Columns run) const {
    const uint64_t key = scramble(fingerprint ^ target);
    return (scramble(key + run.first + run.count) - scramble(key + run.first)) % seal_modulus;
  }

  /// Adds another part's sums to a token's.
  template <class Real>
  HOTLOOP_INLINE void add(TokenSums<Real>& sums, const TokenSums<Real>& part) const {
    auto tally = sums.tally();
    tally.absorb(part.tally(), spread);
    const auto seals = static_cast<uint32_t>(sums.seal) + static_cast<uint32_t>(part.seal);
    sums = {tally.max,
            tally.sum,
            tally.spread,
            tally.weight,
            sums.target_logit + part.target_logit,
            static_cast<Real>(seals % seal_modulus)};
  }

  /// The same for a tally of this job's columns. `target_logit` is 0 unless they hold the target.
  template <class Team, class Real>
  HOTLOOP_INLINE void add(TokenSums<Real>& sums, int64_t target, const Tally<Team, Real>& tally,
                          Real target_logit) const {
    add(sums, {tally.max, tally.sum, tally.spread, tally.weight, target_logit,
               static_cast<Real>(seal(target, columns))});
  }

  template <class Real>
  HOTLOOP_INLINE Row<Real> row(int64_t token, const TokenSums<Real>& sums) const {
    return {whole,
            {0, sums.weight},
            token,
            whole.targets[token],
            sums.target_logit,
            sums.tally().sums()};
  }

  static constexpr uint32_t seal_modulus = 1 << 24;  // So that a float holds a seal exactly.
};

struct SummarizeTile : Head {
  void* sums;

  template <class Team, class Real = typename Team::Real>
  HOTLOOP_INLINE void operator()(Team, int64_t token) const {
    const int64_t target = whole.targets[token];
    const ShapedRow<Team> logits({whole.logits.at<char>(token), whole.dtype}, Shaping::of(whole));
    const auto tally = tally_row(logits, counts(target) ? columns.count : 0, spread, [&](auto at) {
      return class_weights<Real>(whole, columns.first, at);
    });
    Real target_logit = 0;
    if (const int64_t column = target - columns.first; counts(target) && columns.holds(target)) {
      // As a row of one class, so that it is shaped exactly as it was among the others.
      Team::each(column, column + 1, [&](auto at) { target_logit = Team::max(logits(at)[0]); });
    }
    if (Team::leads()) add(static_cast<TokenSums<Real>*>(sums)[token], target, tally, target_logit);
  }
};

extern const FaultSite unsealed_site;

struct Conclude : Head {
  SpacedSource parts;
  int64_t ranks;
  void* merged;
  Sink entropy;
  Sink is_top;

  template <class Real>
  HOTLOOP_INLINE TokenSums<Real> total(int64_t token) const {
    TokenSums<Real> sums = parts.at<TokenSums<Real>>(0)[token];
    for (int64_t rank = 1; rank < ranks; ++rank) add(sums, parts.at<TokenSums<Real>>(rank)[token]);
    return sums;
  }

  template <class Real>
  HOTLOOP_INLINE bool is_sealed(int64_t token, const TokenSums<Real>& sums) const {
    return sums.seal == static_cast<Real>(seal(whole.targets[token], {0, whole.classes}));
  }

  template <class Real>
  HOTLOOP_INLINE void write(int64_t token, TokenSums<Real> sums) const {
    const int64_t target = whole.targets[token];
    const bool sealed = is_sealed(token, sums);
    if (!sealed || whole.is_bad(target)) sums.sum = not_a_number<Real>;
    static_cast<TokenSums<Real>*>(merged)[token] = sums;
    const bool is_zero = sealed && whole.is_ignored(target);
    *whole.loss.at<Real>(token) = is_zero          ? 0
                                  : counts(target) ? row(token, sums).loss
                                                   : not_a_number<Real>;
    if (entropy.data != nullptr)
      *entropy.at<Real>(token) = is_zero ? 0 : std::log(sums.sum) + sums.spread / sums.sum;
    if (is_top.data != nullptr)
      *is_top.at<bool>(token) = !is_zero && sums.sum > 0 && sums.target_logit == sums.max;
  }
};

/// `whole.token_weights` is the upstream gradient of the losses.
struct FindSlopes : Head {
  const void* merged;
  Source for_entropy;
  Source reference;
  void* slopes;

  template <class Real>
  HOTLOOP_INLINE void write(int64_t token) const {
    const int64_t target = whole.targets[token];
    Slopes<Real> found;
    if (whole.is_bad(target)) {
      found = {.factor = not_a_number<Real>, .is_stale = 1};
    } else if (!whole.is_ignored(target)) {
      const TokenSums<Real> sums = static_cast<const TokenSums<Real>*>(merged)[token];
      found = plain(token, target, sums);
      if (reference.data != nullptr) rebase(found, *reference.at<Real>(token) + kept_margin);
    }
    static_cast<Slopes<Real>*>(slopes)[token] = found;
  }

 private:
  template <class Real>
  HOTLOOP_INLINE Slopes<Real> plain(int64_t token, int64_t target,
                                    const TokenSums<Real>& sums) const {
    Row<Real> loss = row(token, sums);
    Slopes<Real> found{.shift = loss.max, .factor = loss.factor, .even = loss.even};
    if (for_entropy.data != nullptr) {
      // The entropy's gradient is -p (log p + entropy), and that bracket is d + spread / sum.
      found.tilt = -*for_entropy.at<Real>(token) * static_cast<Real>(whole.logit_scale) / sums.sum;
      found.factor += found.tilt * (sums.spread / sums.sum);
      loss.factor =
          found.factor + found.tilt * max_of(sums.target_logit - sums.max, -largest<float>);
    }
    found.target = loss.target_gradient(whole, target, sums.target_logit);
    return found;
  }

  // Moves the factor into `scale`, so that the tiles hold the exponentials as they were kept. A
  // token keeps its plain slopes if those have overflowed or vanished, or its target's entry would.
  template <class Real>
  HOTLOOP_INLINE static void rebase(Slopes<Real>& found, Real shift) {
    const Real scale = found.factor * std::exp(shift - found.shift);
    const Real target = found.target == 0 ? 0 : found.target / scale;
    if (magnitude(shift - found.shift) <= kept_reach && magnitude(target) < Real(1e30)) {
      found = {.scale = scale, .shift = shift, .factor = 1, .target = target};
    } else {
      found.is_stale = 1;
    }
  }
};

/// (factor + tilt * d) * exp(d), which is 0 for a masked class.
template <class Value, class Real>
HOTLOOP_INLINE Value tilted(const Slopes<Real>& slopes, Value d, Value exponential) {
  return (slopes.factor + slopes.tilt * max_of(d, Value{} - 1000)) * exponential;
}

struct TileGradient : Head {
  const void* slopes;
  DType out_dtype;

  template <class Team, class Real = typename Team::Real>
  HOTLOOP_INLINE void operator()(Team, int64_t token) const {
    const int64_t target = whole.targets[token];
    const TypedRow<void> out{whole.out.at<char>(token), out_dtype};
    if (whole.is_ignored(target)) return clear_row<Team>(out, columns.count);

    const Slopes<Real> own = static_cast<const Slopes<Real>*>(slopes)[token];
    const ShapedRow<Team> logits({out.data, whole.dtype}, Shaping::of(whole));
    write_row<Team>(out, columns.count, out_dtype != whole.dtype, [&](auto at) {
      const auto z = logits(at);
      auto gradient = z;
      for (int i = 0; i < z.count; ++i)
        gradient[i] = tilted(own, z[i] - own.shift, Team::exp(z[i] - own.shift));
      if (spread == Spread::of_weights) {
        const auto weights = class_weights<Real>(whole, columns.first, at);
        for (int i = 0; i < z.count; ++i) gradient[i] -= own.even * weights[i];
      }
      logits.uncap(gradient, z);
      return gradient;
    });
    if (!columns.holds(target)) return;
    Team::sync();  // The target's entry is written again, and that must land last.
    with_elements<Real>(out, [&]<class T>(T* data) {
      if (Team::leads()) data[target - columns.first] = narrow<T>(own.target);
    });
  }
};

/// The checks that begin each call. `dtype` is that of the logits, or of their operands.
Head check_head(Call& call, DType dtype, const View& targets, const Shard& tile, int64_t count,
                const HeadOptions& options);

/// Checks a dense array with `width` reals for each token.
void check_per_token(const Argument& array, const Head& head, int64_t width);

/// Checks that a gradient of this type can overwrite the logits.
void check_gradient_type(const Call& call, DType logits, DType gradient);

template <Isa isa>
void run(Cpu<isa> cpu, const SummarizeTile& job, Arena& arena);
void run(const Cuda& gpu, const SummarizeTile& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const Conclude& job, Arena& arena);
void run(const Cuda& gpu, const Conclude& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const FindSlopes& job, Arena& arena);
void run(const Cuda& gpu, const FindSlopes& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const TileGradient& job, Arena& arena);
void run(const Cuda& gpu, const TileGradient& job, Arena& arena);

}  // namespace hotloop::loss
