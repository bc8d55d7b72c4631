// Each thread pools whole bags, in a row that stays in L1, asking for the table's rows some way
// ahead, across the ends of bags. Bound by memory latency and bandwidth.
#include "rows/bag/bag.hpp"

#include "core/parallel.hpp"
#include "core/simd/cache.hpp"
#include "core/simd/row.hpp"

namespace hotloop::rows {
namespace {

// Rows that are added in one pass over the sum, which then stays in a register.
constexpr int group_rows = 4;

template <class Real>
struct Group {
  const Real* rows[group_rows];
  const char* next[group_rows];
  Real weights[group_rows];

  template <int Count>
  void add_to(Real* sum, int first, int64_t dim, int next_bytes) const {
    simd::for_each_vector<Real>(dim, [=, group = *this](auto at) {
      auto value = at.load(sum);
      for (int k = first; k < first + Count; ++k) {
        simd::prefetch(group.next[k] + at.index * next_bytes);
        value += group.weights[k] * at.load(group.rows[k]);
      }
      at.store(sum, value);
    });
  }
};

template <class Real>
struct Pooler {
  const Bag& job;
  Widener<Real> widen_row;
  ConvertRow round_out;

  void take_greater(Real* best, int64_t* winners, const Real* row, int64_t id, bool first) const {
    if (winners == nullptr) {
      return simd::for_each_vector<Real>(job.dim, [=](auto at) {
        const auto value = at.load(row);
        at.store(best, first ? value : beats(value, at.load(best)) ? value : at.load(best));
      });
    }
    for (int64_t i = 0, dim = job.dim; i < dim; ++i) {
      const bool wins = first | beats(row[i], best[i]);
      winners[i] = wins ? id : winners[i];
      best[i] = wins ? row[i] : best[i];
    }
  }

  // `scratch` has a row for the result and a group of them, if their types are not Real, and one
  // for earlier sums.
  void pool(int64_t bag, Real* scratch, simd::RowPrefetcher& prefetcher) const {
    const Lookup& lookup = job.lookup;
    const int64_t dim = job.dim;
    Real* const pooled = round_out != nullptr ? scratch : job.out.at<Real>(bag);
    int64_t* const winners = job.winners.data != nullptr ? job.winners.at<int64_t>(bag) : nullptr;
    __builtin_memset(pooled, 0, dim * sizeof(Real));
    if (winners != nullptr) __builtin_memset(winners, 0xFF, dim * sizeof(int64_t));

    Real* const earlier = scratch + (1 + group_rows) * dim;
    int64_t count = 0;
    int grouped = 0;
    Group<Real> group{};
    for (int64_t i = job.offsets[bag], end = job.offsets[bag + 1]; i < end; ++i) {
      const char* const next = prefetcher.advance(
          i, [&](int64_t later) { return job.table.even_row(lookup.row_to_prefetch(later)); });
      const int64_t id = lookup.ids.listed(i);
      if (!lookup.names_row(id)) continue;
      const Real* const row = widen_row(job.table.even_row(id), scratch + (1 + grouped) * dim);
      ++count;
      if (job.mode == Mode::max) {
        take_greater(pooled, winners, row, id, count == 1);
        continue;
      }
      group.rows[grouped] = row;
      group.next[grouped] = next;
      group.weights[grouped] = job.weight<Real>(i);
      if (++grouped < group_rows) continue;
      group.template add_to<group_rows>(pooled, 0, dim, job.table.bytes);
      grouped = 0;
      if (count % rows_per_sum != 0) continue;
      for (int64_t j = 0; j < dim; ++j) {
        earlier[j] = count == rows_per_sum ? pooled[j] : earlier[j] + pooled[j];
        pooled[j] = 0;
      }
    }
    for (int k = 0; k < grouped; ++k) group.template add_to<1>(pooled, k, dim, job.table.bytes);
    if (job.mode != Mode::max && count >= rows_per_sum) {
      for (int64_t j = 0; j < dim; ++j) pooled[j] += earlier[j];
    }
    if (job.mode == Mode::mean && count > 1) {
      simd::for_each_vector<Real>(
          dim, [=](auto at) { at.store(pooled, at.load(pooled) / static_cast<Real>(count)); });
    }
    if (round_out != nullptr) round_out(job.out.even_row(bag), pooled, dim);
  }
};

template <class Real>
void pool(Cpu<simd::isa> cpu, const Bag& job, Arena& arena) {
  const int64_t mean_length = job.lookup.count() / max_of<int64_t>(job.bags(), 1);
  const int64_t grain = grain_for((mean_length + 1) * job.dim * int64_t{sizeof(Real)});
  const int64_t scratch_stride = round_up((2 + group_rows) * job.dim, simd::cache_line);
  auto* const scratch =
      arena.take<Real>(workers_for(cpu.threads, job.bags(), grain) * scratch_stride);
  if (arena.sizing()) return;

  const Offsets& offsets = job.offsets;
  const int64_t bad = find_first(cpu.threads, 0, offsets.count, [&](int64_t i) {
    return job.is_bad_offset(i, offsets[i], i > 0 ? offsets[i - 1] : 0);
  });
  if (bad < offsets.count) throw_bad_offset(job.site_of_offsets(), bad, offsets[bad]);
  job.lookup.check(cpu.threads, bag_site, offsets[0], offsets[job.bags()]);
  if (job.dim == 0) return;

  constexpr DType real = dtype_of<Real>();
  const Pooler<Real> pooler{
      job, {converter(cpu, real, job.table.dtype), job.dim}, converter(cpu, job.out.dtype, real)};
  parallel_for(cpu.threads, job.bags(), grain, [&](Piece piece) {
    simd::RowPrefetcher prefetcher(job.dim * job.table.bytes);
    for (int64_t bag = piece.begin; bag < piece.end; ++bag)
      pooler.pool(bag, scratch + piece.worker * scratch_stride, prefetcher);
  });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Bag& job, Arena& arena) {
  with_dtype<float, double>(working_type(job.table.dtype, job.out.dtype),
                            [&]<class Real>(Real) { pool<Real>(cpu, job, arena); });
}

}  // namespace hotloop::rows
