// What History and minimize both check before they lay out their problems.
#pragma once

#include "core/call.hpp"
#include "lbfgs/jobs.hpp"

namespace hotloop::lbfgs {

/// Checks the starting points and the history's length.
const Argument& check_start(Call& call, const View& x0, int history);

}  // namespace hotloop::lbfgs
