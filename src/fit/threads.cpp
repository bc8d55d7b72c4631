// Gives each thread a pass to run, in which it takes fits until none is left. If the fits are long
// and too few for that, they go one after another, and the threads share out the parts of each.
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "core/interrupt.hpp"
#include "fit/fits.hpp"

namespace hotloop::fit {
namespace {

// The tails of a peak are full of subnormal numbers, on which x86 can be a hundred times slower.
class Subnormals {
 public:
  enum Treatment : unsigned { kept = 0, flushed = 0x8040 };

#ifdef __x86_64__
  explicit Subnormals(Treatment treatment) { _mm_setcsr((before_ & ~flushed) | treatment); }
  ~Subnormals() { _mm_setcsr(before_); }
  Subnormals(const Subnormals&) = delete;
  Subnormals& operator=(const Subnormals&) = delete;

 private:
  unsigned before_ = _mm_getcsr();
#else
  explicit Subnormals(Treatment) {}
#endif
};

// The interrupt check runs the caller's own code.
void poll() {
  const Subnormals subnormals(Subnormals::kept);
  poll_interrupt();
}

void spread(int helpers, long long parts, void (*run)(const void*, long long), const void* body) {
  if (helpers == 1) {
    for (long long part = 0; part < parts; ++part) poll(), run(body, part);
    return;
  }
  // Threads that start here inherit the caller's setting.
  const Subnormals outside(Subnormals::kept);
  interruptible_for(helpers, parts, 1, [&](Piece piece) {
    const Subnormals subnormals(Subnormals::flushed);
    for (int64_t part = piece.begin; part < piece.end; ++part) run(body, part);
  });
}

}  // namespace

void run_on_threads(int threads, const Fits& fits, Arena& arena) {
  constexpr int64_t pack = compiled::widest_pack_bytes;
  // More fits at a time keep threads off each other's cache lines, and fewer keep them balanced.
  constexpr int64_t most_tickets = 256, turns_for_each_thread = 8;
  detail::Job job = fits.job;
  const int value_bytes = fits.model.value_bytes;
  const bool is_long = job.points > detail::most_short_points;
  const int64_t at_once = is_long ? 1 : pack / value_bytes;
  const int64_t parts = is_long ? ceil_div(job.points, detail::part_points) : 0;
  const int64_t staging = detail::staging_bytes(job.points, fits.predictors, value_bytes);
  const int64_t bytes = staging + parts * fits.equations_bytes(true) * (pack / value_bytes);
  char* const memory = arena.take<char>(workers_for(threads, job.batch.count, at_once) * bytes);
  job.handed_over = arena.take<long long>(job.batch.count);
  if (arena.sizing()) return;

  detail::Counters counters{};
  job.counters = &counters;
  const auto run_pass = [&](detail::Compiled::OnCpu pass, int64_t count) {
    if (count == 0) return;
    const bool by_parts = parts >= 4 && count < min_of<int64_t>(2 * threads, parts);
    const int workers = by_parts ? 1 : workers_for(threads, count, at_once);
    const int64_t share = round_up(ceil_div(count, turns_for_each_thread * workers), at_once);
    const auto work = [&](Piece piece) {
      const Subnormals subnormals(Subnormals::flushed);
      char* const own = memory + piece.worker * bytes;
      const auto tickets = static_cast<int>(is_long ? 1 : min_of(share, most_tickets));
      pass(job, fits.model.model,
           {own, own + staging, tickets, by_parts ? threads : 1, poll, spread});
    };
    workers == 1 ? work({0, 1, 0}) : interruptible_for(workers, workers, 1, work);
  };
  run_pass(fits.model.cpu[0], job.batch.count);
  run_pass(fits.model.cpu[1], static_cast<int64_t>(counters.handed_over));
}

}  // namespace hotloop::fit
