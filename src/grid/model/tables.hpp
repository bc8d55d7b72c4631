// MATPOWER's tables, by their own names for the columns.
#pragma once

#include <cmath>
#include <initializer_list>
#include <vector>

#include "core/call.hpp"
#include "grid/model/network.hpp"
#include "hotloop/grid.hpp"

namespace hotloop::grid {

enum class BusColumn : std::uint8_t { bus_i, type, pd, qd, gs, bs, vm = 7, va, vmax = 11, vmin };
enum class GenColumn : std::uint8_t { bus, pg, qg, qmax, qmin, vg, status = 7, pmax, pmin };
enum class BranchColumn : std::uint8_t { f_bus, t_bus, r, x, b, rate_a, tap = 8, shift, status };

enum class BusType : std::uint8_t { pq = 1, pv, reference, isolated };

template <class Column>
class Table {
 public:
  /// `last` is the last column that it must have.
  Table(const Call& call, const char* name, const View& view, Column last);

  int32_t rows() const { return static_cast<int32_t>(view_.shape[0]); }

  double operator()(int32_t row, Column column) const {
    const auto* const cells = static_cast<const double*>(view_.data);
    return cells[row * view_.strides[0] + static_cast<int>(column) * view_.strides[1]];
  }

  template <class... Parts>
  [[noreturn]] void refuse(int32_t row, const Parts&... fault) const {
    call_.fail("row ", row + 1, " of mpc.", name_, " ", fault...);
  }

  void require_finite(int32_t row, std::initializer_list<Column> columns) const {
    for (const Column column : columns) {
      if (!is_finite((*this)(row, column))) refuse(row, "has NaN or infinity");
    }
  }

  /// Limits are checked only by what uses them, since converters may leave them out.
  double limit(int32_t row, Column column) const {
    const double value = (*this)(row, column);
    if (std::isnan(value)) refuse(row, "has NaN for a limit, in column ", int(column) + 1);
    return value;
  }

 private:
  const Call& call_;
  const char* name_;
  View view_;
};

/// A case that has been checked, with the buses that its other tables name found.
class Tables {
 public:
  Tables(const Call& call, const Case& grid);

  const double base_mva;
  const Table<BusColumn> bus;
  const Table<GenColumn> gen;
  const Table<BranchColumn> branch;

  /// Rows of `bus`. All are `none` for a unit that is out of service, or at an isolated bus.
  std::vector<int32_t> bus_of_gen;
  std::vector<int32_t> from;
  std::vector<int32_t> to;

  BusType type_of(int32_t row) const { return static_cast<BusType>(bus(row, BusColumn::type)); }

 private:
  using Numbered = std::vector<std::pair<double, int32_t>>;

  Numbered check_buses() const;
  void check_generators(const Numbered& buses);
  void check_branches(const Numbered& buses);
};

}  // namespace hotloop::grid
