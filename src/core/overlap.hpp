// Do arrays share memory? The exact answer is an integer program, so these err toward "yes", but
// they see through what slicing produces: column ranges and interleaved rows of one array.
#pragma once

#include "hotloop/core/view.hpp"

namespace hotloop {

struct Span {
  std::int64_t start;
  std::int64_t length;
};

/// The bytes that a view can reach. Given a pitch, axes that move by whole pitches are left out,
/// which leaves what it can reach modulo that pitch.
Span reach(const View& view, std::int64_t pitch = 0);

bool may_overlap(const View& a, const View& b);

/// Whether two indices of one array may name the same element, as after broadcasting.
bool may_overlap_itself(const View& view);

/// Whether two views name the same elements in the same order.
bool same_elements(const View& a, const View& b);

/// Whether the elements lie in row-major order with no gaps.
bool is_dense(const View& view);

}  // namespace hotloop
