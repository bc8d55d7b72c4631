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

/// Ids, and what each one means.
struct Lookup {
  Indices ids;
  int64_t table_rows;
  IdRules rules;

  HOTLOOP_INLINE int64_t count() const { return ids.count; }

  HOTLOOP_INLINE bool names_row(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(table_rows) && id != rules.padding;
  }

  HOTLOOP_INLINE bool is_bad(int64_t id) const {
    return id < 0 ? rules.strict : id >= table_rows && id != rules.padding;
  }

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

template <class Void>
struct Table {
  Typed<Void> rows;
  Lookup lookup;
  int64_t dim;
  Dims shape_for_ids;  ///< Of an array that has a row for each id.
};

/// Takes them as the call's first arguments. A pinned table is given as the ids' GPU sees it.
template <class Void>
Table<Void> check_table(Call& call, const BasicView<Void>& table, const View& ids,
                        const IdRules& rules);

const Argument& require_real(const Argument& argument);

/// The optional floating factor for each id. Its data is null if there is none.
TypedSource check_weights(Call& call, const std::optional<View>& weights, const View& ids);

}  // namespace hotloop::rows
