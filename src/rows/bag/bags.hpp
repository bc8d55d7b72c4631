// Bags of ids, and the tables that they are looked up in. There is one table, or else the bags come
// feature by feature, and each feature has a table and its own columns of the output.
#pragma once

#include "core/backend.hpp"
#include "rows/bag/offsets.hpp"
#include "rows/convert.hpp"

namespace hotloop::rows {

/// How an operation words a bad id, and a bad offset.
struct BagSites {
  FaultSite ids;
  FaultSite offsets;
  FaultSite strict_offsets;

  constexpr explicit BagSites(const char* operation, const char* name = "ids",
                              decltype(FaultSite::raise) raise = nullptr)
      : ids{operation, name, "rows", raise},
        offsets{operation, nullptr, "", throw_bad_offset},
        strict_offsets{operation, nullptr, "start at 0, ", throw_bad_offset} {}

  [[noreturn]] static void throw_bad_offset(const FaultSite& site, int64_t position, int64_t value);
};

struct TableEntry {
  Spaced<void> rows;
  int64_t length;
  int64_t dim;
  int64_t first_key = 0;  ///< The rows of all the tables before it.
  Spaced<void> state = {};
};

struct Feature {
  const TableEntry* table;
  int64_t column;
};

/// Where a bag's rows come from, and where its result is among the output's.
struct Home {
  TableEntry table;
  int64_t sample;
  int64_t column;
};

struct Bags {
  Indices ids;
  IdRules rules;
  Offsets offsets;
  TypedSource weights;  ///< May be null.
  Mode mode;
  const BagSites* sites;
  RowsFormat format;
  TableEntry only = {};
  const Feature* features = nullptr;  ///< In place of `only`.
  int64_t samples = 0;                ///< The bags that each feature has.

  void use_table(const TypedSource& table, int64_t length, int64_t dim);

  HOTLOOP_INLINE Home home(int64_t bag) const {
    if (features == nullptr) return {only, bag, 0};
    const int64_t feature = bag / samples;
    return {*features[feature].table, bag - feature * samples, features[feature].column};
  }

  template <class Real>
  HOTLOOP_INLINE Real weight(int64_t i) const {
    return weights.data != nullptr ? number_at<Real>(weights.even_row(i), weights.dtype) : 1;
  }

  HOTLOOP_INLINE bool names_row(int64_t id, const TableEntry& table) const {
    return rows::names_row(id, table.length, rules);
  }

  HOTLOOP_INLINE bool is_bad(int64_t id, const TableEntry& table) const {
    return rows::is_bad(id, table.length, rules);
  }

  /// Calls `visit(i, bag, home)` for the positions in [begin, end) that lie in a bag, and
  /// `skip(i)` for the others. It is safe with bad offsets.
  template <class Visit, class Skip>
  HOTLOOP_INLINE void for_each_id(int64_t begin, int64_t end, Visit visit, Skip skip) const {
    for (int64_t i = begin, bag = offsets.bag_of(begin); i < end; ++bag) {
      const int64_t stop = bag < offsets.bags() ? min_of(offsets[bag + 1], end) : end;
      if (bag < 0 || bag >= offsets.bags()) {
        for (; i < stop; ++i) skip(i);
      } else if (i < stop) {
        for (const Home its = home(bag); i < stop; ++i) visit(i, bag, its);
      }
    }
  }

  const FaultSite& site_of_offsets() const {
    return rules.strict ? sites->strict_offsets : sites->offsets;
  }

  /// The CPU's check, made before anything is written.
  void check(int threads) const;
};

/// Takes the arguments that describe bags, of which the call has `ids` already.
Bags check_bags(Call& call, const BagSites& sites, const View& ids, const View& offsets,
                const BagOptions& options);

}  // namespace hotloop::rows
