// aggregate is a ScatterAdd into zeros. So is its gradient for the source, with the two ends of
// each edge swapped, and that for the weights is a dot product for each edge.
#include "core/call.hpp"
#include "rows/graph/passes.hpp"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop::rows {
namespace {

constexpr ScatterSites sites{{"rows.aggregate", "index", "rows"},
                             {"rows.aggregate", "source_ids", "rows of source"}};

// What both directions are given.
struct Edges {
  Lookup targets;
  Lookup senders;
  TypedSource source;
  int64_t dim;
  int64_t heads = 1;
  TypedSource weights = {};  ///< [edges, heads]
  Reduce reduce = Reduce::sum;
  SpacedSink counts = {};

  bool is_extreme() const { return reduce >= Reduce::max; }

  ScatterAdd job(const Call& call, Scattering input, const TypedSink& out) const {
    if (heads == 1) input.weights = weights;
    ScatterAdd job{input, {terms_of(call, input, dim), out, dim, Ending::store}};
    if (heads > 1) job.result.heads = {weights.spaced(), weights, dim / heads};
    job.clears = !input.is_identity() || input.count == 0;
    return job;
  }
};

template <class Void>
Typed<Void> by_edges(const BasicView<Void>& weights) {
  return {{weights.data, Layout(weights, 1)}, weights.dtype};
}

Edges check_edges(Call& call, const View& source, const View& index, const Argument& out,
                  const AggregateOptions& options) {
  const int64_t dim = source.shape[1], edges = index.size();
  out.dtype({source.dtype})
      .rank(2, "[size, dim]")
      .shape({out.view.shape[0], dim})
      .contiguous_rows();
  Edges found{
      {Indices(index), out.view.shape[0], {}}, {{}, source.shape[0], {}}, TypedSource(source), dim};
  found.reduce = options.reduce;
  if (options.source_ids) {
    call.reads("source_ids", *options.source_ids).indices().shape(index.shape);
    found.senders.ids = Indices(*options.source_ids);
  } else if (source.shape[0] != edges) {
    call.fail("without source_ids, source must have a row for each of the ", edges, " edges, got ",
              source.shape[0]);
  }
  const DType real = working_type(source.dtype, source.dtype);
  if (const auto& weights = options.weights) {
    const Argument& given = call.reads("weights", *weights).dtype({source.dtype, real});
    given.rank(1, 2, "[edges] or [edges, heads]");
    if (weights->rank() == 2) found.heads = given.contiguous_rows().view.shape[1];
    given.shape(weights->rank() == 2 ? Dims{edges, found.heads} : index.shape);
    if (found.heads == 0 || dim % found.heads != 0)
      call.fail("weights have ", found.heads, " heads, which must divide the source's width ", dim);
    found.weights = by_edges(*weights);
  }
  if (const auto& counts = options.counts) {
    if (options.reduce == Reduce::sum) call.fail("counts do not go with a sum");
    (out.written ? call.writes("counts", *counts) : call.reads("counts", *counts))
        .dtype({real})
        .shape({out.view.shape[0], found.is_extreme() ? dim : 1})
        .contiguous_rows();
    found.counts = SpacedSink(*counts);
  }
  return found;
}

void check_start(Call& call, const View& source, const View& index) {
  require_real(call.reads("source", source)).rank(2, "[rows, dim]").contiguous_rows();
  call.reads("index", index).indices().rank(1, "[edges]");
}

ScatterAdd check(Call& call, const View& source, const View& index, const MutableView& out,
                 const AggregateOptions& options) {
  check_start(call, source, index);
  const Edges edges = check_edges(call, source, index, call.writes("out", out), options);
  ScatterAdd job = edges.job(call,
                             {.lookup = edges.targets,
                              .count = index.size(),
                              .source = edges.source,
                              .source_rows = source.shape[0],
                              .picks = edges.senders.ids,
                              .bad_pick = BadPick::spoils,
                              .sites = &sites},
                             TypedSink(out));
  job.result.reduce = options.reduce;
  job.result.counts = edges.counts;
  return job;
}

struct AggregateBackward {
  const Call& call;
  Edges edges;
  TypedSource out;
  TypedSource upstream;
  std::optional<TypedSink> for_source = {};
  std::optional<TypedSink> for_weights = {};
};

template <class Real, class Backend>
TypedSource share_out(const Backend& backend, const AggregateBackward& job, Arena& arena) {
  const Edges& edges = job.edges;
  const int64_t size = edges.targets.table_rows, width = edges.dim * (edges.is_extreme() ? 2 : 1);
  Real* const shares = arena.take<Real>(size * width);
  if (!arena.sizing()) {
    each(backend, size * edges.dim,
         ShareOut<Real>{job.upstream,
                        {edges.counts.data, edges.counts.stride},
                        edges.is_extreme() ? job.out : TypedSource(),
                        edges.dim,
                        shares});
  }
  return TypedSource(View(shares, {size, width}));
}

template <class Backend>
void run(const Backend& backend, const AggregateBackward& job, Arena& arena) {
  const Edges& edges = job.edges;
  const int64_t count = edges.targets.count();
  TypedSource upstream = job.upstream;
  if (edges.reduce != Reduce::sum) {
    upstream = edges.source.dtype == DType::float64 ? share_out<double>(backend, job, arena)
                                                    : share_out<float>(backend, job, arena);
  }
  if (job.for_source) {
    const Scattering input{.lookup = edges.senders,
                           .count = count,
                           .source = upstream,
                           .source_rows = edges.targets.table_rows,
                           .picks = edges.targets.ids,
                           .bad_pick = BadPick::empty};
    ScatterAdd swapped = edges.job(job.call, input, *job.for_source);
    if (edges.is_extreme()) swapped.result.own = edges.source;
    run(backend, swapped, arena);
  }
  if (job.for_weights) {
    const int64_t width = edges.dim / edges.heads;
    const ListEdgePairs lister{edges.targets, edges.senders, edges.source.spaced(),
                               upstream.spaced(), width};
    const Dots dots{count,
                    edges.heads,
                    {edges.source, width},
                    {upstream, width},
                    *job.for_weights,
                    edges.is_extreme() ? edges.weights : TypedSource()};
    list_and_multiply(backend, lister, dots, arena);
  }
}

AggregateBackward check(Call& call, const View& source, const View& index, const View& out,
                        const View& upstream, const AggregateGradients& gradients,
                        const AggregateOptions& options) {
  check_start(call, source, index);
  const Edges edges = check_edges(call, source, index, call.reads("out", out), options);
  call.reads("upstream", upstream).dtype({source.dtype}).shape(out.shape).contiguous_rows();
  if (options.reduce != Reduce::sum && !options.counts)
    call.fail("the gradient needs the counts that aggregate wrote");
  AggregateBackward job{call, edges, TypedSource(out), TypedSource(upstream)};
  if (const auto& to = gradients.source) {
    call.writes("the source's gradient", *to)
        .dtype({source.dtype})
        .shape(source.shape)
        .contiguous_rows();
    job.for_source = TypedSink(*to);
  }
  if (const auto& to = gradients.weights) {
    if (!options.weights) call.fail("there are no weights to take the gradient for");
    const Argument& given = require_real(call.writes("the weights' gradient", *to));
    given.shape(options.weights->shape);
    if (to->rank() == 2) given.contiguous_rows();
    job.for_weights = by_edges(*to);
  }
  return job;
}

constexpr const char* backward_name = "rows.aggregate_backward";

}  // namespace

void aggregate(const View& source, const View& index, const MutableView& out,
               const AggregateOptions& options, const Context& context) {
  Call call(sites.ids.operation);
  call.run(context, check(call, source, index, out, options));
}

std::size_t aggregate_workspace(const View& source, const View& index, const MutableView& out,
                                const AggregateOptions& options) {
  Call call(sites.ids.operation);
  return call.workspace_bytes(check(call, source, index, out, options));
}

void aggregate_backward(const View& source, const View& index, const View& out,
                        const View& upstream, const AggregateGradients& gradients,
                        const AggregateOptions& options, const Context& context) {
  Call call(backward_name);
  call.run(context, check(call, source, index, out, upstream, gradients, options));
}

std::size_t aggregate_backward_workspace(const View& source, const View& index, const View& out,
                                         const View& upstream, const AggregateGradients& gradients,
                                         const AggregateOptions& options) {
  Call call(backward_name);
  return call.workspace_bytes(check(call, source, index, out, upstream, gradients, options));
}

}  // namespace hotloop::rows
