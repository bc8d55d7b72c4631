// Bags on a GPU, as an operation of sums/pooling.cuh. Teams are shaped for the widest table.
#include "core/each.hpp"
#include "rows/bag/bag.hpp"
#include "rows/bag/short_bags.cuh"
#include "rows/sums/pooling.cuh"

namespace hotloop::rows {
namespace {

template <class Word, bool IsMax>
struct BagPooling {
  using Floats = Word;
  using Real = typename Floats::Value;
  using Pool = std::conditional_t<IsMax, Greatest<Floats, Marks::winners>, Total<Floats>>;
  struct MaxStep : BasicStep<Real> {
    int64_t bag;
  };
  using Step = std::conditional_t<IsMax, MaxStep, BasicStep<Real>>;
  static constexpr int depth = Floats::width == 1 ? 16 : 8;
  static constexpr int resident_blocks = IsMax ? 6 : Floats::width == 1 ? 8 : 7;
  static constexpr bool reads_targets = false;

  Bag job;
  Reporter bad_ids;
  Reporter bad_offsets;
  ShortBags short_bags;

  __device__ const Offsets& segments() const { return job.bags.offsets; }

  __device__ bool reaches(int64_t from, int64_t to, const Member& me) const {
    const Bags& bags = job.bags;
    if (!short_bags.leaves_any(from, min_of(to, segments().bags() - 1))) return false;
    if (bags.features == nullptr || me.piece == 0 || to >= segments().bags()) return true;
    const Home home = bags.home(from);
    return home.sample + (to - from) >= bags.samples || me.lanes_in<Floats>(home.table.dim) > 0;
  }

  __device__ bool check_bag(int64_t bag) const {
    const int64_t next = min_of(bag + 1, segments().bags());
    const bool starts_well = !segments().is_outside(bag);
    if (starts_well && !segments().is_bad(next)) return true;
    bad_offsets.report(starts_well ? next : bag, segments()[starts_well ? next : bag], 0);
    return false;
  }

  __device__ Step term(int64_t i, int64_t bag, const Member& me) const {
    const Bags& bags = job.bags;
    const int64_t id = bags.ids.listed(i);
    gpu::prefetch(
        bags.ids.source.spaced().at<char>(min_of(i + gpu::warp_size, bags.ids.count - 1)));
    const Home home = bags.home(bag);
    Step step{};
    if (bags.names_row(id, home.table)) {
      step.row = home.table.rows.at<char>(id);
      step.weight = bags.weight<Real>(i);
      step.lanes = me.lanes_in<Floats>(home.table.dim);
    } else if (bags.is_bad(id, home.table)) {
      bad_ids.report(i, id, home.table.length);
      step.is_bad = true;
    }
    return step;
  }

  __device__ void aim(Step& step, int64_t bag, int64_t, const Member& me) const {
    const Home home = job.bags.home(bag);
    step.target = job.out.even_row(home.sample, home.column);
    step.target_lanes = me.lanes_in<Floats>(home.table.dim);
    if constexpr (IsMax) step.bag = bag;
  }

  __device__ void stage(const Share<Floats, Step, depth>& share, const Member& me) const {
    share.copy_rows(job.bags.format, me);
  }

  __device__ void take(Pool& pool, const Staged<Floats, Step>& terms) const {
    pool.take(terms, job.bags.format.dtype, true);
  }

  __device__ void finish(const Pool& pool, const Step& step, const Floats*,
                         const Member& me) const {
    if (me.lane >= step.target_lanes) return;
    char* const to = step.target + me.column<Floats>() * job.out.bytes;
    if constexpr (!IsMax) {
      pool.row(job.bags.mode == Mode::mean).store(to, job.out, step.target_lanes - me.lane);
    } else {
      pool.row().store(to, job.out.dtype);
      if (job.winners.data == nullptr) return;
#pragma unroll
      for (int i = 0; i < Floats::width; ++i) {
        const bool has_winner = pool.has_terms != 0 && pool.marks[i] >= 0;
        job.winners.at<int64_t>(step.bag)[me.column<Floats>() + i] =
            has_winner ? job.bags.ids.listed(pool.marks[i]) : -1;
      }
    }
  }
};

template <class Floats, bool IsMax>
void launch(const Cuda& gpu, const Bag& job, Arena& arena) {
  using Op = BagPooling<Floats, IsMax>;
  const Bags& bags = job.bags;
  const Windows windows(gpu, arena, bags.offsets, Teams::across<Floats>(bags.format.widest),
                        Stretches(bags.ids.count, bags.format.widest), sizeof(typename Op::Pool));
  const ShortBags short_bags = IsMax ? ShortBags() : ShortBags(arena, bags, windows.teams);
  if (arena.sizing()) return;
  const Op op{job, {gpu, bags.sites->ids}, {gpu, bags.site_of_offsets()}, short_bags};
  if constexpr (!IsMax && !Floats::is_spread) {
    if (short_bags.blocks > 0)
      gpu::launch(gpu, pool_short_bags<Op>, short_bags.grid(), op, windows.teams);
  }
  pool_segments(gpu, op, bags.offsets, windows);
}

}  // namespace

void run(const Cuda& gpu, const Bag& job, Arena& arena) {
  const RowsFormat& tables = job.bags.format;
  if (job.bags.mode == Mode::max) {
    return with_floats(tables, job.out, tables.widest,
                       [&]<class Floats>(Floats) { launch<Floats, true>(gpu, job, arena); });
  }
  with_any_floats(tables, job.out, tables.widest,
                  [&]<class Floats>(Floats) { launch<Floats, false>(gpu, job, arena); });
}

}  // namespace hotloop::rows
