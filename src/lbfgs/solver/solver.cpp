// The host's side of Solver, and of minimize, which runs the same jobs in a workspace.
#include <algorithm>

#include "core/overlap.hpp"
#include "lbfgs/elementwise.hpp"
#include "lbfgs/request.hpp"

namespace hotloop::lbfgs {

Search::Search(Arena& arena, const View& x0, const detail::Settings& settings)
    : settings(settings),
      lower(settings.features.bounded ? always : -1),
      upper(settings.features.bounded ? always + 1 : -1),
      scale(settings.features.scaled ? max_of<int>(upper + 1, always) : -1),
      curvature(settings.features.verified ? std::max<int>({upper + 1, scale + 1, always}) : -1),
      unit(settings.features.verified ? curvature + 1 : -1),
      problems(arena, x0, settings.history,
               std::max<int>({upper + 1, scale + 1, unit + 1, always})),
      progress(arena.take<char>(problems.count * (x0.dtype == DType::float32
                                                      ? sizeof(detail::Progress<float>)
                                                      : sizeof(detail::Progress<double>)))),
      trials(arena.take<char>(Dims{settings.candidates, x0.size(), size_of(x0.dtype)}.product())),
      sizes(arena.take<int64_t>(settings.features.ragged ? problems.count : 0)),
      unfinished(arena.take<uint64_t>(1)),
      done(arena.take<bool>(1)) {}

namespace {

std::size_t bytes_for(const View& x0, const Request& request) {
  Arena sizer;
  [[maybe_unused]] const Search sized(sizer, x0, request.settings);
  return sizer.bytes();
}

Search begin(const Call& call, const View& x0, const Request& request, void* memory, bool* done,
             const Context& context) {
  Arena arena(memory);
  Search search(arena, x0, request.settings);
  if (done != nullptr) search.done = done;
  call.run(context, ZeroFill{memory, bytes_for(x0, request), x0.shape[1] <= most_padded_variables});
  request.check_inputs(call, search.unfinished, context);
  const uint64_t nothing = 0;
  const bool yes = true;
  copy({&nothing, {}}, {search.unfinished, {}, x0.device}, context.stream);
  copy({&yes, {}}, {search.done, {}, x0.device}, context.stream);
  call.run(context, Start{extent_of(search.problems), search, request.inputs, {}, true});
  return search;
}

View trials_of(const Search& search, Device device) {
  const Problems& problems = search.problems;
  const Dims shape = search.settings.features.line_search == LineSearch::parallel
                         ? Dims{search.settings.candidates, problems.count, problems.n}
                         : Dims{problems.count, problems.n};
  return {search.trials, problems.dtype, shape, dense_strides(shape), device};
}

void take(const char* operation, const Search& search, Device device, const Evaluation& evaluation,
          const Context& context, const gpu::Owner& owner = {}) {
  Call call(operation);
  const View trials = trials_of(search, device);
  const auto& [f, g] = evaluation;
  const int batch = trials.rank() - 2;
  call.reads("the objective's f", f).dtype({trials.dtype}).shape(trials.shape.first(batch + 1));
  if (f.device != device) call.fail("the objective's f is on ", f.device, " but x is on ", device);
  call.reads("the objective's g", g).dtype({trials.dtype}).shape(trials.shape).contiguous_rows();
  call.keep_for_graph(context, owner);
  call.run(context, Tell{search,
                         {const_cast<void*>(f.data), f.strides[batch], 0},
                         {const_cast<void*>(g.data), g.strides[batch], 1},
                         f.strides[0],
                         g.strides[0]});
}

}  // namespace

struct Solver::State {
  Buffer memory;
  Search search;

  static const State& of(const Call& call, const State* state) {
    if (state == nullptr) call.fail("this Solver has been moved from");
    return *state;
  }

  void check_device(const Call& call, const char* name) const {
    if (call.device() != memory.device())
      call.fail(name, " is on ", call.device(), " but the solver is on ", memory.device());
  }
};

Solver::Solver(const View& x0, const Options& options, const Context& context,
               const std::optional<MutableView>& done) {
  Call call("lbfgs.Solver");
  const Request request(call, x0, options);
  if (done) call.writes("done", *done).dtype({DType::boolean}).shape({});
  call.refuse_capture(context.stream);
  Buffer memory(x0.device, bytes_for(x0, request));
  const Search search = begin(call, x0, request, memory.data(),
                              done ? static_cast<bool*>(done->data) : nullptr, context);
  state_ = std::make_shared<State>(State{std::move(memory), search});
}

View Solver::ask() const {
  const State& state = State::of(Call("lbfgs.Solver.ask"), state_.get());
  return trials_of(state.search, state.memory.device());
}

void Solver::tell(const View& f, const View& g, const Context& context) {
  constexpr const char* operation = "lbfgs.Solver.tell";
  const State& state = State::of(Call(operation), state_.get());
  take(operation, state.search, state.memory.device(), {f, g}, context, state_);
}

void Solver::reset(const View& x0, const std::optional<View>& mask, const Context& context) {
  Call call("lbfgs.Solver.reset");
  const State& state = State::of(call, state_.get());
  const Extent extent = extent_of(state.search.problems);
  call.reads("x0", x0).dtype({extent.dtype}).shape({extent.count, extent.n});
  state.check_device(call, "x0");
  if (may_overlap(x0, ask()) && !same_elements(x0, {state.search.trials, x0.dtype, x0.shape,
                                                    dense_strides(x0.shape), x0.device}))
    call.fail("x0 overlaps the solver's trial points, but is not the first B rows of them");
  if (mask) call.reads("mask", *mask).dtype({DType::boolean}).shape({extent.count});
  Start job{extent, state.search, {}, mask ? table_of(*mask) : detail::Table{}, false};
  job.inputs.x0 = table_of(x0);
  call.keep_for_graph(context, state_);
  call.run(context, job);
}

View Solver::done() const {
  const State& state = State::of(Call("lbfgs.Solver.done"), state_.get());
  return {state.search.done, {}, state.memory.device()};
}

void Solver::result(const Result& result, const Context& context) const {
  Call call("lbfgs.Solver.result");
  const State& state = State::of(call, state_.get());
  const Extent extent = extent_of(state.search.problems);
  const auto outputs = check_result(call, extent.dtype, {extent.count, extent.n}, result);
  state.check_device(call, "x");
  call.keep_for_graph(context, state_);
  call.run(context, Report{extent, state.search, outputs});
}

void minimize(const Function& function, const View& x0, const Result& result,
              const Options& options, const Context& context) {
  Call call("lbfgs.minimize");
  const Request request(call, x0, options);
  const auto outputs = check_result(call, x0.dtype, x0.shape, result);
  call.refuse_capture(context.stream);
  Buffer borrowed;
  void* const memory = call.find_workspace(context, bytes_for(x0, request), borrowed);
  const Search search = begin(call, x0, request, memory, nullptr, context);
  for (bool done = x0.shape[0] == 0; !done;) {
    take(call.operation(), search, x0.device, function(trials_of(search, x0.device)), context);
    copy({search.done, {}, x0.device}, {&done, {}}, context.stream);
  }
  call.run(context, Report{extent_of(search.problems), search, outputs});
}

std::size_t minimize_workspace(const View& x0, const Result& result, const Options& options) {
  Call call("lbfgs.minimize");
  const Request request(call, x0, options);
  check_result(call, x0.dtype, x0.shape, result);
  return bytes_for(x0, request);
}

}  // namespace hotloop::lbfgs
