// The fronts of the operations on many tables.
#include "rows/bag/backward.hpp"
#include "rows/bag/bag.hpp"
#include "rows/dots/dots.hpp"
#include "rows/tables/catalog.hpp"

namespace hotloop::rows {
namespace {

// A GPU keeps the limit of the first bad id that it meets, which may be in another table.
[[noreturn]] void throw_bad_id(const FaultSite& site, int64_t position, int64_t value) {
  throw IndexError(text(site.operation, ": ids[", position, "] is ", value,
                        ", out of range for its feature's table"));
}

constexpr BagSites bag_sites("rows.bag_tables", "ids", throw_bad_id);
constexpr BagSites weights_sites("rows.weights_gradient");
constexpr BagSites update_sites("rows.update_tables", "ids", throw_bad_id);

Bags check_ids(Call& call, const BagSites& sites, const View& ids, const View& offsets,
               const TablesOptions& options) {
  call.reads("ids", ids).indices();
  if (options.bags.winners) call.fail("winners go only with bag");
  return check_bags(call, sites, ids, offsets, options.bags);
}

struct BagTables {
  Catalog<const void> catalog;
  Bag bag;
};

template <class Backend>
void run(const Backend& backend, const BagTables& job, Arena& arena) {
  Bag bag = job.bag;
  job.catalog.send(backend, bag.bags, arena);
  run(backend, bag, arena);
}

BagTables check(Call& call, std::span<const View> tables, const View& ids, const View& offsets,
                const MutableView& out, const TablesOptions& options) {
  Bags bags = check_ids(call, bag_sites, ids, offsets, options);
  const Argument& output = call.writes("out", out);
  const Catalog catalog(call, tables, options.features);
  catalog.check_layout(bags, output);
  return {catalog, {bags, TypedSink(out)}};
}

struct WeightsGradient {
  Catalog<const void> catalog;
  Bags bags;
  TypedSource upstream;
  TypedSink out;
};

template <class Backend>
void run(const Backend& backend, const WeightsGradient& job, Arena& arena) {
  Bags bags = job.bags;
  job.catalog.send(backend, bags, arena);
  multiply_bags(backend, bags, job.upstream, job.out, arena);
}

WeightsGradient check(Call& call, std::span<const View> tables, const View& ids,
                      const View& offsets, const View& upstream, const MutableView& gradient,
                      const TablesOptions& options) {
  Bags bags = check_ids(call, weights_sites, ids, offsets, options);
  if (bags.mode != Mode::sum) call.fail("weights go only with mode sum");
  const Argument& above = call.reads("upstream", upstream);
  require_real(call.writes("gradient", gradient)).shape(ids.shape);
  const Catalog catalog(call, tables, options.features);
  catalog.check_layout(bags, above);
  return {catalog, bags, TypedSource(upstream), {elements_of(gradient), gradient.dtype}};
}

struct UpdateTables {
  Catalog<void> catalog;
  Bags bags;
  TypedSource upstream;
  SetPace pace;
  Update update;
};

template <class Backend>
void run(const Backend& backend, const UpdateTables& job, Arena& arena) {
  Bags bags = job.bags;
  SetPace pace = job.pace;
  Update update = job.update;
  const auto sent = job.catalog.send(backend, bags, arena);
  update.tables = sent.tables;
  update.pace = pace.pace = sent.pace;
  if (!arena.sizing()) {
    if constexpr (std::is_same_v<Backend, Cuda>) {
      each(backend, bags.offsets.count,
           StopAtBadOffsets{bags.offsets, {backend, bags.site_of_offsets()}, pace.pace});
    } else {
      bags.check(backend.threads);
    }
    each(backend, 1, pace);
  }
  sort_bags(backend, bags, job.upstream, true, update.list, arena);
  run(backend, update, arena);
}

Rule check_rule(const Call& call, const UpdateOptions& options) {
  const auto require = [&](bool holds, const char* words, double value) {
    if (!holds) call.fail(words, ", got ", value);
  };
  const double lr = options.lr.value, scale = options.grad_scale.value;
  require(options.lr.array || (lr >= 0 && is_finite(lr)), "lr must be finite, and 0 or more", lr);
  require(options.grad_scale.array || scale > 0, "grad_scale must be above 0", scale);
  require(options.eps >= 1e-37 && is_finite(options.eps), "eps must be finite, and at least 1e-37",
          options.eps);
  for (const double beta : {options.beta1, options.beta2})
    require(beta >= 0 && beta < 1, "each of the betas must be at least 0, and below 1", beta);
  return {options.optimizer, options.eps, options.beta1, options.beta2};
}

UpdateTables check(Call& call, std::span<const MutableView> tables,
                   std::span<const MutableView> states, const MutableView& step, const View& ids,
                   const View& offsets, const View& upstream, const UpdateOptions& options) {
  Bags bags = check_ids(call, update_sites, ids, offsets, options.lookup);
  const Argument& above = call.reads("upstream", upstream);
  call.writes("step", step).dtype({DType::int64}).shape({});
  const Rule rule = check_rule(call, options);
  const SetPace pace{rule, check_number(call, "lr", options.lr),
                     check_number(call, "grad_scale", options.grad_scale), options.seed,
                     static_cast<int64_t*>(step.data)};
  const Catalog catalog(call, tables, options.lookup.features, states, rule);
  catalog.check_layout(bags, above);
  if (bags.format.dtype == DType::float64) {
    above.dtype({DType::float64});
  } else {
    above.dtype({DType::float32, DType::float16, DType::bfloat16});
  }
  const TypedSource rows(upstream);
  return {catalog,
          bags,
          rows,
          pace,
          {terms_of(call, bags, rows, catalog.rows()), bags.format, rule, catalog.table_count(),
           catalog.has_one_width()}};
}

struct Initialize {
  InitializeTable pass;
  int64_t elements;
};

template <class Backend>
void run(const Backend& backend, const Initialize& job, Arena& arena) {
  if (!arena.sizing()) each(backend, job.elements, job.pass);
}

}  // namespace

void bag_tables(std::span<const View> tables, const View& ids, const View& offsets,
                const MutableView& out, const TablesOptions& options, const Context& context) {
  Call call(bag_sites.ids.operation);
  call.run(context, check(call, tables, ids, offsets, out, options));
}

std::size_t bag_tables_workspace(std::span<const View> tables, const View& ids, const View& offsets,
                                 const MutableView& out, const TablesOptions& options) {
  Call call(bag_sites.ids.operation);
  return call.workspace_bytes(check(call, tables, ids, offsets, out, options));
}

void weights_gradient(std::span<const View> tables, const View& ids, const View& offsets,
                      const View& upstream, const MutableView& gradient,
                      const TablesOptions& options, const Context& context) {
  Call call(weights_sites.ids.operation);
  call.run(context, check(call, tables, ids, offsets, upstream, gradient, options));
}

std::size_t weights_gradient_workspace(std::span<const View> tables, const View& ids,
                                       const View& offsets, const View& upstream,
                                       const MutableView& gradient, const TablesOptions& options) {
  Call call(weights_sites.ids.operation);
  return call.workspace_bytes(check(call, tables, ids, offsets, upstream, gradient, options));
}

void update_tables(std::span<const MutableView> tables, std::span<const MutableView> states,
                   const MutableView& step, const View& ids, const View& offsets,
                   const View& upstream, const UpdateOptions& options, const Context& context) {
  Call call(update_sites.ids.operation);
  call.run(context, check(call, tables, states, step, ids, offsets, upstream, options));
}

std::size_t update_tables_workspace(std::span<const MutableView> tables,
                                    std::span<const MutableView> states, const MutableView& step,
                                    const View& ids, const View& offsets, const View& upstream,
                                    const UpdateOptions& options) {
  Call call(update_sites.ids.operation);
  return call.workspace_bytes(check(call, tables, states, step, ids, offsets, upstream, options));
}

void initialize_table(const MutableView& table, uint64_t seed, int64_t number,
                      const Context& context) {
  Call call("rows.initialize_table");
  require_real(call.writes("table", table)).rank(2, "[rows, dim]").contiguous_rows();
  const auto bound = static_cast<float>(1 / std::sqrt(max_of<int64_t>(table.shape[0], 1)));
  const InitializeTable pass{TypedSink(table), table.shape[1], scramble(scramble(~seed) + number),
                             bound};
  call.run(context, Initialize{pass, table.size()});
}

}  // namespace hotloop::rows
