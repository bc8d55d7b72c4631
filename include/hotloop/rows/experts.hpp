// Sending tokens to the experts of a mixture, and combining what they return.
//
// Each of T tokens has k *slots*, and each slot names an expert, or is negative if it was dropped.
// The slots' rows are laid out by expert, and within an expert by token, which is what a grouped
// matrix product takes. Rows past the last expert's belong to the dropped slots.
//
//                for the rows or the outputs        for the gates
//   dispatch     combine, with no gates
//   combine      spread, with the gates             gates_gradient
//
// That table gives the gradients. Arrays of [T, k] must be dense.
#pragma once

#include "hotloop/rows.hpp"

namespace hotloop::rows {

struct Dispatched {
  MutableView rows;     ///< [T k, dim], of the tokens' type. Those past the last offset are 0.
  MutableView offsets;  ///< int32 or int64 [experts + 1]: where each expert's rows start.
  /// int64 [T, k]: each slot's row r. A dropped slot has -1 - r, and one with a bad expert T k + r.
  MutableView places;
};

/// `tokens` is [T, dim] of any type, and `experts` is int32 or int64 [T, k].
void dispatch(const View& tokens, const View& experts, const Dispatched& sent,
              const Context& context = {});

/// About 16 bytes a slot.
std::size_t dispatch_workspace(const View& tokens, const View& experts, const Dispatched& sent);

/// out[t] is the sum of gates[t, j] * outputs[places[t, j]] over the slots that were not dropped.
/// `outputs` is [T k, dim], and may have another width than the tokens. Gates are of any floating
/// type, and by default 1.
void combine(const View& outputs, const View& places, const std::optional<View>& gates,
             const MutableView& out, const Context& context = {});

std::size_t combine_workspace(const View& outputs, const View& places,
                              const std::optional<View>& gates, const MutableView& out);

/// rows[places[t, j]] = gates[t, j] * tokens[t], and 0 for a dropped slot. `places` must have come
/// from dispatch, or rows may be left unwritten. Needs no workspace.
void spread(const View& tokens, const View& places, const std::optional<View>& gates,
            const MutableView& rows, const Context& context = {});

/// gradient[t, j] is the dot product of upstream[t] with outputs[places[t, j]], or 0 if dropped.
void gates_gradient(const View& outputs, const View& places, const View& upstream,
                    const MutableView& gradient, const Context& context = {});

std::size_t gates_gradient_workspace(const View& outputs, const View& places, const View& upstream,
                                     const MutableView& gradient);

}  // namespace hotloop::rows
