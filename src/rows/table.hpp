// The arguments that every row operation starts with: a table and ids into it.
#pragma once

#include "core/fault.hpp"
#include "core/strided.hpp"
#include "hotloop/rows.hpp"

namespace hotloop {
class Call;
struct Argument;
}  // namespace hotloop

namespace hotloop::rows {

HOTLOOP_INLINE bool names_row(int64_t id, int64_t table_rows, const IdRules& rules) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(table_rows) && id != rules.padding;
}

HOTLOOP_INLINE bool is_bad(int64_t id, int64_t table_rows, const IdRules& rules) {
  return id < 0 ? rules.strict : id >= table_rows && id != rules.padding;
}

/// Ids, and what each one means.
struct Lookup {
  Indices ids;
  int64_t table_rows;
  IdRules rules;

  HOTLOOP_INLINE int64_t count() const { return ids.count; }

  HOTLOOP_INLINE bool names_row(int64_t id) const { return rows::names_row(id, table_rows, rules); }
  HOTLOOP_INLINE bool is_bad(int64_t id) const { return rows::is_bad(id, table_rows, rules); }

  /// The row of the id at any position, or else 0.
  HOTLOOP_INLINE int64_t row_to_prefetch(int64_t i) const {
    const int64_t id = i < ids.count ? ids[i] : 0;
    return names_row(id) ? id : 0;
  }

  /// The CPU's check of the ids in [begin, end).
  void check(int threads, const FaultSite& site, int64_t begin, int64_t end) const;
};

/// An element type, with its size at hand.
struct Format {
  DType dtype = DType::float32;
  int bytes = 4;

  Format() = default;
  explicit Format(DType dtype) : dtype(dtype), bytes(size_of(dtype)) {}
};

/// Rows, or single numbers, whose type is known only at run time.
template <class Void>
struct Typed : Strided<Void>, Format {
  Typed() = default;
  Typed(const Strided<Void>& items, DType dtype) : Strided<Void>(items), Format(dtype) {}
  explicit Typed(const BasicView<Void>& view) : Typed(rows_of(view), view.dtype) {}

  HOTLOOP_INLINE auto* row(int64_t item) const { return this->template at<char>(item); }

  /// The same where the items are evenly spaced, as a table's rows are.
  HOTLOOP_INLINE auto* even_row(int64_t item, int64_t column = 0) const {
    return this->spaced().template at<char>(item) + column * bytes;
  }

  /// Whether every row is made of aligned groups of this many elements.
  bool splits_into(int64_t dim, int group) const {
    return dim % group == 0 && this->address_bits() % (group * bytes) == 0;
  }
};

using TypedSource = Typed<const void>;
using TypedSink = Typed<void>;

/// What rows have in common, even if they lie in several arrays.
struct RowsFormat : Format {
  int64_t widest = 0;
  uint64_t byte_bits = 0;  ///< Every row's address and length, ORed together.
  bool is_pinned = false;  ///< Whether a GPU finds any of them in host memory.

  RowsFormat() = default;
  template <class Void>
  RowsFormat(const Typed<Void>& rows, int64_t dim)
      : Format(rows), widest(dim), byte_bits(rows.address_bits() | dim * rows.bytes) {}

  bool splits_into(int64_t, int group) const { return byte_bits % (group * bytes) == 0; }
};

/// Fills the row of a bad id. All ones is a NaN in every floating type but the two that have no
/// negative zero.
HOTLOOP_INLINE std::uint8_t spoilt_byte(DType dtype) {
  if (dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz) return 0x80;
  return dtype > DType::uint64 ? 0xFF : 0;
}

/// Where an id is among `slots` of a hash table. Multiplying by the golden ratio spreads any range
/// of ids almost evenly.
HOTLOOP_INLINE int64_t spread_over(int64_t id, int64_t slots) {
  const uint64_t fraction = static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15U;
  return static_cast<int64_t>(__uint128_t{fraction} * static_cast<uint64_t>(slots) >> 64);
}

template <class Void>
struct Table {
  Typed<Void> rows;
  Lookup lookup;
  int64_t dim;
  Dims shape_for_ids;  ///< Of an array that has a row for each id.
};

/// A pinned array as a GPU sees it. Any other is returned as it is, or refused if a GPU cannot.
template <class Void>
BasicView<Void> seen_from(const Call& call, Device device, const char* name, BasicView<Void> table);

/// Takes them as the call's first arguments. A pinned table is given as the ids' GPU sees it.
template <class Void>
Table<Void> check_table(Call& call, const BasicView<Void>& table, const View& ids,
                        const IdRules& rules);

const Argument& require_real(const Argument& argument);

/// The optional floating factor for each id. Its data is null if there is none.
TypedSource check_weights(Call& call, const std::optional<View>& weights, const View& ids,
                          const char* name = "weights");

}  // namespace hotloop::rows
