#include "rows/bag/backward.hpp"

#include "core/call.hpp"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop::rows {
namespace {

constexpr BagSites sites("rows.bag_backward");

struct BagBackward {
  Bags bags;
  TypedSource upstream;
  Reduction result;
};

template <class Lookups>
struct SparseGradient {
  Lookups lookups;  ///< A BagBackward or a ScatterAdd.
  int64_t padding;
  SpacedSink keys;
};

template <class Backend>
SortedTerms scatter_and_reduce(const Backend& backend, const BagBackward& job, Arena& arena) {
  Reduction result = job.result;
  sort_bags(backend, job.bags, job.upstream, false, result.list, arena);
  run(backend, result, arena);
  return result.list;
}

template <class Backend>
void run(const Backend& backend, const BagBackward& job, Arena& arena) {
  scatter_and_reduce(backend, job, arena);
}

template <class Backend, class Lookups>
void run(const Backend& backend, const SparseGradient<Lookups>& job, Arena& arena) {
  const std::optional<SortedTerms> list = scatter_and_reduce(backend, job.lookups, arena);
  if (!list || arena.sizing()) return;
  each(backend, list->runs.count, ListKeys{*list, max_of<int64_t>(job.padding, 0), job.keys});
}

BagBackward check(Call& call, const TypedSink& to, int64_t rows, int64_t dim, const View& ids,
                  const View& offsets, const View& upstream, const BagOptions& options) {
  Bags bags = check_bags(call, sites, ids, offsets, options);
  bags.only = {{}, rows, dim};
  require_real(call.reads("upstream", upstream))
      .shape({bags.offsets.bags(), dim})
      .contiguous_rows();
  if (options.mode == Mode::max) call.fail("the gradient of mode max goes by its winners");
  bags.format.widest = dim;
  const TypedSource rows_above(upstream);
  return {bags, rows_above, {terms_of(call, bags, rows_above, rows), to, dim}};
}

}  // namespace

SortedTerms terms_of(const Call& call, const Bags& bags, const TypedSource& upstream,
                     int64_t rows) {
  const int64_t count = bags.ids.count;
  return {{nullptr, count, check_packing(call, rows, 1, count)},
          rows,
          RowsFormat(upstream, bags.format.widest)};
}

void bag_backward(const MutableView& table, const View& ids, const View& offsets,
                  const View& upstream, const BagOptions& options, const Context& context) {
  Call call(sites.ids.operation);
  const Table<void> to = check_table(call, table, ids, options.ids);
  require_real({call.operation(), "table", table});
  call.run(context, check(call, to.rows, table.shape[0], to.dim, ids, offsets, upstream, options));
}

void sparse_gradient(const MutableView& keys, const MutableView& values, int64_t table_rows,
                     const View& ids, const std::optional<View>& offsets, const View& upstream,
                     const BagOptions& options, const Context& context) {
  Call call("rows.sparse_gradient");
  const Table<void> to = check_table(call, values, ids, options.ids);
  require_real({call.operation(), "values", values}).shape({ids.size(), to.dim});
  call.writes("keys", keys).dtype({DType::int64}).shape({ids.size()});
  const auto finish = [&]<class Lookups>(Lookups lookups) {
    lookups.result.ending = Ending::list;
    call.run(context, SparseGradient<Lookups>{lookups, options.ids.padding, SpacedSink(keys)});
  };
  if (offsets)
    return finish(check(call, to.rows, table_rows, to.dim, ids, *offsets, upstream, options));
  require_real(call.reads("upstream", upstream)).shape(to.shape_for_ids).contiguous_rows();
  const Scattering input{
      {Indices(ids), table_rows, options.ids}, ids.size(), TypedSource(upstream), ids.size()};
  finish(ScatterAdd{input, {terms_of(call, input, to.dim), to.rows, to.dim}});
}

}  // namespace hotloop::rows
