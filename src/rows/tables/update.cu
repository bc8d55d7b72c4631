// The update on a GPU, as an operation of sums/pooling.cuh. The upstream gradient is small and is
// read many times, so L2 is the bound, until most ids are distinct and the tables' rows take over.
//
// Whether a row is updated, and in row-wise Adagrad by how much, depends on its whole gradient. A
// team that lies across a whole row adds that up with shuffles. A wider row is in pieces, which go
// to different blocks. So a first pass sums its gradient only to leave a *note* of each piece's
// size.
#include <bit>

#include "core/cuda/each.cuh"
#include "rows/sums/runs.cuh"
#include "rows/tables/courier.hpp"
#include "rows/tables/update.hpp"

namespace hotloop {

template void each(const Cuda&, int64_t, const rows::Parcel&);
template void each(const Cuda&, int64_t, const rows::StopAtBadOffsets&);
template void each(const Cuda&, int64_t, const rows::SetPace&);
template void each(const Cuda&, int64_t, const rows::InitializeTable&);

namespace rows {
namespace {

template <class Word>
struct Updater {
  using Floats = Word;
  using Real = typename Floats::Value;
  using Pool = Total<Floats>;
  struct Step : BasicStep<Real> {
    Real* state;
    Real* notes;   ///< The row's, if it is in pieces: its row-wise state, and then each one's size.
    Real squares;  ///< A row-wise state.
    uint32_t dim;
    uint32_t seed;
  };
  static constexpr int depth = 8;
  static constexpr int resident_blocks = Floats::doubles ? 5 : 6;
  static constexpr bool reads_targets = false;
  static constexpr uint32_t piece_width = gpu::warp_size * Floats::width;

  Update job;
  Format state_format;
  uint32_t lanes;  ///< Of a team. It is a power of two.
  uint32_t notes_each;
  Real* notes;
  bool takes_notes;

  __device__ const Runs& segments() const { return job.list.runs; }

  __device__ bool reaches(int64_t from, int64_t to, const Member& me) const {
    if (job.pace->is_stopped != 0) return false;
    if (notes_each == 0) return true;
    const TableEntry& table = job.table_of(from);
    return to >= table.first_key + table.length || lanes_for(table, me) > 0;
  }

  __device__ Step term(int64_t i, int64_t key, const Member& me) const {
    if (key == job.list.skipped) return {};
    return step_for<Step>(job.list, i,
                          job.has_one_width ? me.lanes_in<Floats>(job.format.widest)
                                            : lanes_for(job.table_of(key), me));
  }

  __device__ void aim(Step& step, int64_t key, int64_t i, const Member& me) const {
    if (key == job.list.skipped) return;
    const TableEntry& table = job.table_of(key);
    const int64_t row = key - table.first_key;
    step.target = table.rows.at<char>(row);
    step.target_lanes = lanes_for(table, me);
    step.state = table.state.at<Real>(row);
    step.notes = table.dim > piece_width ? notes + i * notes_each : nullptr;
    step.dim = table.dim;
    // The other pieces of a wide row would race with the one that writes it.
    if (job.rule.optimizer == Optimizer::rowwise_adagrad && step.target_lanes > 0)
      step.squares = step.notes != nullptr && !takes_notes ? step.notes[0] : *step.state;
    if (job.format.bytes == 2) step.seed = row_seed(job.pace->seed, &table - job.tables, row);
  }

  // Few steps end a run, so their rows get no shared memory. They are brought only as far as L2.
  __device__ void stage(const Share<Floats, Step, depth>& share, const Member& me) const {
    share.copy_rows(job.list.format, me);
    if (takes_notes) return;
    const int64_t column = me.column<Floats>();
    const Optimizer optimizer = job.rule.optimizer;
    share.for_each([&](int, const Step& step) {
      if (me.lane >= step.target_lanes) return;
      gpu::prefetch(step.target + column * job.format.bytes);
      if (optimizer != Optimizer::adagrad && optimizer != Optimizer::adam) return;
      gpu::prefetch(step.state + column);
      if (optimizer == Optimizer::adam) gpu::prefetch(step.state + step.dim + column);
    });
  }

  __device__ void take(Pool& pool, const Staged<Floats, Step>& terms) const {
    pool.take(terms, job.list.format.dtype, true);
  }

