// A call's tables and features: their checks, and their entries on the device.
#pragma once

#include <utility>

#include "core/call.hpp"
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

  /// Points `bags` at the features' entries, and returns the tables'.
  template <class Backend>
  const TableEntry* send(const Backend& backend, Bags& bags, Arena& arena) const {
    auto* const tables = arena.take<TableEntry>(table_count());
    auto* const features = arena.take<Feature>(feature_count());
    if (arena.sizing()) return nullptr;
    int64_t first_key = 0, column = 0;
    send(backend, tables, table_count(), [&](int64_t i) {
      TableEntry own = entry(i);
      own.first_key = std::exchange(first_key, first_key + own.length);
      return own;
    });
    send(backend, features, feature_count(), [&](int64_t i) {
      const int64_t table = table_of(i);
      return Feature{tables + table, std::exchange(column, column + tables_[table].shape[1])};
    });
    bags.features = features;
    return tables;
  }

 private:
  int64_t feature_count() const {
    return features_.empty() ? table_count() : std::ssize(features_);
  }
  int64_t table_of(int64_t feature) const {
    return features_.empty() ? feature : features_[feature];
  }
  TableEntry entry(int64_t table) const;
  void check_apart() const;

  template <class Backend, class T, class Make>
  static void send(const Backend& backend, T* to, int64_t count, Make make) {
    for (int64_t first = 0; first < count; first += Parcel<T>::most) {
      Parcel<T> parcel{to + first, {}};
      const int64_t some = min_of<int64_t>(count - first, Parcel<T>::most);
      for (int64_t i = 0; i < some; ++i) parcel.items[i] = make(first + i);
      each(backend, some, parcel);
    }
  }

  const Call& call_;
  Views tables_;
  Views states_;
  std::span<const int64_t> features_;
  RowsFormat format_;
  bool has_one_width_ = true;
  int64_t rows_ = 0;
};

}  // namespace hotloop::rows
