// Reduction on a GPU, as operations of sums/pooling.cuh. Each term is read once, and each row of
// the table that has any is written once.
#include "rows/scatter_add/reduction.hpp"

#include "rows/scatter_add/clear.hpp"
#include "rows/sums/runs.cuh"

namespace hotloop::rows {
namespace {

// A plain sum.
template <class Word>
struct Adder {
  using Floats = Word;
  using Real = typename Floats::Value;
  using Pool = Total<Floats>;
  using Step = BasicStep<Real>;
  static constexpr int depth = 8;
  static constexpr int resident_blocks = Floats::width == 1 ? 8 : 5;
  static constexpr bool reads_targets = true;

  Reduction job;

  __device__ const Runs& segments() const { return job.list.runs; }
  __device__ static bool reaches(int64_t, int64_t, const Member&) { return true; }

  template <class Own = Step>
  __device__ Own term(int64_t i, int64_t key, const Member& me) const {
    return key != job.list.skipped ? step_for<Own>(job.list, i, me.lanes_in<Floats>(job.dim))
                                   : Own{};
  }

  __device__ void aim(Step& step, int64_t key, int64_t i, const Member& me) const {
    if (key == job.list.skipped) return;
    step.target = job.target(key, i);
    step.target_lanes = me.lanes_in<Floats>(job.dim);
  }

  __device__ void stage(const Share<Floats, Step, depth>& share, const Member& me) const {
    share.copy_rows(job.list.format, me);
    if (job.ending == Ending::add) share.copy_targets(job.table, me);
  }

  __device__ void take(Pool& pool, const Staged<Floats, Step>& terms) const {
    pool.take(terms, job.list.format.dtype, true);
  }

  __device__ void finish(const Pool& pool, const Step& step, const Floats* old,
                         const Member& me) const {
    if (me.lane >= step.target_lanes) return;
    const int reach = step.target_lanes - me.lane;
    Floats result = pool.row();
    if (job.ending == Ending::add) {
      result = word_at(word_of(step, me), old, job.table, reach);
      result.add(pool.row(), static_cast<Real>(job.alpha));
    }
    result.store(word_of(step, me), job.table, reach);
  }

  __device__ char* word_of(const Step& step, const Member& me) const {
    return step.target + me.column<Floats>() * job.table.bytes;
  }
};

enum class Kind : std::uint8_t { total, extreme, gated };

// All the rest, whose results are stored. Their terms go through registers, where they are
// weighted: with heads, each lane loads a weight of its own.
template <class Floats, Kind Is>
struct Aggregator : Adder<Floats> {
  using Base = Adder<Floats>;
  using Base::job;
  using Real = typename Floats::Value;
  using Weight = rows::Floats<Real, 1>;
  using Pool =
      std::conditional_t<Is == Kind::extreme, Greatest<Floats, Marks::ties>, Total<Floats>>;
  struct Step : BasicStep<Real> {
    const char* weights;
    int64_t key;
  };
  static constexpr int depth = sizeof(Floats) == 4 ? 8 : 4;
  static constexpr int resident_blocks = Floats::doubles ? 5 : 6;
  static constexpr bool reads_targets = false;

  __device__ Step term(int64_t i, int64_t key, const Member& me) const {
    Step step = Base::template term<Step>(i, key, me);
    step.weights = job.heads.weights.template at<char>(job.list.position(i));
    step.key = key;
    return step;
  }

  __device__ void aim(Step& step, int64_t key, int64_t i, const Member& me) const {
    Base::aim(step, key, i, me);
    step.key = key;
  }

  __device__ void stage(const Share<Floats, Step, depth>& share, const Member& me) const {
    const Heads& heads = job.heads;
    const int64_t column = me.column<Floats>();
    const Format& format = job.list.format;
    typename Floats::Bits rows[depth], best[depth], own[depth];
    typename Weight::Bits weights[depth];
    share.template load<Floats>(rows, format.bytes, me,
                                [&](const Step& step) { return step.row + column * format.bytes; });
    if constexpr (Is == Kind::gated) {
      share.template load<Floats>(best, sizeof(Real), me, [&](const Step& step) {
        return step.row + (job.dim + column) * sizeof(Real);
      });
      share.template load<Floats>(own, job.own.bytes, me, [&](const Step& step) {
        return job.own.even_row(step.key, column);
      });
    }
    if (heads.weights.data != nullptr) {
      const int64_t offset = static_cast<uint64_t>(column) / heads.width * heads.format.bytes;
      share.template load<Weight>(weights, heads.format.bytes, me,
                                  [&](const Step& step) { return step.weights + offset; });
    }
    share.for_each([&](int k, const Step& step) {
      const Real weight = heads.weights.data != nullptr
                              ? Weight::from(weights[k], heads.format.dtype).values[0]
                              : step.weight;
      Floats word = Floats::from(rows[k], format.dtype);
      if constexpr (Is == Kind::gated) {
        word.values[0] = gated(word.values[0], bits_as<Real>(best[k]), weight,
                               Floats::from(own[k], job.own.dtype).values[0], job.own.dtype);
      }
      word.scale(job.sign() * weight);
      if (Is == Kind::extreme && format.bytes == 2) {
#pragma unroll
        for (Real& value : word.values) value = as_stored(value, format.dtype);
      }
      share.words[k * share.pitch] = word;
    });
  }

