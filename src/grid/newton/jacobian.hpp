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

/// A bus's rows.
struct BusRows {
  /// A load's complex equation is multiplied by this, which does not change Newton's step. It turns
  /// the bus's own block diagonal, whose pivots would otherwise vanish where lines are resistive.
  Phasor turn;
  double rounding;  ///< The mismatch that rounding its neighbours' voltages may leave.
  int32_t first_unknown;
  int32_t unknowns;
  int32_t first_value;
  int32_t length;  ///< Of each row.
};

template <template <class> class Array>
struct BasicJacobian {
  int32_t size = 0;
  int32_t entries = 0;
  Array<BusRows> rows = {};  ///< [buses]
  /// For each end: its neighbour's unknowns, or 0 if it is not the last end that leads there.
  Array<std::uint8_t> columns_after = {};
};

using Jacobian = BasicJacobian<Pointer>;

struct HostJacobian : BasicJacobian<Owned> {
  /// `frees_generators` says that a PV or reference bus may become a load bus.
  HostJacobian(const HostNetwork& network, bool frees_generators);

  sparse::Plan analyze(const HostNetwork& network) const;
};

}  // namespace hotloop::grid
