// Bags on a GPU, as an operation of sums/windows.cuh. Teams are shaped for the widest table.
#include "core/each.hpp"
#include "rows/bag/bag.hpp"
#include "rows/sums/windows.cuh"

namespace hotloop::rows {
namespace {

// From here on, 16-bit rows fill a warp even with 16 bytes to a lane.
constexpr int64_t least_paired_dim = 256;

template <class Word, bool IsMax>
struct Pooler {
  using Floats = Word;
  using Real = typename Floats::Value;
  using Pool = std::conditional_t<IsMax, Greatest<Floats, Marks::winners>, Total<Floats>>;
  using Loaded = typename Floats::Bits;
  struct MaxStep : BasicStep<Real> {
    int64_t bag;
  };
  using Step = std::conditional_t<IsMax, MaxStep, BasicStep<Real>>;
  static constexpr int resident_blocks = IsMax || Floats::halves ? 6 : 8;

  Bag job;
  Reporter bad_ids;
  Reporter bad_offsets;

  __device__ const Offsets& segments() const { return job.bags.offsets; }

  __device__ bool reaches(int64_t from, int64_t to, const Member& me) const {
    const Bags& bags = job.bags;
    if (bags.features == nullptr || me.piece == 0 || to >= segments().bags()) return true;
    const Home home = bags.home(from);
    return home.sample + (to - from) >= bags.samples || lanes_for(home, me) > 0;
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
    const Home home = bags.home(bag);
    Step step{};
    if (bags.names_row(id, home.table)) {
      step.row = home.table.rows.at<char>(id);
      step.weight = bags.weight<Real>(i);
      step.lanes = lanes_for(home, me);
    } else if (bags.is_bad(id, home.table)) {
      bad_ids.report(i, id, home.table.length);
      step.is_bad = true;
    }
    return step;
  }

  __device__ void aim(Step& step, int64_t bag, int64_t, const Member& me) const {
    const Home home = job.bags.home(bag);
    step.target = job.out.even_row(home.sample, home.column);
    step.target_lanes = lanes_for(home, me);
    if constexpr (IsMax) step.bag = bag;
  }

  template <int Count>
  __device__ void load(const Step* steps, Loaded* loaded, const Member& me) const {
    load_rows<Floats, Count>(steps, me, job.bags.format, [&](int k) -> auto& { return loaded[k]; });
  }

  __device__ void take(Pool& pool, const Step& step, const Loaded& loaded, int64_t i) const {
    const Floats row = Floats::from(loaded, job.bags.format.dtype);
    if constexpr (IsMax) {
      pool.take(row, i);
    } else {
      pool.take(row, step.weight);
    }
  }

  __device__ void finish(Pool& pool, const Step& step, const Loaded&, const Member& me) const {
    if (me.lane >= step.target_lanes) return;
    const int64_t column = me.column<Floats>();
    if constexpr (!IsMax) {
      if (job.bags.mode == Mode::mean) pool.average();
    } else if (job.winners.data != nullptr) {
#pragma unroll
      for (int i = 0; i < Floats::width; ++i) {
        const bool has_winner = pool.has_terms != 0 && pool.marks[i] >= 0;
        job.winners.at<int64_t>(step.bag)[column + i] =
            has_winner ? job.bags.ids.listed(pool.marks[i]) : -1;
      }
    }
    pool.row.store(step.target + column * job.out.bytes, job.out.dtype);
  }

 private:
  __device__ static std::uint8_t lanes_for(const Home& home, const Member& me) {
    return me.lanes_in(static_cast<uint64_t>(home.table.dim) / Floats::width);
  }
};

template <class Floats, bool IsMax>
void launch(const Cuda& gpu, const Bag& job, Arena& arena) {
  using Op = Pooler<Floats, IsMax>;
  const Bags& bags = job.bags;
  const Windows windows(gpu, arena, bags.offsets,
                        Teams(bags.format.widest / Floats::width, rows_in_flight<Floats>),
                        Stretches(bags.ids.count, bags.format.widest), sizeof(typename Op::Pool));
  if (arena.sizing()) return;
  pool_segments(gpu, Op{job, {gpu, bags.sites->ids}, {gpu, bags.site_of_offsets()}}, bags.offsets,
                windows);
}

}  // namespace

void run(const Cuda& gpu, const Bag& job, Arena& arena) {
  const RowsFormat& tables = job.bags.format;
  const bool is_max = job.bags.mode == Mode::max;
  if (!is_max && tables.bytes == 2 && job.out.bytes == 2 && tables.widest >= least_paired_dim &&
      tables.splits_into(tables.widest, 8) && job.out.splits_into(tables.widest, 8))
    return launch<Floats<float, 8>, false>(gpu, job, arena);
  with_floats(tables, job.out, tables.widest, [&]<class Floats>(Floats) {
    is_max ? launch<Floats, true>(gpu, job, arena) : launch<Floats, false>(gpu, job, arena);
  });
}

}  // namespace hotloop::rows
