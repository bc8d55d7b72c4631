// The gradient of a bag of sums or means, for frameworks' backward passes. It is a scatter_add in
// which each id takes the upstream row of its bag, so a first pass lists each id's bag and weight.
//
// That pass goes by segments: the ids before the first bag, then each bag, then the ids after the
// last. Offsets are clamped, so the segments cover every id even if the offsets are bad. They may
// then overlap, but whichever writes last leaves a bag that exists.
#pragma once

#include "rows/bag/offsets.hpp"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop::rows {

/// table += the gradient of bag(table, ids, offsets), given `upstream`, that of its output. Bad ids
/// and offsets are for the forward pass to report; here they only never lead outside an array.
void bag_backward(const MutableView& table, const View& ids, const View& offsets,
                  const View& upstream, const BagOptions& options, const Context& context);

/// The first pass. Each member of a team calls its functions with its own rank.
struct BagListing {
  Lookup lookup;
  Offsets offsets;
  int64_t* ids;    ///< -1 for one that adds nothing.
  int64_t* bags;   ///< Any bag, for one that adds nothing.
  double* shares;  ///< For a mean, one over the number of ids that count in the bag. Or else null.

  HOTLOOP_INLINE int64_t segments() const { return offsets.count + 1; }

  HOTLOOP_INLINE int64_t start(int64_t segment) const {
    if (segment == 0) return 0;
    if (segment == segments()) return lookup.count();
    return min_of(max_of<int64_t>(offsets[segment - 1], 0), lookup.count());
  }

  /// Writes this member's part of a segment's `ids` and `bags`, and returns how many of them count.
  HOTLOOP_INLINE int64_t list(int64_t segment, int rank, int team_size) const {
    const bool is_bag = segment > 0 && segment < segments() - 1;
    int64_t counted = 0;
    for (int64_t i = start(segment) + rank, end = start(segment + 1); i < end; i += team_size) {
      const int64_t id = lookup.ids.listed(i);
      const bool counts = is_bag && lookup.names_row(id);
      ids[i] = counts ? id : -1;
      bags[i] = is_bag ? segment - 1 : 0;
      counted += counts ? 1 : 0;
    }
    return counted;
  }

  /// Writes its part of `shares`, given the whole team's count.
  HOTLOOP_INLINE void share(int64_t segment, int rank, int team_size, int64_t counted) const {
    const double each = 1 / static_cast<double>(max_of<int64_t>(counted, 1));
    for (int64_t i = start(segment) + rank, end = start(segment + 1); i < end; i += team_size)
      shares[i] = each;
  }
};

void list_bags(const Cuda& gpu, const BagListing& listing);

}  // namespace hotloop::rows
