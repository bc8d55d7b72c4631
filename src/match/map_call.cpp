#include "match/map_call.hpp"

namespace hotloop::match {
namespace {

Item check_field(MapCall& call, const Argument& field, std::optional<Extent> query) {
  const Item item = call.item_of(field, 3, "[height, width, 2] or [batch, height, width, 2]");
  const Extent own = check_extent(call, field.name, {item.view.shape[0], item.view.shape[1]});
  item.shape({query.value_or(own).height, query.value_or(own).width, 2});
  return item;
}

}  // namespace

Item MapCall::item_of(const Argument& argument, int rank, const char* axes) {
  const View& whole = argument.rank(rank, rank + 1, axes).view;
  const bool has_batch = whole.rank() > rank;
  const int64_t count = has_batch ? whole.shape[0] : 1;
  if (count != 1 && counted_ != nullptr && count != count_)
    fail(argument.name, " has a batch of ", count, ", but ", counted_, " has one of ", count_);
  if (count != 1) count_ = count, counted_ = argument.name;
  if (count == 1 && argument.written) single_output_ = argument.name;

  Item item{argument, item_, count > 1 ? whole.strides[0] : 0};
  if (!has_batch) return item;
  item.view.shape = item.view.strides = {};
  for (int axis = 1; axis <= rank; ++axis) {
    item.view.shape.push_back(whole.shape[axis]);
    item.view.strides.push_back(whole.strides[axis]);
  }
  if (whole.size() > 0)
    item.view.data =
        static_cast<const char*>(whole.data) + item_ * item.batch_stride * size_of(whole.dtype);
  return item;
}

int64_t MapCall::count() const {
  if (count_ != 1 && single_output_ != nullptr)
    fail(single_output_, " must have a batch of ", count_, ", as ", counted_, " has");
  return count_;
}

void throw_bad_entry(const FaultSite& site, int64_t pixel, int64_t value) {
  const auto entry = bits_as<Point>(value);
  throw IndexError(text(site.operation, ": entry ", pixel, " of field is (", entry.x, ", ", entry.y,
                        "), which is outside the key and is not (-1, -1)"));
}

void check_reals(const Argument& argument) {
  argument.dtype({DType::float32, DType::float64, DType::float16, DType::bfloat16, DType::int8,
                  DType::int16, DType::int32, DType::int64, DType::uint8, DType::uint16,
                  DType::uint32, DType::uint64});
}

Extent check_extent(const Call& call, const char* name, Size size) {
  const auto [height, width] = size;
  if (min_of(height, width) < 0 || max_of(height, width) > most_positions ||
      height * width > most_positions)
    call.fail(name, " may have from 0 to 2^30 positions, got ", height, " by ", width);
  return {static_cast<int32_t>(height), static_cast<int32_t>(width)};
}

Map check_map(MapCall& call, const char* name, const View& map, Types types) {
  const Item item = call.item_of(call.reads(name, map), 3,
                                 "[channels, height, width] or [batch, channels, height, width]");
  if (types == Types::floats) item.dtype({DType::float32, DType::float16, DType::bfloat16});
  if (types == Types::reals) check_reals(item);
  check_extent(call, name, {item.view.shape[1], item.view.shape[2]});
  return item.planes();
}

MutableMap check_out(MapCall& call, const MutableView& out, const Map& like, Extent extent) {
  const Item item =
      call.item_of(call.writes("out", out), 3, "[channels, height, width], after any batch");
  item.dtype({like.dtype}).shape({like.channels, extent.height, extent.width});
  return item.planes<void>();
}

Mask check_mask(MapCall& call, const char* name, const std::optional<View>& mask, Extent extent) {
  if (!mask) return {};
  const Item item =
      call.item_of(call.reads(name, *mask), 2, "[height, width] or [batch, height, width]");
  item.dtype({DType::boolean, DType::uint8, DType::float32, DType::float64, DType::float16,
              DType::bfloat16})
      .shape({extent.height, extent.width});
  return {item.planes(-1, 0, 1)};
}

MutableMap write_scores(MapCall& call, const char* name, const MutableView& scores, Extent extent) {
  const Item item = call.item_of(call.writes(name, scores), 2, "[rows, columns], after any batch");
  item.dtype({DType::float32}).shape({extent.height, extent.width});
  return item.planes<void>(-1, 0, 1);
}

Field read_field(MapCall& call, const View& field, Extent key, std::optional<Extent> query) {
  return {check_field(call, call.reads("field", field).indices(), query).planes(2, 0, 1), key};
}

MutableMap write_field(MapCall& call, const char* name, const MutableView& field,
                       std::optional<Extent> query) {
  return check_field(call, call.writes(name, field).dtype({DType::int32}), query)
      .planes<void>(2, 0, 1);
}

}  // namespace hotloop::match
