// A thread tallies whole chunks, a vector of experts at a time, or routes whole tokens. The tallies
// are bound by reading the probabilities, and routing by its exponentials.
#include "loss/router.hpp"

#include "core/parallel.hpp"
#include "core/simd/exp.hpp"
#include "core/simd/row.hpp"

namespace hotloop::loss {
namespace {

// Tokens whose probabilities are added in their own precision before they join a float64 sum.
constexpr int64_t run_length = 32;

template <class Real>
struct OneThread {
  template <class>
  using Pack = simd::Vec<Real>;

  static constexpr int rank() { return 0; }
  static constexpr int size() { return 1; }
  static void sync() {}
  static Real sum(Real value) { return value; }
  static Real sum(Pack<Real> values) { return simd::sum(values); }
  static Real max(Pack<Real> values) { return simd::max(values); }
  static Pack<Real> exp(Pack<Real> values) { return simd::exp(values); }
  static Real exp(Real value) { return simd::exp(simd::broadcast(value))[0]; }
  static void each(int count, auto body) { simd::for_each_vector<Real>(count, body); }
  static auto hold(int, auto value) { return value; }

  // An insertion sort of the best so far. Most vectors have nothing to beat the last of them.
  template <class T>
  static void choose(const T* row, auto z, int count, int64_t* chosen, int slots) {
    const auto order_of = [&](int64_t i) { return ranking(widen(row[i]), i); };
    int filled = 0;
    Real bar = not_a_number<Real>;  // Which stops nothing.
    each(count, [&](auto at) {
      for (uint32_t lanes = simd::lane_bits(~(z(at) <= bar)); lanes != 0; lanes &= lanes - 1) {
        const int64_t i = at.index + __builtin_ctz(lanes);
        if (i >= count) return;
        const auto order = order_of(i);
        if (filled == slots && order < order_of(chosen[slots - 1])) continue;
        filled += filled < slots ? 1 : 0;
        int slot = filled - 1;
        for (; slot > 0 && order_of(chosen[slot - 1]) < order; --slot)
          chosen[slot] = chosen[slot - 1];
        chosen[slot] = i;
      }
      if (filled == slots) bar = widen(row[chosen[slots - 1]]);
    });
  }
};

template <class T>
ChunkTotals tally(const LoadBalance& job, LoadBalance::Range range, double* probability,
                  double* listings) {
  using Real = RealOf<T>;
  const int64_t experts = job.tokens.experts;
  for (int64_t i = 0; i < experts; ++i) probability[i] = listings[i] = 0;
  ChunkTotals totals{};
  for (int64_t first = range.begin; first < range.end; first += run_length) {
    const T* rows[run_length];
    int counted = 0;
    for (int64_t token = first; token < lesser(first + run_length, range.end); ++token) {
      if (!job.tokens.counts(token)) continue;
      rows[counted++] = job.probs.at<T>(token);
      if (job.z_loss != 0) totals.squares += static_cast<const Real*>(job.squares)[token];
      for (int64_t slot = 0; slot < job.k; ++slot) {
        if (const int64_t expert = job.listed(token, slot); expert >= 0) ++listings[expert];
      }
    }
    totals.counted += counted;
    simd::for_each_vector<Real>(experts, [&](auto at) {
      simd::Vec<Real> sums{};
      for (int i = 0; i < counted; ++i) sums += at.load(rows[i]);
      for (int64_t lane = 0; lane < lesser<int64_t>(simd::lanes<Real>, experts - at.index); ++lane)
        probability[at.index + lane] += sums[lane];
    });
  }
  return totals;
}

template <class T>
void balance(int threads, const LoadBalance& job, Arena& arena) {
  const int64_t experts = job.tokens.experts;
  const int64_t chunks = job.chunks();
  const int64_t parts = job.tokens.sequences() * chunks;
  auto* const probability = arena.take<double>(parts * experts);
  auto* const listings = arena.take<double>(parts * experts);
  auto* const totals = arena.take<ChunkTotals>(parts);
  if (arena.sizing()) return;

  check_offsets(job.tokens);
  parallel_for(threads, parts, grain_for(job.tokens.count / parts * experts * int64_t{sizeof(T)}),
               [&](Piece piece) {
                 for (int64_t part = piece.begin; part < piece.end; ++part)
                   totals[part] = tally<T>(job, job.range(part, chunks),
                                           probability + part * experts, listings + part * experts);
               });

  double loss = 0;
  ChunkTotals all{};
  for (int64_t first = 0; first < parts; first += chunks) {
    double counted = 0;
    for (int64_t part = first; part < first + chunks; ++part) {
      counted += totals[part].counted;
      all.squares += totals[part].squares;
      for (int64_t i = 0; part > first && i < experts; ++i) {
        probability[first * experts + i] += probability[part * experts + i];
        listings[first * experts + i] += listings[part * experts + i];
      }
    }
    all.counted += counted;
    for (int64_t i = 0; i < experts; ++i) {
      loss += job.finish<RealOf<T>>(first / chunks * experts + i, listings[first * experts + i],
                                    probability[first * experts + i], counted);
    }
  }
  job.finish_loss<RealOf<T>>(loss, all.squares, all.counted);
}

template <class Body>
void for_each_token(int threads, const Tokens& tokens, int64_t cost, Body body) {
  check_offsets(tokens);
  parallel_for(threads, tokens.count, grain_for(tokens.experts * cost), [&](Piece piece) {
    for (int64_t token = piece.begin; token < piece.end; ++token) body(token);
  });
}

// In bytes of a copy, for each expert.
constexpr int64_t routing_cost = 64;

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const LoadBalance& job, Arena& arena) {
  with_cpu_type(job.dtype, [&]<class T>(T) { balance<T>(cpu.threads, job, arena); });
}

template <>
void run(Cpu<simd::isa>, const FinishBalance& job, Arena& arena) {
  if (arena.sizing()) return;
  const Tokens& tokens = job.balance.tokens;
  for (int64_t expert = 0; expert < tokens.experts; ++expert) {
    if (job.is_missing(expert)) throw_fault(*tokens.site, expert, 0, 0);
  }
  with_dtype<float, double>(job.balance.dtype, [&]<class Real>(Real) {
    double loss = 0;
    for (int64_t expert = 0; expert < tokens.experts; ++expert) loss += job.finish<Real>(expert);
    job.balance.finish_loss<Real>(loss, 0, 0);
  });
}

template <>
void run(Cpu<simd::isa> cpu, const BalanceBackward& job, Arena& arena) {
  if (arena.sizing()) return;
  const Tokens& tokens = job.tokens;
  with_cpu_type(job.dtype, [&]<class T>(T) {
    using Real = RealOf<T>;
    const auto scale = static_cast<Real>(job.scale.get());
    for_each_token(cpu.threads, tokens, sizeof(T), [&](int64_t token) {
      const Real* const slope =
          static_cast<const Real*>(job.slope) + tokens.sequence_of(token) * tokens.experts;
      const bool counts = tokens.counts(token);
      simd::for_each_vector<Real>(tokens.experts, [&](auto at) {
        at.store(job.out.at<T>(token), counts ? scale * at.load(slope) : simd::Vec<Real>{});
      });
    });
  });
}

template <>
void run(Cpu<simd::isa> cpu, const Route& job, Arena& arena) {
  with_cpu_type(job.dtype, [&]<class T>(T) {
    RealOf<T>* probs = nullptr;
    RealOf<T>* squares = nullptr;
    const LoadBalance adding = job.take(arena, probs, squares);
    if (!arena.sizing()) {
      for_each_token(cpu.threads, job.tokens, routing_cost, [&](int64_t token) {
        job(T{}, OneThread<RealOf<T>>{}, token, probs, squares);
      });
    }
    balance<RealOf<T>>(cpu.threads, adding, arena);
  });
}

template <>
void run(Cpu<simd::isa> cpu, const RouteBackward& job, Arena& arena) {
  if (arena.sizing()) return;
  with_cpu_type(job.dtype, [&]<class T>(T) {
    for_each_token(cpu.threads, job.tokens, routing_cost,
                   [&](int64_t token) { job(T{}, OneThread<RealOf<T>>{}, token); });
  });
}

}  // namespace hotloop::loss
