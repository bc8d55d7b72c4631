// A depth-first spanning tree of each live island, from which outages' islands are read.
//
// A bus's place is its position in the search, so every subtree is one range of places. A branch
// that is not in a tree is a chord. A tree's branch is a bridge, whose loss alone splits the
// island, if no chord leaves the subtree below it: Tarjan, "A note on finding the bridges of a
// graph" (1974).
//
//     0 -- 1 -- 2 -- 3       The chord 1 - 3 covers the branches 1 - 2 and 2 - 3. The other two
//          |\........|       are bridges, with the places [1, 5) and [4, 5) below them.
//          4
#pragma once

#include "grid/model/network.hpp"

namespace hotloop::grid {

struct Forest {
  /// Each tree's root is its island's first reference bus.
  explicit Forest(const HostNetwork& network);

  struct Node {
    int32_t bus;
    int32_t root;                  ///< The place of its tree's.
    int32_t end;                   ///< Of its subtree's places.
    bool hangs_by_bridge = false;  ///< A root does too, in that no chord leaves its subtree.
  };

  struct Chord {
    int32_t upper;  ///< The places that it joins.
    int32_t lower;
    int32_t branch;
  };

  std::vector<Node> nodes;        ///< By place.
  std::vector<int32_t> place_of;  ///< By bus; none if it is dead.
  std::vector<int32_t> below;     ///< By branch: a tree's child's place, or none.
  std::vector<Chord> chords;

  /// A flat start for Newton's method, but for the phase shifts on the way down from the root. A
  /// truly flat one does not converge behind a transformer that shifts by 150 degrees.
  std::vector<Phasor> flat_start;
};

}  // namespace hotloop::grid
