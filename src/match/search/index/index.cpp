#include "match/search/index/index.hpp"

#include <numeric>

#include "match/map_call.hpp"

namespace hotloop::match {
namespace {

constexpr const char* search_operation = "match.Index.search";
// With more channels, the sums in a fixed order could miss the stated accuracy.
constexpr int64_t most_width = int64_t{1} << 18;

Vectors vectors_of(const Argument& argument) {
  check_reals(argument);
  const View& view = argument.view;
  return {rows_of(view), view.shape.first(view.rank() - 1).product(), view.shape.back(),
          view.strides.back(), view.dtype};
}

// Steps of the golden section spread any number of first slots evenly over the ids.
int64_t shuffle_for(int64_t size) {
  auto step = static_cast<int64_t>(static_cast<double>(size) * 0.6180339887498949);
  while (size > 1 && std::gcd(step, size) != 1) ++step;
  return step;
}

void require_device(const Call& call, const char* name, Device device) {
  if (call.device() != device)
    call.fail(name, " is on ", call.device(), ", but the index is on ", device);
}

IndexSearch check_search(Call& call, const Bank& bank, Device device, const View& queries,
                         const Neighbours& out, const SearchOptions& options) {
  const Vectors vectors =
      vectors_of(call.reads("queries", queries).rank(1, max_rank, "[..., width]"));
  require_device(call, "queries", device);
  if (vectors.width != bank.width)
    call.fail("queries must have the index's width, ", bank.width, ", got shape ", queries.shape);
  const Argument& scores =
      call.writes("scores", out.scores).dtype({DType::float32}).rank(queries.rank(), "[..., k]");
  const int64_t k = out.scores.shape.back();
  if (k < 1 || k > most_neighbours) call.fail("k must be from 1 to ", most_neighbours, ", got ", k);
  Dims shape = queries.shape.first(queries.rank() - 1);
  shape.push_back(k);
  scores.shape(shape);
  call.writes("ids", out.ids).dtype({DType::int64}).shape(shape);
  IndexSearch job{bank, vectors, static_cast<int32_t>(k), elements_of(out.scores),
                  elements_of(out.ids)};
  if (options.allowed) {
    call.reads("allowed", *options.allowed).dtype({DType::boolean}).shape({bank.size});
    job.allowed = SpacedSource(*options.allowed);
  }
  return job;
}

}  // namespace

template <class Backend>
void run(const Backend& backend, const Unshuffle& job, Arena& arena) {
  if (!arena.sizing()) each(backend, int64_t{job.bank.size} * job.bank.width, job);
}

struct Index::State {
  Bank bank;
  Device device;
  Buffer memory = {};
  Buffer halves = {};
};

Index::Index(const View& vectors, Metric metric, const Context& context) {
  Call call("match.Index");
  const Vectors given = vectors_of(call.reads("vectors", vectors).rank(2, "[vectors, width]"));
  if (metric == Metric::mean_dot) call.fail("metric must be l2, dot or cosine");
  if (given.count > most_positions || given.width < 1 || given.width > most_width)
    call.fail("there may be up to 2^30 vectors, of a width from 1 to 2^18, got shape ",
              vectors.shape);
  call.refuse_capture(context.stream);

  const auto size = static_cast<int32_t>(given.count);
  const Bank bank{metric, size, static_cast<int32_t>(given.width),
                  round_up(max_of(size, 1), slot_group), shuffle_for(size)};
  const auto state =
      call.on_heap([&] { return std::make_shared<State>(State{bank, call.device()}); });
  const Build job{given, &state->bank, &state->halves};
  state->memory = Buffer(call.device(), call.workspace_bytes(job));
  call.run({.stream = context.stream, .workspace = state->memory.workspace()}, job);
  state_ = state;
}

void Index::search(const View& queries, const Neighbours& out, const SearchOptions& options,
                   const Context& context) const {
  Call call(search_operation);
  const IndexSearch job = check_search(call, state_->bank, device(), queries, out, options);
  call.keep_for_graph(context, state_);
  call.run(context, job);
}

std::size_t Index::search_workspace(const View& queries, const Neighbours& out,
                                    const SearchOptions& options) const {
  Call call(search_operation);
  return call.workspace_bytes(check_search(call, state_->bank, device(), queries, out, options));
}

void Index::copy_vectors(const MutableView& out, const Context& context) const {
  Call call("match.Index.copy_vectors");
  call.writes("out", out).dtype({DType::float32}).shape({size(), width()});
  require_device(call, "out", device());
  call.keep_for_graph(context, state_);
  call.run(context, Unshuffle{state_->bank, elements_of(out)});
}

std::int64_t Index::size() const { return state_->bank.size; }
std::int64_t Index::width() const { return state_->bank.width; }
Metric Index::metric() const { return state_->bank.metric; }
Device Index::device() const { return state_->device; }

}  // namespace hotloop::match
