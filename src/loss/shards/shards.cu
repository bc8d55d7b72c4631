// The sharded loss on a GPU (see shards.hpp). These are the two passes of rows.cuh as separate
// kernels, with some lanes for each short row or a block for each long one. A collective comes
// between them, so the logits cannot stay on chip: they are read once for the sums, and again for
// the gradient. Bandwidth is the bound. The merge between them is small, and takes a thread a row.
#include "core/atomic.hpp"
#include "loss/cross_entropy/rows.cuh"
#include "loss/shards/shards.hpp"

namespace hotloop::loss {
namespace {

template <class Team>
constexpr int threads_for = std::is_same_v<Team, RowBlock> ? most_threads : gpu::usual_block;

// The one block that sees to a header hashes up to this many targets. For more, it is worth a
// launch to spread them over the GPU.
HOTLOOP_INLINE bool are_many(const Indices& targets) { return targets.count > 16 * most_threads; }

// Without the terms of many targets.
__device__ uint64_t fingerprint_of(const Indices& targets, uint64_t of_options) {
  if (are_many(targets)) return of_options;
  return of_options + sum_over_targets<uint64_t>(targets, [](int64_t row, int64_t target) {
           return fingerprint_term(row, target);
         });
}

__global__ void __launch_bounds__(most_threads)
    add_fingerprint_terms(const __grid_constant__ Indices targets, uint64_t* fingerprint) {
  const int64_t row = gpu::thread_number();
  const uint64_t terms = gpu::Block::reduce(
      row < targets.count ? fingerprint_term(row, targets[row]) : uint64_t{0}, gpu::Sum{});
  if (threadIdx.x == 0) atomic_add(fingerprint, terms);
}

void hash_many(const Cuda& gpu, const Indices& targets, uint64_t* fingerprint) {
  gpu::launch(gpu, add_fingerprint_terms, gpu::grid_for(targets.count, most_threads), targets,
              fingerprint);
}

__global__ void __launch_bounds__(most_threads)
    write_header(const __grid_constant__ Summarize job) {
  const CrossEntropy& whole = job.whole;
  const uint64_t fingerprint = fingerprint_of(whole.targets, job.options_fingerprint);
  const double weight = block_sum(whole.smoothing != 0 ? job.columns.count : 0, [&](int64_t i) {
    return whole.weight<float>(job.columns.first + i);
  });
  if (threadIdx.x == 0) *job.header = {job.columns, weight, fingerprint};
}

template <class Team, class T, bool General>
__global__ void __launch_bounds__(threads_for<Team>)
    summarize_rows(const __grid_constant__ Summarize job) {
  const CrossEntropy& whole = job.whole;
  const int64_t row = Team::number();
  if (row >= whole.rows()) return;
  const int64_t target = whole.targets[row];
  if (whole.is_bad(target) || whole.is_ignored(target)) {
    if (Team::rank() == 0) job.row<float>(row) = {};
    return;
  }

  const auto [first, count] = job.columns;
  const T* const logits = whole.logits.at<T>(row);
  const SoftCap<General> cap(whole);
  const Slice<Team, T, false> slice(logits, count, vectors_per_part<T>(count, 1));
  const Sums<float> sums = Team::template join<General>(
      across_warp<General, Team>(sum_slice<General>(whole, slice, first)));
  if (Team::rank() == 0)
    job.row<float>(row) = {sums,
                           job.columns.holds(target) ? cap(widen(logits[target - first])) : 0};
}

// What the merge learns before it starts on the rows.
struct HeaderCheck {
  Totals totals;
  bool mismatch;
  uint64_t terms;  // Of the fingerprint, if the targets are many.
};

__global__ void __launch_bounds__(most_threads)
    check_headers(const __grid_constant__ Merge job, HeaderCheck* checked,
                  gpu::FaultReporter faults) {
  const auto any = [&](auto mismatch_of) {
    bool found = false;
    for (int64_t shard = threadIdx.x; shard < job.shards; shard += most_threads) {
      const Mismatch mismatch = mismatch_of(shard);
      if (mismatch != Mismatch::none) faults.report(shard, static_cast<int64_t>(mismatch), 0);
      found |= mismatch != Mismatch::none;
    }
    return __syncthreads_or(found) != 0;
  };
  const uint64_t fingerprint = fingerprint_of(job.whole.targets, job.options_fingerprint) +
                               (are_many(job.whole.targets) ? checked->terms : 0);
  const bool mismatch =
      any([&](int64_t shard) { return job.origin_mismatch(shard, fingerprint); }) ||
      any([&](int64_t shard) { return job.place_mismatch(shard); });
  if (threadIdx.x == 0) *checked = {{}, mismatch, 0};
}

__global__ void merge_rows(const __grid_constant__ Merge job, const HeaderCheck* checked,
                           float* losses, gpu::FaultReporter faults) {
  const CrossEntropy& whole = job.whole;
  const int64_t row = gpu::thread_number();
  if (row >= whole.rows()) return;
  if (whole.is_bad(whole.targets[row])) faults.report(row, whole.targets[row], whole.classes);
  whole.set_loss(losses, row, job.merge<float>(checked->totals, row, checked->mismatch));
}

template <class Team, class T, bool General>
__global__ void __launch_bounds__(threads_for<Team>)
    write_rows(const __grid_constant__ ShardGradient job, const Totals* totals,
               gpu::FaultReporter faults) {
  const CrossEntropy& whole = job.whole;
  const int64_t row = Team::number();
  if (row >= whole.rows()) return;
  const int64_t target = whole.targets[row];
  const int64_t count = job.columns.count;
  const int64_t vectors = vectors_per_part<T>(count, 1);
  T* const out = whole.out.at<T>(row);
  if (const bool bad = whole.is_bad(target); bad || whole.is_ignored(target)) {
    if (!(bad && whole.in_place))
      Peeling<Team, T>(out, count, vectors).fill(out, bad ? not_a_number<float> : 0);
    if (Team::rank() == 0 && bad) faults.report(row, target, whole.classes);
    return;
  }

  const RowSummary<float> merged = job.row<float>(row);
  const Row<float> result(whole, totals != nullptr ? *totals : Totals{}, row, target,
                          merged.target_logit, merged.sums);
  const Slice<Team, T, false> slice(whole.logits.at<T>(row), count, vectors);
  write_gradient<General>(whole, result, slice, job.columns.first, out);
  if (const int64_t column = target - job.columns.first;
      job.columns.holds(target) && slice.place.owns(column))
    out[column] = narrow<T>(result.target_gradient(whole, target, merged.target_logit));
}

// Calls `launch(Team{}, T{}, General{}, grid)` with a team for each row.
template <class Launch>
void for_rows(const Cuda& gpu, const CrossEntropy& whole, const Columns& columns, Launch launch) {
  with_gpu_type(whole.dtype, [&]<class T>(T) {
    const int64_t vectors = vectors_per_part<T>(columns.count, 1);
    const auto with = [&](auto team, gpu::Grid grid) {
      whole.is_general() ? launch(team, T{}, std::true_type{}, grid)
                         : launch(team, T{}, std::false_type{}, grid);
    };
    if (columns.count <= most_quad_classes)
      return with(RowQuad{}, gpu::grid_for(whole.rows() * Quad::size()));
    if (vectors * int64_t{sizeof(uint4)} <= most_warp_row_bytes)
      return with(RowWarp{}, gpu::grid_for(whole.rows() * gpu::warp_size));
    // Rows that are too few to fill the GPU take the largest blocks.
    const bool are_few = whole.rows() <= 2 * int64_t{gpu.multiprocessors};
    with(RowBlock{},
         {whole.rows(), reading_threads(vectors, are_few ? most_threads : gpu::usual_block)});
  });
}

}  // namespace

void run(const Cuda& gpu, const Summarize& job, Arena& arena) {
  if (arena.sizing()) return;
  gpu::launch(gpu, write_header, {1, most_threads}, job);
  if (are_many(job.whole.targets)) hash_many(gpu, job.whole.targets, &job.header->fingerprint);
  for_rows(gpu, job.whole, job.columns,
           [&]<class Team, class T, class General>(Team, T, General, gpu::Grid grid) {
             gpu::launch(gpu, summarize_rows<Team, T, General::value>, grid, job);
           });
}

void run(const Cuda& gpu, const Merge& job, Arena& arena) {
  const CrossEntropy& whole = job.whole;
  auto* const checked = arena.take<HeaderCheck>(1);
  float* const losses = arena.take<float>(whole.kept_losses());
  if (arena.sizing()) return;
  if (are_many(whole.targets)) {
    gpu::clear(gpu, &checked->terms, sizeof checked->terms);
    hash_many(gpu, whole.targets, &checked->terms);
  }
  gpu::launch(gpu, check_headers, {1, most_threads}, job, checked,
              gpu::fault_reporter(gpu, mismatch_site));
  if (whole.needs_totals()) launch_totals(gpu, whole, &checked->totals);
  gpu::launch(gpu, merge_rows, gpu::grid_for(whole.rows(), 64), job, checked, losses,
              gpu::fault_reporter(gpu, *whole.site));
  launch_reduction(gpu, whole, &checked->totals, losses);
}

void run(const Cuda& gpu, const ShardGradient& job, Arena& arena) {
  Totals* const totals = job.whole.needs_totals() ? arena.take<Totals>(1) : nullptr;
  if (arena.sizing()) return;
  if (totals != nullptr) launch_totals(gpu, job.whole, totals);
  for_rows(gpu, job.whole, job.columns,
           [&]<class Team, class T, class General>(Team, T, General, gpu::Grid grid) {
             gpu::launch(gpu, write_rows<Team, T, General::value>, grid, job, totals,
                         gpu::fault_reporter(gpu, *job.whole.site));
           });
}

}  // namespace hotloop::loss
