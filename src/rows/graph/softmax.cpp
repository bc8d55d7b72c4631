// The softmax over each node's edges: reductions by node, with the steps of passes.hpp between.
#include "core/call.hpp"
#include "rows/graph/passes.hpp"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop::rows {
namespace {

constexpr ScatterSites sites{{"rows.segment_softmax", "index", "rows"}, {}};

struct Softmax {
  const Call& call;
  Lookup lookup;
  int64_t heads;
  TypedSource given;
  TypedSink out = {};
  std::optional<TypedSource> upstream = {};  ///< For the backward pass.
};

template <class Real, class Backend>
void run_in(const Backend& backend, const Softmax& job, Arena& arena) {
  using Stage = typename SoftmaxStep<Real>::Stage;
  const int64_t edges = job.lookup.count(), size = job.lookup.table_rows, heads = job.heads;
  Real* const per_edge = arena.take<Real>(edges * heads);
  Real* const per_node = arena.take<Real>(size * heads);
  const auto step = [&](Stage stage) {
    if (arena.sizing()) return;
    take_step(backend,
              SoftmaxStep<Real>{stage, job.lookup, heads, job.given,
                                job.upstream.value_or(TypedSource()), job.out, per_edge, per_node});
  };
  const auto by_node = [&](const TypedSource& rows, Reduce reduce, const ScatterSites* reported) {
    const Scattering input{.lookup = job.lookup,
                           .count = edges,
                           .source = rows,
                           .source_rows = edges,
                           .sites = reported};
    const TypedSink to(MutableView(per_node, {size, heads}));
    return ScatterAdd{input,
                      {terms_of(job.call, input, heads), to, heads, Ending::store, 1, reduce}};
  };
  ScatterAdd sum = by_node(TypedSource(View(per_edge, {edges, heads})), Reduce::sum, nullptr);
  if (job.upstream) {
    step(Stage::multiply);
    run(backend, sum, arena);
    return step(Stage::subtract);
  }
  const auto sorted = scatter_and_reduce(backend, by_node(job.given, Reduce::max, &sites), arena);
  step(Stage::exponentiate);
  if (sorted) {
    sum.result.list.runs = sorted->runs;
    run(backend, sum.result, arena);
  } else {
    run(backend, sum, arena);
  }
  step(Stage::divide);
}

template <class Backend>
void run(const Backend& backend, const Softmax& job, Arena& arena) {
  job.given.dtype == DType::float64 ? run_in<double>(backend, job, arena)
                                    : run_in<float>(backend, job, arena);
}

Softmax check(Call& call, const char* name, const View& scores, const View& index, int64_t size) {
  require_real(call.reads(name, scores)).rank(2, "[edges, heads]").contiguous_rows();
  call.reads("index", index).indices().shape({scores.shape[0]});
  if (size < 0) call.fail("size must be 0 or more, got ", size);
  return {call, {Indices(index), size, {}}, scores.shape[1], TypedSource(scores)};
}

void require_like(const Argument& argument, const View& scores) {
  argument.dtype({scores.dtype}).shape(scores.shape).contiguous_rows();
}

}  // namespace

void segment_softmax(const View& scores, const View& index, int64_t size, const MutableView& out,
                     const Context& context) {
  Call call(sites.ids.operation);
  Softmax job = check(call, "scores", scores, index, size);
  require_like(call.writes("out", out), scores);
  job.out = TypedSink(out);
  call.run(context, job);
}

void segment_softmax_backward(const View& out, const View& index, int64_t size,
                              const View& upstream, const MutableView& gradient,
                              const Context& context) {
  Call call("rows.segment_softmax_backward");
  Softmax job = check(call, "out", out, index, size);
  require_like(call.reads("upstream", upstream), out);
  require_like(call.writes("gradient", gradient), out);
  job.upstream = TypedSource(upstream);
  job.out = TypedSink(gradient);
  call.run(context, job);
}

// The forward pass needs more.
std::size_t segment_softmax_workspace(const View& scores, const View& index, int64_t size) {
  Call call(sites.ids.operation);
  return call.workspace_bytes(check(call, "scores", scores, index, size));
}

}  // namespace hotloop::rows
