#include "sparse/gpu/slices.hpp"

namespace hotloop::sparse {
namespace {

// Longer slices need fewer shuffles, but leave more lanes waiting for their neighbours.
constexpr int32_t slice_entries = 6;

}  // namespace

// A line that would straddle two groups starts at the next one, after empty slices.
HostSlices sliced(const HostLines& lines) {
  constexpr Slice empty{0, 0, none, 0};
  const std::vector<int32_t>& start = lines.start;
  std::vector<Slice> slices;
  for (int32_t line = 0; line + 1 < std::ssize(start); ++line) {
    const int32_t entries = start[line + 1] - start[line];
    const int32_t length = max_of(slice_entries, ceil_div(entries, slices_per_warp));
    const int32_t count = ceil_div(entries, length);
    if (slices.size() % slices_per_warp + count > slices_per_warp)
      slices.resize(round_up(slices.size(), slices_per_warp), empty);
    for (int32_t i = 0; i < count; ++i) {
      const int32_t begin = start[line] + i * length;
      slices.push_back(
          {begin, min_of(begin + length, start[line + 1]), i == 0 ? line : none, count - 1 - i});
    }
  }
  slices.resize(round_up(slices.size(), slices_per_warp), empty);
  return {static_cast<int32_t>(slices.size()), std::move(slices)};
}

}  // namespace hotloop::sparse
