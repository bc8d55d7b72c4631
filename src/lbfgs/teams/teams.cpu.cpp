// On the CPU a team is one thread, with a problem's variables across its vector lanes. A problem's
// pairs are contiguous, so the two-loop recursion's second loop finds them in the cache. Small
// problems are bound by the latency of each pass's reduction, and large ones by bandwidth. When
// there are fewer large problems than threads, they go one at a time, and all the threads share
// each pass of the recursion.
#include "core/parallel.hpp"
#include "core/simd/cache.hpp"
#include "core/simd/row.hpp"
#include "lbfgs/shifted/shifted.hpp"
#include "lbfgs/teams/jobs.hpp"

namespace hotloop::lbfgs {
namespace {

// A long sum is cut into pieces whether or not threads share it, so that its bits are the same.
constexpr int64_t shortest_piece = 1 << 15;
constexpr int64_t most_pieces = 256;

template <class T>
struct VectorTeam {
  using Scalar = T;
  using Pack = simd::Vec<T>;

  int64_t n;
  int helpers;  // Threads, itself included.

  template <class Body>
  void each(Body body) const {
    simd::for_each_vector<T>(n, body);
  }

  template <class... Totals>
  static void reduce(Totals&... totals) {
    ((totals.total = simd::fold(totals.part, [](auto a, auto b) { return Totals::combine(a, b); })),
     ...);
  }

  template <class Body>
  HOTLOOP_INLINE T sum_over(Body body) const {
    return n <= shortest_piece ? sum_between(0, n, body) : sum_in_pieces(body);
  }

  static detail::InPlace<T> open(T* row) { return {row}; }
  static detail::InPlace<T> open(detail::InPlace<T> row) { return row; }
  static detail::InPlace<T> blank(T* row) { return {row}; }
  template <class Row>
  static void close(detail::InPlace<T>, Row) {}
  static bool leads() { return true; }

 private:
  template <class Body>
  HOTLOOP_INLINE static T sum_between(int64_t begin, int64_t end, const Body& body) {
    Pack sum{};
    simd::for_each_vector<T>(end - begin, [&](auto at) {
      at.index += begin;
      sum += body(at);
    });
    return simd::sum(sum);
  }

  template <class Body>
  [[gnu::noinline]] T sum_in_pieces(Body body) const {
    const int64_t grain = round_up(ceil_div(n, most_pieces), shortest_piece);
    T parts[most_pieces];
    parallel_for(helpers, n, grain, [&](Piece piece) {
      parts[piece.begin / grain] = sum_between(piece.begin, piece.end, body);
    });
    T sum = 0;
    for (int64_t i = 0; i < ceil_div(n, grain); ++i) sum += parts[i];
    return sum;
  }
};

// A team for a few variables. It keeps its vectors in registers, where a masked store would make
// the next load wait. Its own rows are padded with zeros to `Count`, and aligned.
template <class T, int Count,
          class Base = detail::LaneTeam<T, Count, min_of(Count, simd::lanes<T>)>>
struct ShortTeam : Base {
  using Vector = typename Base::Vector;
  using Base::blank;

  Vector open(const T* row) const {
    Vector vector{};
    simd::for_each_vector<T>(this->n, [&](auto at) {
      const simd::Vec<T> values = at.load(row);
      __builtin_memcpy(vector.values + at.index, &values, sizeof(typename Base::Pack));
    });
    return vector;
  }

  void close(const Vector& vector, T* row) const {
    simd::for_each_vector<T>(this->n, [&](auto at) {
      simd::Vec<T> values{};
      __builtin_memcpy(&values, vector.values + at.index, sizeof(typename Base::Pack));
      at.store(row, values);
    });
  }

  static detail::InPlace<T> open(detail::InPlace<T> row) { return row; }
  static void close(detail::InPlace<T>, detail::InPlace<T>) {}
};

template <class T, int Count, class Job>
[[gnu::flatten]] void take_short_problems(const Job& job, Piece piece) {
  for (int64_t problem = piece.begin; problem < piece.end; ++problem) {
    if (!job.template is_due<T>(problem)) continue;
    const ShortTeam<T, Count> team{{static_cast<int>(job.size(problem))}};
    detail::PlainPairs<ShortTeam<T, Count>> pairs(team, job.problems.template pairs<T>(problem));
    job(team, pairs, problem);
  }
}

// Calls body(helpers, problem) for each problem.
template <class T, class Body>
void for_each_problem(int threads, int64_t count, int64_t n, int history, Body body) {
  const int helpers = count < threads && n > 2 * shortest_piece ? threads : 1;
  const int64_t row_bytes = round_up(n * int64_t{sizeof(T)}, simd::cache_line);
  parallel_for(threads / helpers, count, grain_for((2 * history + 4) * row_bytes),
               [&](Piece piece) {
                 for (int64_t problem = piece.begin; problem < piece.end; ++problem)
                   body(helpers, problem);
               });
}

}  // namespace

template <Isa isa, TeamJob Job>
void run(Cpu<isa> cpu, const Job& job, Arena& arena) {
  if (arena.sizing()) return;
  const Problems& problems = job.problems;
  with_dtype<float, double>(problems.dtype, [&]<class T>(T) {
    if (const int64_t pitch = problems.row_stride; problems.n <= most_short_variables) {
      const auto take = pitch == 4    ? take_short_problems<T, 4, Job>
                        : pitch == 8  ? take_short_problems<T, 8, Job>
                        : pitch == 16 ? take_short_problems<T, 16, Job>
                                      : take_short_problems<T, 32, Job>;
      return parallel_by_shares(cpu.threads, problems.count,
                                grain_for((2 * problems.history + 4) * pitch * sizeof(T)),
                                [&](Piece piece) { take(job, piece); });
    }
    for_each_problem<T>(cpu.threads, problems.count, problems.n, problems.history,
                        [&](int helpers, int64_t problem) {
                          if (!job.template is_due<T>(problem)) return;
                          const VectorTeam<T> team{job.size(problem), helpers};
                          detail::PlainPairs<VectorTeam<T>> pairs(team, problems.pairs<T>(problem));
                          job(team, pairs, problem);
                        });
  });
}

template void run(Cpu<simd::isa>, const Step&, Arena&);
template void run(Cpu<simd::isa>, const Tell&, Arena&);

template <>
void run(Cpu<simd::isa> cpu, const Shift& job, Arena& arena) {
  if (arena.sizing()) return;
  with_dtype<float, double>(job.dtype, [&]<class T>(T) {
    for_each_problem<T>(cpu.threads, job.count, job.n, job.history,
                        [&](int helpers, int64_t problem) {
                          shift_in_place(job, VectorTeam<T>{job.n, helpers}, problem);
                        });
  });
}

}  // namespace hotloop::lbfgs
