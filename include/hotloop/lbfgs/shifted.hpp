// L-BFGS on buffers that the caller owns, for code written for cuRobo's 2023 kernels. At each step
// the m pairs all shift down one place, and the oldest is lost. Nothing here skips a pair or checks
// a direction; new code should use lbfgs::History, which does, and moves half the bytes.
//
// All arrays are float32, or all float64. x, g, x_prev, g_prev and d are [B, n], S and Y are [m, B,
// n], and all are contiguous along n. rho is [m, B] or [m, B, 1]. m is from 1 to 128. Pair m - 1 is
// the newest, and the caller starts S, Y and rho at zero.
//
// No call needs a workspace. But a few problems of many thousands of variables can use a whole GPU
// only if the context has a workspace of 1 MiB, or an `allocate`. Otherwise each gets one block.
#pragma once

#include "hotloop/core.hpp"

namespace hotloop::lbfgs::shifted {

/// Shifts S, Y and rho down one place, appends s = x - x_prev, y = g - g_prev and 1 / s.y, and then
/// sets x_prev = x and g_prev = g.
void update(const MutableView& rho, const MutableView& Y, const MutableView& S, const View& x,
            const View& g, const MutableView& x_prev, const MutableView& g_prev,
            const Context& context = {});

/// Writes d = -H g by the two-loop recursion over all m pairs. H starts from (max(0, s.y / y.y) +
/// epsilon) I of the newest pair, where 0 / 0 counts as 0.
void direction(const MutableView& d, const View& rho, const View& Y, const View& S, const View& g,
               double epsilon, const Context& context = {});

/// Does `update` and `direction` in one pass, except that H starts from max(0, s.y / y.y) I. If
/// `stable`, s.y = 0 gives rho = 0, and y.y = 0 makes H start from epsilon I.
void step(const MutableView& d, const MutableView& rho, const MutableView& Y, const MutableView& S,
          const View& x, const View& g, const MutableView& x_prev, const MutableView& g_prev,
          double epsilon, bool stable = false, const Context& context = {});

/// out = 1 / a.b for each problem, which is also appended to rho after a shift. a and b are [B, n],
/// and out is [B] or [B, 1].
void push_rho(const MutableView& out, const MutableView& rho, const View& a, const View& b,
              const Context& context = {});

}  // namespace hotloop::lbfgs::shifted
