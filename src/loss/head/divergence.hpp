// The jobs of hotloop/loss/divergence.hpp, for both devices. The generalised Jensen-Shannon
// divergence is that of Agarwal et al., "On-Policy Distillation of Language Models", 2024.
//
// KL(p || q) needs one walk. With P and Q the two sides' logits less their maxima,
//
//   KL = cross / sum(exp P) - log sum(exp P) + log sum(exp Q),   where cross = sum(exp P (P - Q))
//
// and `cross` can be rescaled when either maximum rises, as the sums can. The mixture's logarithm
// has no such form, so a beta between 0 and 1 takes a second round, once the sums are known.
#pragma once

#include "hotloop/loss/divergence.hpp"
#include "loss/walk/walk.hpp"

namespace hotloop::loss {

/// The sums of KL(p || q).
template <class Team, class Value>
struct PairTally {
  using Real = typename Team::Real;

  Tally<Team, Value> p;
  Tally<Team, Value> q;
  Value cross = {};

  template <class Values>
  HOTLOOP_INLINE void add(const Values& of_p, const Values& of_q) {
    move_cross(p.max_with(of_p), q.max_with(of_q));
    const Values exponentials = p.add(of_p, Spread::none);
    q.add(of_q, Spread::none);
    Value added{};
    for (int i = 0; i < Values::count; ++i)
      added += weighted(exponentials[i], (of_p[i] - p.max) - (of_q[i] - q.max));
    cross += added;
  }

  HOTLOOP_INLINE void absorb(PairTally other) {
    const Value p_max = max_of(p.max, other.p.max);
    const Value q_max = max_of(q.max, other.q.max);
    move_cross(p_max, q_max);
    other.move_cross(p_max, q_max);
    cross += other.cross;
    p.absorb(other.p, Spread::none);
    q.absorb(other.q, Spread::none);
  }

  HOTLOOP_INLINE PairTally<Team, Real> across_team() const {
    PairTally moved = *this;
    PairTally<Team, Real> all{moved.p.across_team(Spread::none), moved.q.across_team(Spread::none)};
    moved = *this;
    moved.move_cross(all.p.max - Value{}, all.q.max - Value{});
    all.cross = Team::sum(moved.cross);
    return all;
  }

 private:
  // Comes before the tallies are raised to these maxima.
  HOTLOOP_INLINE void move_cross(Value p_max, Value q_max) {
    const Value change = weighted(p.sum, (p.max - p_max) - (q.max - q_max));
    cross = weighted(Team::exp(p.max - p_max), cross + change);
  }
};

/// Here p is the teacher, unless beta is 1.
template <class Real>
struct DivergenceSums {
  Real divergence;
  Real p_max;
  Real p_sum;
  Real q_max;
  Real q_sum;
  Real cross;
  Real of_student;  ///< KL(student || m), where m is the teacher if beta is 1.
  Real of_teacher;  ///< KL(teacher || m)

  /// Zeros are the sums of no classes.
  template <class Team>
  HOTLOOP_INLINE PairTally<Team, Real> tally() const {
    return {{p_sum == 0 ? -largest<Real> : p_max, p_sum},
            {q_sum == 0 ? -largest<Real> : q_max, q_sum},
            cross};
  }
};

static_assert(sizeof(DivergenceSums<float>) == divergence_width * sizeof(float));

/// log(1 + x) for x from 0 to 1. It is 2 atanh(s) with s = x / (2 + x), which is at most 1/3, so
/// that each term of the series is under a ninth of the one before.
template <class Real, class Value>
HOTLOOP_INLINE Value log_of_one_plus(Value x) {
  constexpr int terms = sizeof(Real) == 4 ? 7 : 17;
  const Value s = x / (2 + x);
  Value series{};
  for (int k = terms - 1; k >= 0; --k) series = series * (s * s) + Real{2} / Real(2 * k + 1);
  return s * series;
}

struct Divergence {
  struct Side {
    SpacedSource logits;
    DType dtype;
    Shaping shaping;

    template <class Team>
    HOTLOOP_INLINE ShapedRow<Team> row(int64_t token) const {
      return {{logits.at<char>(token), dtype}, shaping};
    }
  };

  Side student;
  Side teacher;
  int64_t tokens;
  int64_t count;  ///< Of the tile's classes.
  double beta;
  SpacedSource mask;

  HOTLOOP_INLINE bool counts(int64_t token) const {
    return mask.data == nullptr || *mask.at<std::uint8_t>(token) != 0;
  }

  /// A token's log-probabilities, once its first round is over.
  template <class Team, class Real = typename Team::Real, class Value = typename Team::Value>
  struct Normalized {
    struct Normalizer {
      Real max;
      Real log_sum;

      HOTLOOP_INLINE Value operator()(Value z) const { return (z - max) - log_sum; }
    };

    Normalizer student;
    Normalizer teacher;
    Real log_student_share;
    Real log_teacher_share;

    HOTLOOP_INLINE Normalized(const DivergenceSums<Real>& sums, double beta)
        : log_student_share(std::log(static_cast<Real>(1 - beta))),
          log_teacher_share(std::log(static_cast<Real>(beta))) {
      const Normalizer p{sums.p_max, std::log(sums.p_sum)};
      const Normalizer q{sums.q_max, std::log(sums.q_sum)};
      student = beta == 1 ? p : q;
      teacher = beta == 1 ? q : p;
    }

