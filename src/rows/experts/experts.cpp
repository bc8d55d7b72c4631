#include "rows/experts/experts.hpp"

#include "core/call.hpp"
#include "rows/bag/bag.hpp"
#include "rows/dots/dots.hpp"

namespace hotloop::rows {
namespace {

constexpr FaultSite dispatch_site{"rows.dispatch", "experts", "experts"};
constexpr BagSites combine_sites("rows.combine", "places");
constexpr const char* gates_name = "rows.gates_gradient";

struct Dispatch {
  PlaceSlots placing;
  Spread spread;
};

template <class Backend>
void run(const Backend& backend, const Dispatch& job, Arena& arena) {
  PlaceSlots placing = job.placing;
  const Lookup& experts = placing.experts;
  SortBuffers sorted = take_sort_buffers(backend, arena, experts.count());
  if (arena.sizing()) return;
  if constexpr (!std::is_same_v<Backend, Cuda>)
    experts.check(backend.threads, dispatch_site, 0, experts.count());
  const Packing& packing = placing.sorted.packing;
  each(backend, experts.count(),
       ListSlots{experts, packing, {backend, dispatch_site}, sorted.words});
  sort(backend, sorted, packing.key_bits);
  placing.sorted.entries = sorted.words;
  each(backend, placing.items(), placing);
  run(backend, job.spread, arena);
}

struct GatesGradient {
  Bags bags;
  TypedSource upstream;
  TypedSink out;
};

template <class Backend>
void run(const Backend& backend, const GatesGradient& job, Arena& arena) {
  multiply_bags(backend, job.bags, job.upstream, job.out, arena);
}

void check_places(const Argument& places) {
  places.dtype({DType::int64}).rank(2, "[tokens, k]").dense();
}

TypedSource check_gates(Call& call, const std::optional<View>& gates, const View& places) {
  const TypedSource checked = check_weights(call, gates, places, "gates");
  if (gates) Argument{call.operation(), "gates", *gates}.dense();
  return checked;
}

// `places` has been checked.
Spread check_spread(Call& call, const View& tokens, const View& places, const MutableView& rows) {
  Argument{call.operation(), "tokens", tokens}
      .rank(2, "[tokens, dim]")
      .shape({places.shape[0], tokens.shape[1]})
      .contiguous_rows();
  call.writes("rows", rows)
      .dtype({tokens.dtype})
      .shape({places.size(), tokens.shape[1]})
      .contiguous_rows();
  return {TypedSource(tokens),
          places.shape[0],
          places.shape[1],
          tokens.shape[1],
          static_cast<const int64_t*>(places.data),
          {},
          TypedSink(rows)};
}

Dispatch check_dispatch(Call& call, const View& tokens, const View& experts,
                        const Dispatched& sent) {
  call.reads("tokens", tokens);
  call.reads("experts", experts).indices().rank(2, "[tokens, k]");
  call.writes("offsets", sent.offsets).indices().rank(1, "[experts + 1]");
  const int64_t count = sent.offsets.size() - 1, slots = experts.size();
  if (count < 0) call.fail("offsets must have one entry more than there are experts, got none");
  const bool is_wide = sent.offsets.dtype == DType::int64;
  if (!is_wide && slots > largest<int32_t>)
    call.fail<TypeError>("offsets must be int64 for ", slots, " slots");
  check_places(call.writes("places", sent.places).shape(experts.shape));
  const PlaceSlots placing{{Indices(experts), count, {}},
                           {nullptr, slots, check_packing(call, count, 1, slots)},
                           SpacedSink(sent.offsets),
                           is_wide,
                           static_cast<int64_t*>(sent.places.data)};
  return {placing, check_spread(call, tokens, sent.places, sent.rows)};
}

// A token's slots are a bag.
Bags check_outputs(Call& call, const View& outputs, const View& places) {
  require_real(call.reads("outputs", outputs)).rank(2, "[rows, dim]").contiguous_rows();
  check_places(call.reads("places", places));
  const Offsets offsets(places.shape[0], places.shape[1]);
  Bags bags{Indices(places), {}, offsets, {}, Mode::sum, &combine_sites, {}};
  Argument{call.operation(), "outputs", outputs}.shape({places.size(), outputs.shape[1]});
  bags.use_table(TypedSource(outputs), places.size(), outputs.shape[1]);
  return bags;
}

Bag check_combine(Call& call, const View& outputs, const View& places,
                  const std::optional<View>& gates, const MutableView& out) {
  Bags bags = check_outputs(call, outputs, places);
  bags.weights = check_gates(call, gates, places);
  require_real(call.writes("out", out))
      .shape({places.shape[0], outputs.shape[1]})
      .contiguous_rows();
  return {bags, TypedSink(out)};
}

GatesGradient check_gradient(Call& call, const View& outputs, const View& places,
                             const View& upstream, const MutableView& gradient) {
  const Bags bags = check_outputs(call, outputs, places);
  require_real(call.reads("upstream", upstream))
      .shape({places.shape[0], outputs.shape[1]})
      .contiguous_rows();
  require_real(call.writes("gradient", gradient)).shape(places.shape).dense();
  return {bags, TypedSource(upstream), {elements_of(gradient), gradient.dtype}};
}

}  // namespace

void dispatch(const View& tokens, const View& experts, const Dispatched& sent,
              const Context& context) {
  Call call(dispatch_site.operation);
  call.run(context, check_dispatch(call, tokens, experts, sent));
}

std::size_t dispatch_workspace(const View& tokens, const View& experts, const Dispatched& sent) {
  Call call(dispatch_site.operation);
  return call.workspace_bytes(check_dispatch(call, tokens, experts, sent));
}

void combine(const View& outputs, const View& places, const std::optional<View>& gates,
             const MutableView& out, const Context& context) {
  Call call(combine_sites.ids.operation);
  call.run(context, check_combine(call, outputs, places, gates, out));
}

std::size_t combine_workspace(const View& outputs, const View& places,
                              const std::optional<View>& gates, const MutableView& out) {
  Call call(combine_sites.ids.operation);
  return call.workspace_bytes(check_combine(call, outputs, places, gates, out));
}

void spread(const View& tokens, const View& places, const std::optional<View>& gates,
            const MutableView& rows, const Context& context) {
  Call call("rows.spread");
  const Argument& given = call.reads("tokens", tokens);
  if (gates) require_real(given);
  check_places(call.reads("places", places));
  Spread job = check_spread(call, tokens, places, rows);
  job.gates = check_gates(call, gates, places);
  call.run(context, job);
}

void gates_gradient(const View& outputs, const View& places, const View& upstream,
                    const MutableView& gradient, const Context& context) {
  Call call(gates_name);
  call.run(context, check_gradient(call, outputs, places, upstream, gradient));
}

std::size_t gates_gradient_workspace(const View& outputs, const View& places, const View& upstream,
                                     const MutableView& gradient) {
  Call call(gates_name);
  return call.workspace_bytes(check_gradient(call, outputs, places, upstream, gradient));
}

}  // namespace hotloop::rows
