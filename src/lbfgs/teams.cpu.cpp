// A team is one thread, with a problem's variables across its vector lanes. A problem's pairs are
// contiguous, so the recursion's second loop finds them in the cache. Small problems are bound by
// the latency of each pass's reduction, and large ones by bandwidth.
#include "core/parallel.hpp"
#include "core/simd/row.hpp"
#include "lbfgs/jobs.hpp"

namespace hotloop::lbfgs {
namespace {

template <class T>
struct VectorTeam {
  using Scalar = T;
  using Pack = simd::Vec<T>;

  int64_t n;

  template <class Body>
  void each(Body body) const {
    simd::for_each_vector<T>(n, body);
  }

  template <class Body>
  void each_index(Body body) const {
    for (int64_t i = 0; i < n; ++i) body(i);
  }

  template <class Body>
  static void publish(Body body) {
    body();
  }

  static T sum(Pack pack) { return simd::sum(pack); }
  static T max(Pack pack) { return simd::max(pack); }
  static void raise(uint64_t* shared, uint64_t value) { atomic_raise(shared, value); }
  static detail::Staged<T> stage(const T* pairs, int64_t, T* vector) { return {pairs, vector}; }
};

}  // namespace

template <Isa isa, class Job>
void run(Cpu<isa> cpu, const Job& job, Arena& arena) {
  if (arena.sizing()) return;
  const Problems& problems = job.problems;
  with_dtype<float, double>(problems.dtype, [&]<class T>(T) {
    const int64_t row_bytes = round_up(problems.pitch * int64_t{sizeof(T)}, simd::cache_line);
    const int64_t grain = grain_for((2 * problems.history + problems.vectors) * row_bytes);
    parallel_for(cpu.threads, problems.count, grain, [&](Piece piece) {
      for (int64_t problem = piece.begin; problem < piece.end; ++problem) {
        job(VectorTeam<T>{problems.n}, problem);
      }
    });
  });
}

template void run(Cpu<simd::isa>, const Reset&, Arena&);
template void run(Cpu<simd::isa>, const Step&, Arena&);
template void run(Cpu<simd::isa>, const Start&, Arena&);
template void run(Cpu<simd::isa>, const Tell&, Arena&);

}  // namespace hotloop::lbfgs
