// update_tables, as its back ends see it. All the tables' rows are numbered as one, the ids are
// sorted by that number, and each run's sum goes from the registers into the optimiser's formula.
#pragma once

#include <cmath>

#include "core/operand.hpp"
#include "rows/bag/bags.hpp"
#include "rows/sums/runs.hpp"
#include "rows/tables/optimizer.hpp"

namespace hotloop::rows {

struct Update {
  SortedTerms list;
  RowsFormat format;  ///< Of the tables. It allows for their states' alignment too.
  Rule rule;
  int64_t table_count;
  bool has_one_width;
  const TableEntry* tables = nullptr;
  const Pace* pace = nullptr;

  HOTLOOP_INLINE const TableEntry& table_of(int64_t key) const {
    return tables[first_where(table_count - 1,
                              [&](int64_t i) { return tables[i + 1].first_key > key; })];
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Update& job, Arena& arena);
void run(const Cuda& gpu, const Update& job, Arena& arena);

/// An offset to an item.
struct StopAtBadOffsets {
  Offsets offsets;
  Reporter bad_offsets;
  Pace* pace;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      if (!offsets.is_bad(i)) continue;
      bad_offsets.report(i, offsets[i], 0);
      atomic_raise(&pace->is_stopped, 1U);
    }
  }
};

/// It has one item.
struct SetPace {
  Rule rule;
  Operand lr;
  Operand grad_scale;
  uint64_t seed;
  int64_t* step;
  Pace* pace = nullptr;

  HOTLOOP_INLINE void operator()(int64_t, int64_t) const {
    const bool is_stopped = pace->is_stopped != 0 || !is_finite(lr.get());
    if (!is_stopped) ++*step;
    const auto count = static_cast<double>(*step);
    const double correction = rule.optimizer == Optimizer::adam
                                  ? sqrt(1 - pow(rule.beta2, count)) / (1 - pow(rule.beta1, count))
                                  : 1;
    const double rate = lr.get() * correction, scale = grad_scale.get();
    *pace = {
        {rule, rate, scale}, {rule, rate, scale}, scramble(scramble(seed) + *step), is_stopped};
  }
};

/// An element to an item.
struct InitializeTable {
  TypedSink table;
  int64_t dim;
  uint64_t seed;
  float bound;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for_each_element(begin, end, dim, [&](int64_t row, int64_t column) {
      const auto bits = static_cast<int32_t>(scramble(seed + row * dim + column) >> 32);
      store_number(table.even_row(row, column), table.dtype,
                   static_cast<float>(bits) * 0x1p-31F * bound);
    });
  }
};

}  // namespace hotloop::rows
