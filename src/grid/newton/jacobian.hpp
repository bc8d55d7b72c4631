// The one pattern that every scenario's Jacobian has.
//
// A live bus has an unknown for its angle, and one for its magnitude if any scenario may free that.
// Its equations have the same numbers, so all of its derivatives are in one or two neighbouring
// rows. Each row starts with the bus's own unknowns, and goes on with each neighbour's:
//
//                 own      first neighbour   second
//     real      [ a  m ]     [ a  m ]        [ a ]      a: by the angle
//     reactive  [ a  m ]     [ a  m ]        [ a ]      m: by the logarithm of the magnitude
//
// Where a scenario holds an unknown fixed, its row is that of the identity. So outages, islands and
// reactive limits change only values, and the pivots must all be on the diagonal.
#pragma once

#include "grid/model/network.hpp"
#include "hotloop/sparse.hpp"

namespace hotloop::grid {

/// Where a bus's derivatives by one bus's angle go among a system's values. If there are two
/// columns, each is followed by that by the magnitude.
struct alignas(16) Cells {
  int32_t real;
  int32_t reactive;  ///< None if the bus has only one row.
  int32_t columns;   ///< 0 in a dead island.
};

/// A bus's rows.
struct BusRows {
  /// A load's complex equation is multiplied by this, which does not change Newton's step. It turns
  /// the bus's own block diagonal, whose pivots would otherwise vanish where lines are resistive.
  Phasor turn;
  double rounding;  ///< The mismatch that rounding its neighbours' voltages may leave.
  int32_t first_unknown;
  Cells own;  ///< It has as many rows as columns.
};

template <template <class> class Array>
struct BasicJacobian {
  int32_t size = 0;
  int32_t entries = 0;
  Array<BusRows> rows = {};  ///< [buses]
  Array<Cells> cells = {};   ///< [links]
};

using Jacobian = BasicJacobian<Pointer>;

struct HostJacobian : BasicJacobian<Owned> {
  /// `frees_generators` says that a PV or reference bus may become a load bus.
  HostJacobian(const HostNetwork& network, bool frees_generators);

  sparse::Plan analyze(const HostNetwork& network) const;
};

}  // namespace hotloop::grid
