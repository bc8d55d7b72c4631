#include "rows/table.hpp"

#include <algorithm>
#include <bit>

#include "core/call.hpp"
#include "core/overlap.hpp"
#include "rows/packing.hpp"

namespace hotloop::rows {
namespace {

const Argument& add(Call& call, const View& table) { return call.reads("table", table); }
const Argument& add(Call& call, const MutableView& table) { return call.writes("table", table); }

}  // namespace

template <class Void>
BasicView<Void> seen_from(const Call& call, Device device, const char* name,
                          BasicView<Void> table) {
  const bool well_formed = table.strides.size() == table.rank();
  if (!device.is_cuda() || table.device.is_cuda() || !well_formed) return table;
  table.device = device;
  if (std::ranges::any_of(table.shape, [](int64_t extent) { return extent <= 0; })) return table;
  const Span span = reach(table);
  const int64_t lead = reinterpret_cast<std::intptr_t>(table.data) - span.start;
  void* const start =
      gpu::map_pinned(device.index, static_cast<const char*>(table.data) - lead, span.length);
  if (start == nullptr)
    call.fail("ids is on ", device, " but ", name, " is on ", Device::cpu(), ", and not pinned");
  table.data = static_cast<char*>(start) + lead;
  return table;
}

template View seen_from(const Call&, Device, const char*, View);
template MutableView seen_from(const Call&, Device, const char*, MutableView);

void Lookup::check(int threads, const FaultSite& site, int64_t begin, int64_t end) const {
  // A first look has no branches, so that it is done in vectors: it only gathers sign bits.
  int32_t has_doubts = 0;
  parallel_by_shares(threads, end - begin, 4 * grain_for(sizeof(int64_t)), [&](Piece piece) {
    const uint64_t signs = ids.with_reader([&](auto read) {
      const uint64_t last = table_rows - 1, negatives = rules.strict ? ~uint64_t{0} : 0;
      uint64_t found = 0;
      for (int64_t i = begin + piece.begin; i < begin + piece.end; ++i)
        found |= (last - read(i)) | (negatives & read(i));
      return found;
    });
    if (signs >> 63 != 0) atomic_raise(&has_doubts, 1);
  });
  if (has_doubts == 0) return;
  const int64_t bad = find_first(threads, begin, end, [&](int64_t i) { return is_bad(ids[i]); });
  if (bad < end) throw_fault(site, bad, ids[bad], table_rows);
}

template <class Void>
Table<Void> check_table(Call& call, const BasicView<Void>& table, const View& ids,
                        const IdRules& rules) {
  const BasicView<Void> seen = seen_from(call, ids.device, "table", table);
  add(call, seen).rank(2, "[rows, dim]").contiguous_rows();
  call.reads("ids", ids).indices().rank(0, max_rank - 1, "of 7 axes or fewer");
  Dims shape = ids.shape;
  shape.push_back(table.shape[1]);
  return {Typed<Void>(seen), {Indices(ids), table.shape[0], rules}, table.shape[1], shape};
}

template Table<const void> check_table(Call&, const View&, const View&, const IdRules&);
template Table<void> check_table(Call&, const MutableView&, const View&, const IdRules&);

const Argument& require_real(const Argument& argument) {
  return argument.dtype({DType::float32, DType::float64, DType::float16, DType::bfloat16});
}

TypedSource check_weights(Call& call, const std::optional<View>& weights, const View& ids,
                          const char* name) {
  if (!weights) return {};
  require_real(call.reads(name, *weights)).shape(ids.shape);
  return {elements_of(*weights), weights->dtype};
}

Packing check_packing(const Call& call, int64_t table_rows, int spare_keys, int64_t ids) {
  const auto bits = [](uint64_t most) { return static_cast<int>(std::bit_width(most | 1)); };
  const int key_bits = bits(static_cast<uint64_t>(table_rows) + spare_keys - 1);
  if (key_bits + bits(ids) > 64) {
    call.fail("the table's length and the number of ids must fit in 64 bits together, got ",
              table_rows, " and ", ids);
  }
  return {key_bits};
}

}  // namespace hotloop::rows
