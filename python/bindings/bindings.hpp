// What the binding files share. The typed Python package has a Call view the caller's arrays and
// allocate the outputs; a binding only has that Call run the library.
#pragma once

#include "keywords.hpp"

namespace hotloop::python {

void bind_array(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_loss(nb::module_& module);
void bind_head(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_lbfgs(nb::module_& module);
void bind_fit(nb::module_& module);
void bind_match(nb::module_& module);
void bind_grid(nb::module_& module);
void bind_xla(nb::module_& module);

/// Throws, once, for a bad value that a call under XLA met on the CPU and could not raise.
void throw_deferred_fault();

}  // namespace hotloop::python
