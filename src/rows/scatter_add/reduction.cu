// Reduction on a GPU, as operations of sums/windows.cuh. Each term is read once, and each row of
// the table that has any is written once.
#include "rows/scatter_add/reduction.hpp"
#include "rows/sums/runs.cuh"

namespace hotloop::rows {
namespace {

// A plain sum. The table's rows are loaded with the terms that end their runs, so that the
// latencies overlap.
template <class Word>
struct Adder {
  using Floats = Word;
  using Real = typename Floats::Value;
  using Pool = Total<Floats>;
  using Step = BasicStep<Real>;
  struct Loaded {
    typename Floats::Bits term;
    typename Floats::Bits before;
  };
  static constexpr int resident_blocks = 6;

  Reduction job;

  __device__ const Runs& segments() const { return job.list.runs; }
  __device__ static bool reaches(int64_t, int64_t, const Member&) { return true; }

  template <class Own = Step>
  __device__ Own term(int64_t i, int64_t key, const Member& me) const {
    return key != job.list.skipped ? step_for<Own>(job.list, i, lanes(me)) : Own{};
  }

  __device__ void aim(Step& step, int64_t key, int64_t i, const Member& me) const {
    if (key == job.list.skipped) return;
    step.target = job.target(key, i);
    step.target_lanes = lanes(me);
  }

  template <int Count>
  __device__ void load(const Step* steps, Loaded* loaded, const Member& me) const {
    load_rows<Floats, Count>(steps, me, job.list.format,
                             [&](int k) -> auto& { return loaded[k].term; });
    if (job.ending != Ending::add) return;
    Floats::load(job.table.bytes, [&](auto load) {
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        if (me.lane < steps[k].target_lanes) load(loaded[k].before, word_of(steps[k], me));
      }
    });
  }

  __device__ void take(Pool& pool, const Step& step, const Loaded& loaded, int64_t) const {
    pool.take(Floats::from(loaded.term, job.list.format.dtype), step.weight);
  }

  __device__ void finish(Pool& pool, const Step& step, const Loaded& loaded,
                         const Member& me) const {
    if (me.lane >= step.target_lanes) return;
    Floats result = pool.row;
    if (job.ending == Ending::add) {
      result = Floats::from(loaded.before, job.table.dtype);
      result.add(pool.row, static_cast<Real>(job.alpha));
    }
    result.store(word_of(step, me), job.table.dtype);
  }

  __device__ std::uint8_t lanes(const Member& me) const {
    return me.lanes_in(static_cast<uint64_t>(job.dim) / Floats::width);
  }

  __device__ char* word_of(const Step& step, const Member& me) const {
    return step.target + me.column<Floats>() * job.table.bytes;
  }
};

enum class Kind : std::uint8_t { total, extreme, gated };

// All the rest, whose results are stored. With heads, each lane loads a weight of its own.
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
  struct Loaded {
    typename Floats::Bits term, best, own;
    typename Weight::Bits weight;
  };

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

  template <int Count>
  __device__ void load(const Step* steps, Loaded* loaded, const Member& me) const {
    const int64_t column = me.column<Floats>();
    const auto for_terms = [&](auto body) {
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        if (me.lane < steps[k].lanes) body(steps[k], loaded[k]);
      }
    };
    const Format& format = job.list.format;
    load_rows<Floats, Count>(steps, me, format, [&](int k) -> auto& { return loaded[k].term; });
    if constexpr (Is == Kind::gated) {
      Floats::load(sizeof(Real), [&](auto load) {
        const int64_t offset = (job.dim + column) * sizeof(Real);
        for_terms([&](const Step& step, Loaded& to) { load(to.best, step.row + offset); });
      });
      Floats::load(job.own.bytes, [&](auto load) {
        for_terms([&](const Step& step, Loaded& to) {
          load(to.own, job.own.even_row(step.key, column));
        });
      });
    }
    if (job.heads.weights.data == nullptr) return;
    Weight::load(job.heads.format.bytes, [&](auto load) {
      const int64_t offset = column / job.heads.width * job.heads.format.bytes;
      for_terms([&](const Step& step, Loaded& to) { load(to.weight, step.weights + offset); });
    });
  }

  __device__ void take(Pool& pool, const Step& step, const Loaded& loaded, int64_t i) const {
    const DType dtype = job.list.format.dtype;
    const Real weight = job.heads.weights.data != nullptr
                            ? Weight::from(loaded.weight, job.heads.format.dtype).values[0]
                            : step.weight;
    Floats row = Floats::from(loaded.term, dtype);
    if constexpr (Is == Kind::extreme) {
#pragma unroll
      for (Real& value : row.values) value = as_stored(job.sign() * weight * value, dtype);
      pool.take(row, i);
    } else {
      if constexpr (Is == Kind::gated) {
        const Floats best = Floats::from(loaded.best, dtype);
        const Floats own = Floats::from(loaded.own, job.own.dtype);
#pragma unroll
        for (int j = 0; j < Floats::width; ++j)
          row.values[j] =
              gated(row.values[j], best.values[j], weight, own.values[j], job.own.dtype);
      }
      pool.take(row, weight);
    }
  }

  __device__ void finish(Pool& pool, const Step& step, const Loaded&, const Member& me) const {
    if (me.lane >= step.target_lanes) return;
    Real* const counts =
        job.counts.data != nullptr ? job.counts.template at<Real>(step.key) : nullptr;
    if constexpr (Is == Kind::extreme) {
      pool.row.scale(job.sign());
#pragma unroll
      for (int j = 0; j < Floats::width; ++j) {
        if (counts != nullptr) counts[me.column<Floats>() + j] = pool.marks[j];
      }
    } else if (job.reduce == Reduce::mean) {
      pool.average();
      if (counts != nullptr && me.word == 0) *counts = pool.count;
    }
    pool.row.store(Base::word_of(step, me), job.table.dtype);
  }
};

template <class Op>
void launch(const Cuda& gpu, const Reduction& job, Arena& arena) {
  using Floats = typename Op::Floats;
  const Runs& runs = job.list.runs;
  const Windows windows(gpu, arena, runs, Teams(job.dim / Floats::width, rows_in_flight<Floats>),
                        Stretches(runs.count, job.dim), sizeof(typename Op::Pool));
  if (!arena.sizing()) pool_segments(gpu, Op{Adder<Floats>{job}}, runs, windows);
}

}  // namespace

void run(const Cuda& gpu, const Reduction& job, Arena& arena) {
  if (job.list.runs.count == 0 || job.dim == 0) return;
  if (job.own.data != nullptr) {
    return with_dtype<float, double>(job.sums_type(), [&]<class Real>(Real) {
      launch<Aggregator<Floats<Real, 1>, Kind::gated>>(gpu, job, arena);
    });
  }
  const bool has_heads = job.heads.weights.data != nullptr;
  // A word must not straddle two heads.
  with_floats(job.list.format, job.table, has_heads ? job.heads.width : job.dim,
              [&]<class Floats>(Floats) {
                if (job.is_extreme())
                  return launch<Aggregator<Floats, Kind::extreme>>(gpu, job, arena);
                if (has_heads || job.reduce == Reduce::mean)
                  return launch<Aggregator<Floats, Kind::total>>(gpu, job, arena);
                launch<Adder<Floats>>(gpu, job, arena);
              });
}

}  // namespace hotloop::rows
