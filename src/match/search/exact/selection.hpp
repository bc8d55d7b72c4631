// Picks each query's k best from a table of its similarities, for both devices.
//
// A query's row of the table is cut into about as many chunks as a chunk has keys, and each chunk's
// best is noted. A place then goes to the best of the notes. The keys that it excludes are struck
// out, and only their chunks are read again. A `Team` is a GPU's warp, or one thread of a CPU.
#pragma once

#include "match/search/exact/nearest.hpp"

namespace hotloop::match {

class Selection {
 public:
  /// Gives the job a table of about `table_bytes`, and a first window that fits it. It does
  /// nothing unless the job `ranks`. A chunk has at least 2^least_shift keys.
  Selection(Nearest& job, Arena& arena, int64_t table_bytes, int least_shift);

  HOTLOOP_INLINE int32_t chunks() const { return chunks_; }

  /// A `row` is the number of a query in the window.
  template <class Team>
  HOTLOOP_INLINE void note(const Nearest& job, int32_t row, int32_t chunk) const {
    uint32_t best = 0;
    read_chunk<Team>(job, row, chunk, [&](int32_t, uint32_t merit) { best = max_of(best, merit); });
    best = greatest<Team>(best);
    if (Team::rank() == 0) notes_of(row)[chunk] = best;
  }

  /// Writes the query's results, once all of its chunks are noted.
  template <class Team>
  HOTLOOP_INLINE void pick(const Nearest& job, int32_t row) const {
    const Extent keys = job.key.map;
    const Point q = job.window.query_at(row);
    for (int32_t place = 0; place < job.score.channels; ++place) {
      const uint64_t best = best_left<Team>(job, row);
      const Point found = best != 0 ? keys.point(index_of(best)) : Point{-1, -1};
      if (Team::rank() == 0) job.report(q, place, found, best);
      if (best != 0) strike_out<Team>(job, row, found);
    }
  }

 private:
  template <class Team, class T>
  HOTLOOP_INLINE static T greatest(T own) {
    return Team::reduce(own, [](T a, T b) { return max_of(a, b); });
  }

  /// Calls `use(key, merit)` for a member's share. Merits are integers that order as the
  /// similarities do, so that a CPU compares them by vectors. One that cannot win is 0.
  template <class Team, class Use>
  HOTLOOP_INLINE void read_chunk(const Nearest& job, int32_t row, int32_t chunk, Use use) const {
    const float* const values = &job.table.at<float>(0, {0, row});
    const int32_t end = min_of((chunk + 1) << shift_, job.key.map.pixels());
    for (int32_t key = (chunk << shift_) + Team::rank(); key < end; key += Team::size()) {
      const uint32_t can_win = (~bits_as<uint32_t>(values[key]) & 0x7F800000) != 0 ? ~0U : 0;
      use(key, key_of(values[key]) & can_win);
    }
  }

  /// The first of the best keys, as a Nearest::candidate.
  template <class Team>
  HOTLOOP_INLINE uint64_t best_left(const Nearest& job, int32_t row) const {
    const uint32_t* const notes = notes_of(row);
    uint64_t best = 0;
    for (int32_t chunk = Team::rank(); chunk < chunks_; chunk += Team::size())
      best = max_of(best, uint64_t{notes[chunk]} << 32 | ~static_cast<uint32_t>(chunk));
    best = greatest<Team>(best);
    const auto wanted = static_cast<uint32_t>(best >> 32);
    if (wanted == 0) return 0;
    uint32_t first = 0;
    read_chunk<Team>(job, row, index_of(best), [&](uint32_t key, uint32_t merit) {
      const uint32_t if_equal = min_of(merit ^ wanted, 1U) - 1;  // g++ would not vectorise ==.
      first = max_of(first, ~key & if_equal);
    });
    return uint64_t{wanted} << 32 | greatest<Team>(first);
  }

  HOTLOOP_INLINE uint32_t* notes_of(int32_t row) const { return notes_ + int64_t{row} * chunks_; }

  template <class Team>
  HOTLOOP_INLINE void strike_out(const Nearest& job, int32_t row, Point centre) const {
    const Extent keys = job.key.map;
    const int32_t radius = min_of(job.earlier.radius, max_of(keys.height, keys.width) - 1);
    const Point first = Extent::first_near(centre, radius), last = keys.last_near(centre, radius);
    for (int32_t y = first.y; y <= last.y; ++y) {
      for (int32_t x = first.x + Team::rank(); x <= last.x; x += Team::size())
        job.table.at<float>(0, {keys.pixel({x, y}), row}) = not_a_number<float>;
    }
    Team::sync();
    for (int32_t y = first.y, chunk = 0; y <= last.y; ++y) {
      chunk = max_of(chunk, keys.pixel({first.x, y}) >> shift_);
      for (; chunk <= keys.pixel({last.x, y}) >> shift_; ++chunk) note<Team>(job, row, chunk);
    }
    Team::sync();
  }

  int shift_;  ///< A chunk has 2^shift keys.
  int32_t chunks_ = 0;
  PerItem<uint32_t> notes_;
};

}  // namespace hotloop::match