  __device__ static void take(Pool& pool, const Staged<Floats, Step>& terms) {
    pool.take(terms, Floats::own_type, false);
  }

  __device__ void finish(const Pool& pool, const Step& step, const Floats*,
                         const Member& me) const {
    if (me.lane >= step.target_lanes) return;
    Real* const counts =
        job.counts.data != nullptr ? job.counts.template at<Real>(step.key) : nullptr;
    Floats result;
    if constexpr (Is == Kind::extreme) {
      result = pool.row();
      result.scale(job.sign());
#pragma unroll
      for (int j = 0; j < Floats::width; ++j) {
        if (counts != nullptr) counts[me.column<Floats>() + j] = pool.marks[j];
      }
    } else {
      result = pool.row(job.reduce == Reduce::mean);
      if (counts != nullptr && me.word == 0) *counts = pool.count;
    }
    result.store(Base::word_of(step, me), job.table.dtype);
  }
};

template <class Op>
void launch(const Cuda& gpu, const Reduction& job, Arena& arena) {
  using Floats = typename Op::Floats;
  const Runs& runs = job.list.runs;
  const Windows windows(gpu, arena, runs, Teams::across<Floats>(job.dim),
                        Stretches(runs.count, job.dim), sizeof(typename Op::Pool));
  if (!arena.sizing()) pool_segments(gpu, Op{Adder<Floats>{job}}, runs, windows);
}

// Each lane clears this many 16-byte words of a row.
constexpr int cleared_words = 4;
constexpr int64_t cleared_bytes = cleared_words * sizeof(uint4) * gpu::warp_size;

// A warp takes a piece of a row, unless the row is to get a result. It writes whole aligned words,
// which may reach into the neighbouring rows. The first and the last row are not its to clear.
__global__ void clear_repeats(const __grid_constant__ Reduction job, int64_t pieces) {
  const Runs& runs = job.list.runs;
  const int64_t row = 1 + gpu::Warp::number() / pieces, bytes = job.dim * job.table.bytes;
  if (row + 1 >= runs.count) return;
  if (runs.key(row) != runs.key(row - 1) && runs.key(row) != job.list.skipped) return;
  char* const start = job.table.even_row(row);
  auto* word = reinterpret_cast<uint4*>(start - reinterpret_cast<uintptr_t>(start) % sizeof(uint4) +
                                        gpu::Warp::number() % pieces * cleared_bytes) +
               gpu::Warp::rank();
#pragma unroll
  for (int i = 0; i < cleared_words; ++i, word += gpu::warp_size) {
    if (reinterpret_cast<char*>(word) < start + bytes) *word = {};
  }
}

// For Ending::list, before any result is written. Short rows are cleared sooner all together.
void clear_others(const Cuda& gpu, const Reduction& job) {
  constexpr int64_t least_spared_bytes = 256;
  const SpacedSink rows = job.table.spaced();
  const int64_t count = job.list.runs.count, bytes = job.dim * job.table.bytes;
  if (bytes < least_spared_bytes || rows.stride != bytes || count < 3)
    return clear_rows(gpu, rows, count, bytes);
  clear_rows(gpu, {rows.data, (count - 1) * bytes}, 2, bytes);
  const int64_t pieces = ceil_div(bytes + 15, cleared_bytes);
  gpu::launch(gpu, clear_repeats, gpu::grid_for(count * pieces * gpu::warp_size), job, pieces);
}

}  // namespace

void run(const Cuda& gpu, const Reduction& job, Arena& arena) {
  if (job.list.runs.count == 0 || job.dim == 0) return;
  if (job.ending == Ending::list && !arena.sizing()) clear_others(gpu, job);
  if (job.own.data != nullptr) {
    return with_dtype<float, double>(job.sums_type(), [&]<class Real>(Real) {
      launch<Aggregator<Floats<Real, 1>, Kind::gated>>(gpu, job, arena);
    });
  }
  const bool has_heads = job.heads.weights.data != nullptr;
  if (!has_heads && job.reduce == Reduce::sum) {
    return with_any_floats(job.list.format, job.table, job.dim,
                           [&]<class Floats>(Floats) { launch<Adder<Floats>>(gpu, job, arena); });
  }
  // A word must not straddle two heads.
  with_floats(job.list.format, job.table, has_heads ? job.heads.width : job.dim,
              [&]<class Floats>(Floats) {
                if (job.is_extreme())
                  return launch<Aggregator<Floats, Kind::extreme>>(gpu, job, arena);
                launch<Aggregator<Floats, Kind::total>>(gpu, job, arena);
              });
}

}  // namespace hotloop::rows
