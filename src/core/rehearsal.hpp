// Checks a call's arguments with no memory behind them, for a framework that runs the call later.
#pragma once

#include <exception>

#include "hotloop/core/context.hpp"

namespace hotloop {

/// Ends a call at the point where it would take its workspace. By then it has checked everything
/// but the arrays' values, and has touched none of them.
struct Rehearsed : std::exception {
  static inline char workspace = 0;
};

/// Throws whatever `work(context)` would for its arguments. It must be one operation.
template <class Work>
void rehearse(const Work& work) {
  try {
    work(Context{.workspace = {&Rehearsed::workspace}});
  } catch (const Rehearsed&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace hotloop