    /// It is NaN for a class that both sides mask, whose weight is then 0.
    HOTLOOP_INLINE Value log_mixture(Value log_student, Value log_teacher) const {
      const Value a = log_student + log_student_share;
      const Value b = log_teacher + log_teacher_share;
      return max_of(a, b) + log_of_one_plus<Real>(Team::exp(-magnitude(a - b)));
    }
  };
};

/// The first round.
struct SummarizeDivergence : Divergence {
  void* sums;

  template <class Team, class Real = typename Team::Real>
  HOTLOOP_INLINE void operator()(Team, int64_t token) const {
    if (!counts(token)) return;
    const ShapedRow<Team> p = (beta == 1 ? student : teacher).row<Team>(token);
    const ShapedRow<Team> q = (beta == 1 ? teacher : student).row<Team>(token);
    PairTally<Team, Real> total;
    for_each_span<Team>(count, [&](int64_t begin, int64_t end) {
      PairTally<Team, typename Team::Value> mine;
      Team::each(begin, end, [&](auto at) { mine.add(p(at), q(at)); });
      total.absorb(mine.across_team());
    });
    if (!Team::leads()) return;
    auto& own = static_cast<DivergenceSums<Real>*>(sums)[token];
    total.absorb(own.template tally<Team>());
    const Real kl = total.cross / total.p.sum + std::log(total.q.sum / total.p.sum);
    own = {kl,          total.p.max, total.p.sum,        total.q.max,
           total.q.sum, total.cross, beta == 1 ? kl : 0, 0};
  }
};

/// The second.
struct SummarizeMixture : Divergence {
  void* sums;

  template <class Team, class Real = typename Team::Real, class Value = typename Team::Value>
  HOTLOOP_INLINE void operator()(Team, int64_t token) const {
    if (!counts(token)) return;
    auto& own = static_cast<DivergenceSums<Real>*>(sums)[token];
    const Normalized<Team> log_of(own, beta);
    const ShapedRow<Team> students = student.row<Team>(token);
    const ShapedRow<Team> teachers = teacher.row<Team>(token);
    Real of_student = 0;
    Real of_teacher = 0;
    for_each_span<Team>(count, [&](int64_t begin, int64_t end) {
      Value student_terms{};
      Value teacher_terms{};
      Team::each(begin, end, [&](auto at) {
        const auto s = students(at);
        const auto t = teachers(at);
        for (int i = 0; i < s.count; ++i) {
          const Value log_s = log_of.student(s[i]);
          const Value log_t = log_of.teacher(t[i]);
          const Value log_m = log_of.log_mixture(log_s, log_t);
          student_terms += weighted(Team::exp(log_s), log_s - log_m);
          teacher_terms += weighted(Team::exp(log_t), log_t - log_m);
        }
      });
      of_student += Team::sum(student_terms);
      of_teacher += Team::sum(teacher_terms);
    });
    if (!Team::leads()) return;
    own.of_student += of_student;
    own.of_teacher += of_teacher;
    own.divergence = static_cast<Real>(beta * own.of_teacher + (1 - beta) * own.of_student);
  }
};

/// With respect to the student's shaped logits, the gradient is s - t if beta is 0. Otherwise it is
/// s (log(s / m) - KL(s || m)), times 1 - beta for a mixture.
struct DivergenceGradient : Divergence {
  const void* sums;
  Operand scale;
  double chain;  ///< What shaping multiplies a logit by, before any cap bends it.
  SpacedSink out;
  DType out_dtype;

  template <class Team, class Real = typename Team::Real, class Value = typename Team::Value>
  HOTLOOP_INLINE void operator()(Team, int64_t token) const {
    const TypedRow<void> row{out.at<char>(token), out_dtype};
    if (!counts(token)) return clear_row<Team>(row, count);

    const auto own = static_cast<const DivergenceSums<Real>*>(sums)[token];
    const Normalized<Team> log_of(own, beta);
    const auto factor = static_cast<Real>(scale.get() * chain * (beta == 1 ? 1 : 1 - beta));
    const ShapedRow<Team> students = student.row<Team>(token);
    const ShapedRow<Team> teachers = teacher.row<Team>(token);
    const bool is_forward = beta == 0;
    const bool is_reverse = beta == 1;
    write_row<Team>(row, count, out_dtype != student.dtype, [&](auto at) {
      const auto s = students(at);
      const auto t = teachers(at);
      auto gradient = s;
      const auto each = [&](auto formula) {
        for (int i = 0; i < s.count; ++i)
          gradient[i] = factor * formula(log_of.student(s[i]), log_of.teacher(t[i]));
      };
      const auto against = [&](Value log_s, Value log_m) {
        return weighted(Team::exp(log_s), (log_s - log_m) - own.of_student);
      };
      if (is_forward) {
        each([](Value log_s, Value log_t) { return Team::exp(log_s) - Team::exp(log_t); });
      } else if (is_reverse) {
        each(against);
      } else {
        each([&](Value log_s, Value log_t) {
          return against(log_s, log_of.log_mixture(log_s, log_t));
        });
      }
      students.uncap(gradient, s);
      return gradient;
    });
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const SummarizeDivergence& job, Arena& arena);
void run(const Cuda& gpu, const SummarizeDivergence& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const SummarizeMixture& job, Arena& arena);
void run(const Cuda& gpu, const SummarizeMixture& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const DivergenceGradient& job, Arena& arena);
void run(const Cuda& gpu, const DivergenceGradient& job, Arena& arena);

}  // namespace hotloop::loss
