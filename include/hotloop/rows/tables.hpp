// A recommender's embedding step: bags in many tables at once, and the optimiser's update of the
// rows that they named, with no gradient stored between.
//
// There are F *features* and B samples. `offsets` has F B + 1 entries: feature 0's bags, then
// feature 1's, and so on, as in FBGEMM. Each feature looks its ids up in one table, and has that
// table's width of the [B, sum of the features' widths] output. The tables have one floating type,
// and any of them may be pinned. Otherwise rows.hpp applies.
#pragma once

#include <span>

#include "hotloop/rows.hpp"

namespace hotloop::rows {

struct TablesOptions {
  std::span<const std::int64_t> features = {};  ///< Each one's table. By default each has its own.
  BagOptions bags = {};                         ///< The mode is `sum` or `mean`.
};

void bag_tables(std::span<const View> tables, const View& ids, const View& offsets,
                const MutableView& out, const TablesOptions& options = {},
                const Context& context = {});

std::size_t bag_tables_workspace(std::span<const View> tables, const View& ids, const View& offsets,
                                 const MutableView& out, const TablesOptions& options = {});

/// The gradient of something with respect to each id's weight, given `upstream`, that with respect
/// to bag_tables' output. `gradient` is floating [ids]. Call it before the tables are updated. It
/// leaves it to bag_tables to report bad ids and offsets.
void weights_gradient(std::span<const View> tables, const View& ids, const View& offsets,
                      const View& upstream, const MutableView& gradient,
                      const TablesOptions& options = {}, const Context& context = {});

std::size_t weights_gradient_workspace(std::span<const View> tables, const View& ids,
                                       const View& offsets, const View& upstream,
                                       const MutableView& gradient,
                                       const TablesOptions& options = {});

/// What is done with a row w and its gradient g. A table's state starts as zeros, and is float64
/// for float64 tables and float32 for the rest.
enum class Optimizer : std::uint8_t {
  sgd,              ///< w -= lr g. There is no state.
  adagrad,          ///< s += g^2; w -= lr g / (sqrt(s) + eps). The state is [rows, dim].
  rowwise_adagrad,  ///< The same with one s for the row, which gains mean(g^2). It is [rows].
  adam,             ///< As PyTorch's SparseAdam. [rows, 2 dim]: a row's means, then its squares.
};

struct UpdateOptions {
  TablesOptions lookup = {};  ///< As they were for bag_tables.
  Optimizer optimizer = Optimizer::rowwise_adagrad;
  Number lr = 0.01;
  double eps = 1e-8;
  double beta1 = 0.9;
  double beta2 = 0.999;
  Number grad_scale = 1;  ///< Divides the gradients first.
  /// 16-bit tables round stochastically, by a hash of this, the step, and the element's place.
  std::uint64_t seed = 0;
};

/// Sums each row's gradients over the batch, and updates it and its state once. `states` has one
/// for each table, or none for `sgd`. `step` is an int64 scalar that counts the calls, from 0.
///
/// A row and its state are left alone if its gradient is not finite, or for an optimiser with a
/// state, if the sum of its squares is not. On a GPU a bad id is skipped, but with a bad offset
/// there is no telling whose ids are whose, so nothing is updated or counted. Nor is it if `lr` is
/// an array that holds no finite number.
void update_tables(std::span<const MutableView> tables, std::span<const MutableView> states,
                   const MutableView& step, const View& ids, const View& offsets,
                   const View& upstream, const UpdateOptions& options = {},
                   const Context& context = {});

std::size_t update_tables_workspace(std::span<const MutableView> tables,
                                    std::span<const MutableView> states, const MutableView& step,
                                    const View& ids, const View& offsets, const View& upstream,
                                    const UpdateOptions& options = {});

/// Fills a table with numbers that are uniform within 1 / sqrt(rows) of 0. They follow from `seed`
/// and the table's `number` alone, on any device. Needs no workspace.
void initialize_table(const MutableView& table, std::uint64_t seed, std::int64_t number,
                      const Context& context = {});

}  // namespace hotloop::rows
