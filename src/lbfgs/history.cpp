#include "hotloop/lbfgs.hpp"
#include "lbfgs/problems.hpp"

namespace hotloop::lbfgs {
namespace {

void check_point(Call& call, const View& x, const View& g, Device device, DType dtype,
                 const Dims& shape) {
  call.reads("x", x).dtype({dtype}).shape(shape).contiguous_rows();
  if (x.device != device) call.fail("x is on ", x.device, " but the history is on ", device);
  call.reads("g", g).dtype({dtype}).shape(shape).contiguous_rows();
}

Problems lay_out(const Call& call, const Buffer& memory, const View& x, int history) {
  if (memory.data() == nullptr && x.shape[0] > 0) call.fail("this History has been moved from");
  Arena arena(memory.data());
  return {arena, x.dtype, x.shape, history, Previous::vectors};
}

}  // namespace

History::History(const View& x0, const View& g0, const HistoryOptions& options,
                 const Context& context)
    : device_(x0.device), dtype_(x0.dtype), shape_(x0.shape), options_(options) {
  Call call("lbfgs.History");
  check_start(call, x0, options.history).contiguous_rows();
  call.reads("g0", g0).dtype({dtype_}).shape(shape_).contiguous_rows();
  if (!(options.min_curvature >= 0)) {
    call.fail("min_curvature must be 0 or more, got ", options.min_curvature);
  }
  Arena sizer;
  [[maybe_unused]] const Problems sized(sizer, dtype_, shape_, options.history, Previous::vectors);
  memory_ = Buffer(device_, sizer.bytes());
  reset(x0, g0, std::nullopt, context);
}

void History::step(const View& x, const View& g, const MutableView& d, const Context& context) {
  Call call("lbfgs.History.step");
  check_point(call, x, g, device_, dtype_, shape_);
  call.writes("d", d).dtype({dtype_}).shape(shape_).contiguous_rows();
  call.run(context, Step{lay_out(call, memory_, x, options_.history), rows_of(x), rows_of(g),
                         rows_of(d), options_.min_curvature});
}

void History::reset(const View& x, const View& g, const std::optional<View>& mask,
                    const Context& context) {
  Call call("lbfgs.History.reset");
  check_point(call, x, g, device_, dtype_, shape_);
  if (mask) call.reads("mask", *mask).dtype({DType::boolean}).shape({shape_[0]});
  call.run(context, Reset{lay_out(call, memory_, x, options_.history), rows_of(x), rows_of(g),
                          mask ? elements_of(*mask) : Source{}});
}

}  // namespace hotloop::lbfgs
