// Gathering, scattering and pooling the rows of a table.
//
// A table is [rows, dim], contiguous along dim, with any row stride and start. Ids are int32 or
// int64, with any strides. A negative id is padding and is skipped; an id at or past the table's
// length is an error (promise 5 in core.hpp). Nothing between rows is read or written.
//
// Rows of any type are copied bit for bit. float64, float32, float16 and bfloat16 convert among
// themselves on the way, with one rounding to nearest even, and integers as C++ casts do.
//
// With the other arrays on a GPU, the table may be in pinned host memory. The host must not free or
// write it, nor read it if the call writes it, until the stream has finished the call.
//
// Workspaces grow with the number of ids, and never with the table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hotloop/core.hpp"

namespace hotloop::rows {

/// For callers whose ids follow another convention, such as PyTorch's.
struct IdRules {
  bool strict = false;        ///< A negative id is an error, and so is a first offset above 0.
  std::int64_t padding = -1;  ///< If not negative, this id is padding too.
};

/// How a GPU copies rows. The bits are the same either way.
enum class Path : std::uint8_t {
  automatic,
  vector,  ///< Through registers, up to 16 bytes at a time.
  /// By Hopper's bulk copies wherever they can be used: on that GPU, with no conversion, and with
  /// rows whose addresses and length are multiples of 16 bytes.
  bulk,
};

/// What gather does with the row of `out` that belongs to a padding id.
enum class Padding : std::uint8_t { zero, keep };

struct GatherOptions {
  Padding padding = Padding::zero;
  Path path = Path::automatic;
  IdRules ids = {};
};

/// out[i] = table[ids[i]]. `out` has the shape of `ids` followed by dim.
void gather(const View& table, const View& ids, const MutableView& out,
            const GatherOptions& options = {}, const Context& context = {});

/// 0 unless the table is pinned.
std::size_t gather_workspace(const View& table, const View& ids, const MutableView& out,
                             const GatherOptions& options = {});

struct ScatterOptions {
  /// Promises that no id repeats, which saves looking. If one does, its row gets an
  /// unspecified mixture of its sources.
  bool unique = false;
  Path path = Path::automatic;
  IdRules ids = {};
};

/// table[ids[i]] = source[i]. `source` has the shape of `ids` followed by dim. Where an id repeats,
/// the last in row-major order wins; finding it works for fewer than 2^32 ids.
void scatter(const MutableView& table, const View& ids, const View& source,
             const ScatterOptions& options = {}, const Context& context = {});

std::size_t scatter_workspace(const MutableView& table, const View& ids, const View& source,
                              const ScatterOptions& options = {});

struct ScatterAddOptions {
  double alpha = 1;
  /// If false, a GPU may add each contribution to a float32 or float64 table by an atomic, in any
  /// order; in float32 those take subnormal numbers for 0. It does so where that is faster.
  bool ordered = true;
  std::optional<View> weights = {};  ///< Shaped like `ids`: a further factor for each.
  /// Shaped like `ids`: which row of `source`, then [any, dim], each adds. None may be negative.
  std::optional<View> source_ids = {};
  IdRules ids = {};
};

/// table[ids[i]] += alpha * source[i], for any of the four floating types on either side. `source`
/// has the shape of `ids` followed by dim.
///
/// A row's contributions are summed first, in an order fixed by the ids, and in float32 unless
/// either side is float64. The row is then rounded once. An id that repeats many times costs no
/// more than distinct ids. The table's length and the number of ids must fit in 64 bits together.
void scatter_add(const MutableView& table, const View& ids, const View& source,
                 const ScatterAddOptions& options = {}, const Context& context = {});

std::size_t scatter_add_workspace(const MutableView& table, const View& ids, const View& source,
                                  const ScatterAddOptions& options = {});

enum class Mode : std::uint8_t {
  sum,
  mean,  ///< Over the ids that are not padding.
  max,   ///< NaN is greater than any number.
};

struct BagOptions {
  Mode mode = Mode::sum;
  std::optional<View> weights = {};  ///< For `sum`: a floating factor for each id.
  /// For `max`, an int64 output shaped like `out`: the first id of the bag that gave each entry, or
  /// -1 where none did.
  std::optional<MutableView> winners = {};
  IdRules ids = {};
  /// `offsets` has only the bags' starts, as PyTorch's has, and the last bag ends with the ids.
  bool last_offset_implied = false;
};

/// out[b] pools the rows table[ids[offsets[b] : offsets[b + 1]]], in float32 unless the table or
/// `out` is float64. `ids` and `offsets` have one axis, and `out` is [offsets - 1, dim]. A bag with
/// nothing but padding gives zeros, and ids outside every bag are not looked at. An offset that
/// falls, or lies outside [0, ids], is an error like a bad id.
void bag(const View& table, const View& ids, const View& offsets, const MutableView& out,
         const BagOptions& options = {}, const Context& context = {});

std::size_t bag_workspace(const View& table, const View& ids, const View& offsets,
                          const MutableView& out, const BagOptions& options = {});

}  // namespace hotloop::rows
