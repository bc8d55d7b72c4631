// A thread routes whole tokens, a vector of experts at a time, bound by the exponentials.
#include "loss/router/router.hpp"

#include "core/simd/exp.hpp"
#include "core/simd/row.hpp"
#include "loss/router/each_token.hpp"

namespace hotloop::loss {
namespace {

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

constexpr int64_t routing_cost = 64;  // Mostly the exponential.

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Route& job, Arena& arena) {
  with_cpu_type(job.dtype, [&]<class T>(T) {
    RouteScratch<RealOf<T>> scratch{};
    const LoadBalance adding = job.take(arena, scratch);
    if (!arena.sizing()) {
      for_each_token(cpu.threads, job.tokens, routing_cost,
                     [&](int64_t token) { job(T{}, OneThread<RealOf<T>>{}, token, scratch); });
    }
    run(cpu, adding, arena);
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