  __device__ void finish(const Pool& pool, const Step& step, const Floats*,
                         const Member& me) const {
    if (step.target_lanes == 0) return;
    const bool is_rowwise = job.rule.optimizer == Optimizer::rowwise_adagrad;
    const bool writes = !takes_notes && me.lane < step.target_lanes;
    char* const stored = step.target + me.column<Floats>() * job.format.bytes;
    Floats weights;
    if (writes) weights = Floats::at(stored, job.format);
    const Formulas<Real> formulas = job.pace->template formulas<Real>();
    Floats gradient = pool.row();
    gradient.scale(formulas.unscale);
    Real size = 0, squares = step.squares;
    if (step.notes == nullptr || takes_notes) {
#pragma unroll
      for (const Real value : gradient.values) size += formulas.size_of(value);
#pragma unroll
      for (uint32_t distance = 1; distance < gpu::warp_size; distance *= 2) {
        if (distance < lanes) size += __shfl_xor_sync(me.mask, size, distance);
      }
    } else {
      for (uint32_t piece = 0; piece * piece_width < step.dim; ++piece)
        size += step.notes[1 + piece];
    }
    if (takes_notes) {
      if (me.lane == 0) step.notes[1 + me.piece] = size;
      if (me.word == 0) step.notes[0] = squares;
    } else if (writes && is_finite(size)) {
      const Real rate = is_rowwise ? formulas.rowwise_rate(size, step.dim, squares) : formulas.rate;
      if (is_rowwise && me.word == 0) *step.state = squares;
      apply(formulas, rate, gradient, step, me.column<Floats>(), weights);
      weights.store(stored, job.format.dtype);
    }
  }

 private:
  __device__ std::uint8_t lanes_for(const TableEntry& table, const Member& me) const {
    if (takes_notes && table.dim <= piece_width) return 0;
    return me.lanes_in<Floats>(table.dim);
  }

  __device__ void apply(const Formulas<Real>& formulas, Real rate, const Floats& gradient,
                        const Step& step, int64_t column, Floats& weights) const {
    const Optimizer optimizer = job.rule.optimizer;
    if (optimizer == Optimizer::adagrad || optimizer == Optimizer::adam) {
      const bool is_adam = optimizer == Optimizer::adam;
      const Format& real = state_format;
      Real *const of_means = step.state + column, *const of_squares =
                                                      of_means + (is_adam ? step.dim : 0);
      Floats squares = Floats::at(of_squares, real),
             means = is_adam ? Floats::at(of_means, real) : Floats{};
#pragma unroll
      for (int i = 0; i < Floats::width; ++i) {
        weights.values[i] -=
            is_adam ? formulas.adam(gradient.values[i], means.values[i], squares.values[i])
                    : formulas.adagrad(gradient.values[i], squares.values[i]);
      }
      squares.store(of_squares, real.dtype);
      if (is_adam) means.store(of_means, real.dtype);
    } else {
      weights.add(gradient, -rate);
    }
    if (!Floats::doubles && job.format.bytes == 2) {
#pragma unroll
      for (int i = 0; i < Floats::width; ++i) {
        weights.values[i] = round_stochastically(
            weights.values[i], job.format.dtype == DType::float16, noise_at(step.seed, column + i));
      }
    }
  }
};

template <class Floats>
void update(const Cuda& gpu, const Update& job, Arena& arena) {
  using Op = Updater<Floats>;
  const Runs& runs = job.list.runs;
  const uint64_t words = job.format.widest / Floats::width;
  const Teams teams(words <= gpu::warp_size ? std::bit_ceil(words)
                                            : round_up(words, gpu::warp_size));
  const Windows windows(gpu, arena, runs, teams, Stretches(runs.count, job.format.widest),
                        sizeof(typename Op::Pool));
  const uint32_t notes_each = teams.pieces > 1 ? 1 + teams.pieces : 0;
  auto* const notes = arena.take<typename Op::Real>(runs.count * notes_each);
  if (arena.sizing() || runs.count == 0) return;
  Op op{job, Format(dtype_of<typename Op::Real>()), teams.lanes, notes_each, notes, true};
  if (notes_each > 0) pool_segments(gpu, op, runs, windows);
  op.takes_notes = false;
  pool_segments(gpu, op, runs, windows);
}

}  // namespace

void run(const Cuda& gpu, const Update& job, Arena& arena) {
  with_floats(job.format, job.list.format, job.format.widest,
              [&]<class Floats>(Floats) { update<Floats>(gpu, job, arena); });
}

}  // namespace rows
}  // namespace hotloop
