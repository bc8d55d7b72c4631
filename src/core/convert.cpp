#include "core/convert.hpp"

#include "core/call.hpp"
#include "core/each.hpp"

namespace hotloop {

// Bound by memory, so it needs no copy for each instruction set.
template <class Backend>
void run(const Backend& backend, const Conversion& job, Arena& arena) {
  if (!arena.sizing()) each(backend, job.count, job);
}

void convert(const View& from, const MutableView& to, const Context& context) {
  Call call("convert");
  call.reads("from", from);
  call.writes("to", to).shape(from.shape);
  if (!can_convert(from.dtype, to.dtype))
    call.fail<TypeError>(from.dtype, " cannot become ", to.dtype);
  call.run(context,
           Conversion{elements_of(from), elements_of(to), from.size(), from.dtype, to.dtype});
}

}  // namespace hotloop
