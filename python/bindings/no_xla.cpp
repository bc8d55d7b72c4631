// Stands in for xla.cpp in a build that did not find jaxlib's headers.
#include "bindings.hpp"

namespace hotloop::python {

void throw_deferred_fault() {}
void bind_xla(nb::module_&) {}

}  // namespace hotloop::python
