// A call's tables and features: their checks, and their entries on the device.
#pragma once

#include <array>

#include "core/call.hpp"
#include "rows/tables/courier.hpp"
#include "rows/tables/update.hpp"

namespace hotloop::rows {

/// The tables may number thousands and a call must not allocate, so this keeps nothing for each.
/// `Void` is void if they are written.
template <class Void>
class Catalog {
 public:
  using Views = std::span<const BasicView<Void>>;

  /// The call has all of its other arrays already.
  Catalog(const Call& call, Views tables, std::span<const int64_t> features, Views states = {},
          const Rule& rule = {});

  const RowsFormat& format() const { return format_; }
  bool has_one_width() const { return has_one_width_; }
  int64_t rows() const { return rows_; }
  int64_t table_count() const { return std::ssize(tables_); }

  /// Tells `bags` of the tables, and checks an array that is like bag_tables' output.
  void check_layout(Bags& bags, const Argument& like_output) const;

  struct Sent {
    Pace* pace;  ///< Zeros. It goes with the rest, which saves a launch.
    const TableEntry* tables;
  };

  /// Also points `bags` at the features' entries.
  template <class Backend>
  Sent send(const Backend& backend, Bags& bags, Arena& arena) const {
    char* const memory = arena.take<char>(sizeof(Pace) + table_count() * sizeof(TableEntry) +
                                          feature_count() * sizeof(Feature));
    if (arena.sizing()) return {};
    const auto* const tables = reinterpret_cast<TableEntry*>(memory + sizeof(Pace));
    bags.features = reinterpret_cast<const Feature*>(tables + table_count());
    Courier courier(backend, memory);
    courier.send(std::array<char, sizeof(Pace)>{});
    for (int64_t i = 0, first_key = 0; i < table_count(); first_key += tables_[i++].shape[0])
      courier.send(entry(i, first_key));
    for (int64_t i = 0, column = 0; i < feature_count(); column += tables_[table_of(i++)].shape[1])
      courier.send(Feature{tables + table_of(i), column});
    courier.flush();
    return {reinterpret_cast<Pace*>(memory), tables};
  }

 private:
  int64_t feature_count() const {
    return features_.empty() ? table_count() : std::ssize(features_);
  }
  int64_t table_of(int64_t feature) const {
    return features_.empty() ? feature : features_[feature];
  }
  TableEntry entry(int64_t table, int64_t first_key) const;
  void check_apart() const;

  const Call& call_;
  Views tables_;
  Views states_;
  std::span<const int64_t> features_;
  RowsFormat format_;
  bool has_one_width_ = true;
  int64_t rows_ = 0;
};

}  // namespace hotloop::rows
