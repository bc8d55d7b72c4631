#include "lbfgs/elementwise.hpp"
#include "lbfgs/request.hpp"

namespace hotloop::lbfgs {

struct History::State {
  Buffer memory;
  Problems problems;
  double min_curvature;

  // Checks a point and its gradient against the history that a call was made on.
  static const State& check(Call& call, const State* state, const View& x, const View& g) {
    if (state == nullptr) call.fail("this History has been moved from");
    const Problems& problems = state->problems;
    call.reads("x", x)
        .dtype({problems.dtype})
        .shape({problems.count, problems.n})
        .contiguous_rows();
    if (x.device != state->memory.device())
      call.fail("x is on ", x.device, " but the history is on ", state->memory.device());
    call.reads("g", g).dtype({x.dtype}).shape(x.shape).contiguous_rows();
    return *state;
  }
};

History::History(const View& x0, const View& g0, const HistoryOptions& options,
                 const Context& context) {
  Call call("lbfgs.History");
  check_start(call, x0, options.history).contiguous_rows();
  call.reads("g0", g0).dtype({x0.dtype}).shape(x0.shape).contiguous_rows();
  if (!(options.min_curvature >= 0))
    call.fail("min_curvature must be 0 or more, got ", options.min_curvature);
  const auto lay_out = [&](Arena& arena) {
    return Problems(arena, x0, options.history, Step::vectors);
  };
  Arena sizer;
  lay_out(sizer);
  Buffer memory(x0.device, sizer.bytes());
  call.run(context, ZeroFill{memory.data(), memory.bytes(), x0.shape[1] <= most_padded_variables});
  Arena arena(memory.data());
  state_ = std::make_shared<State>(State{std::move(memory), lay_out(arena), options.min_curvature});
  reset(x0, g0, std::nullopt, context);
}

void History::step(const View& x, const View& g, const MutableView& d, const Context& context) {
  Call call("lbfgs.History.step");
  const State& state = State::check(call, state_.get(), x, g);
  call.writes("d", d).dtype({x.dtype}).shape(x.shape).contiguous_rows();
  call.keep_for_graph(context, state_);
  call.run(context,
           Step{state.problems, table_of(x), table_of(g), table_of(d), state.min_curvature});
}

void History::reset(const View& x, const View& g, const std::optional<View>& mask,
                    const Context& context) {
  Call call("lbfgs.History.reset");
  const Problems& problems = State::check(call, state_.get(), x, g).problems;
  if (mask) call.reads("mask", *mask).dtype({DType::boolean}).shape({problems.count});
  call.keep_for_graph(context, state_);
  call.run(context, Reset{extent_of(problems), problems, table_of(x), table_of(g),
                          mask ? table_of(*mask) : detail::Table{}});
}

}  // namespace hotloop::lbfgs
