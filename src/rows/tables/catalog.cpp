#include "rows/tables/catalog.hpp"

#include <algorithm>
#include <cstdio>

#include "core/overlap.hpp"

namespace hotloop::rows {
namespace {

// As in "tables[3]". It is made for every array, so without the cost of a stream or the heap.
struct Name {
  char text[32];

  Name(const char* list, int64_t place) {
    std::snprintf(text, sizeof text, "%s[%ld]", list, place);
  }
};

}  // namespace

template <class Void>
Catalog<Void>::Catalog(const Call& call, Views tables, std::span<const int64_t> features,
                       Views states, const Rule& rule)
    : call_(call), tables_(tables), states_(states), features_(features) {
  constexpr bool is_written = !std::is_const_v<Void>;
  if (tables.empty()) call.fail("tables must hold at least one");
  const std::size_t state_count = rule.optimizer == Optimizer::sgd ? 0 : tables.size();
  if (states.size() != state_count)
    call.fail("this optimizer needs ", state_count, " states, got ", states.size());
  for (std::size_t i = 0; i < features.size(); ++i) {
    if (features[i] < 0 || features[i] >= table_count())
      call.fail("features[", i, "] is ", features[i], ", but there are ", tables.size(), " tables");
  }

  const auto seen = [&](const Name& name, const BasicView<Void>& array) {
    return Argument{call.operation(), name.text, seen_from(call, call.device(), name.text, array),
                    is_written};
  };
  static_cast<Format&>(format_) = Format(tables[0].dtype);
  for (int64_t i = 0; i < table_count(); ++i) {
    const Name name("tables", i);
    const Argument table = seen(name, tables[i]);
    call.check(table);
    require_real(table).dtype({format_.dtype}).rank(2, "[rows, dim]").contiguous_rows();
    const int64_t rows = table.view.shape[0], dim = table.view.shape[1];
    if (dim > largest<int32_t>) call.fail(name.text, " is too wide: ", dim);
    rows_ += rows;
    format_.is_pinned |= tables[i].device != call.device();
    has_one_width_ &= dim == tables[0].shape[1];
    format_.widest = max_of(format_.widest, dim);
    format_.byte_bits |= RowsFormat(TypedSource(table.view), dim).byte_bits;
    if (states.empty()) continue;

    const Name state_name("states", i);
    const Argument state = seen(state_name, states[i]);
    call.check(state);
    state.dtype({working_type(format_.dtype, format_.dtype)});
    if (rule.optimizer == Optimizer::rowwise_adagrad) {
      state.shape({rows});
    } else {
      state.shape({rows, rule.state_width(dim)}).contiguous_rows();
      if (!TypedSource(state.view).splits_into(dim, 4)) format_.byte_bits |= format_.bytes;
    }
  }
  if (is_written) check_apart();
}

template <class Void>
void Catalog<Void>::check_apart() const {
  const int64_t count = table_count() + std::ssize(states_);
  const auto array = [&](int64_t i) -> const BasicView<Void>& {
    return i < table_count() ? tables_[i] : states_[i - table_count()];
  };
  const auto name = [&](int64_t i) {
    return i < table_count() ? Name("tables", i) : Name("states", i - table_count());
  };
  // The arrays are sorted by address, as many at a time as the stack has room for. An array can
  // then overlap only those that start before its end, back to where none reaches its start.
  struct Extent {
    int64_t start, end, furthest, number;
  };
  const auto extent = [&](int64_t i) {
    const Span span = array(i).size() > 0 ? reach(array(i)) : Span{};
    return Extent{span.start, span.start + span.length, 0, i};
  };
  constexpr int64_t most = 512;
  Extent sorted[most];
  for (int64_t first = 0; first < count; first += most) {
    const std::span some(sorted, min_of(count - first, most));
    for (int64_t i = first; Extent& each : some) each = extent(i++);
    std::ranges::sort(some, {}, &Extent::start);
    for (int64_t furthest = 0; Extent& each : some)
      each.furthest = furthest = max_of(furthest, each.end);
    for (int64_t i = first; i < count; ++i) {
      const Extent own = extent(i);
      auto other = std::ranges::lower_bound(some, own.end, {}, &Extent::start);
      while (other != some.begin() && other[-1].furthest > own.start) {
        --other;
        if (other->number < i && may_overlap(array(i), array(other->number)))
          call_.fail(name(i).text, " overlaps ", name(other->number).text,
                     ", and both are written");
      }
    }
  }
}

template <class Void>
void Catalog<Void>::check_layout(Bags& bags, const Argument& like_output) const {
  if (bags.mode == Mode::max) call_.fail("mode must be sum or mean");
  if (bags.offsets.bags() % feature_count() != 0) {
    call_.fail("offsets must have one entry more than a multiple of the ", feature_count(),
               " features, got ", bags.offsets.count);
  }
  bags.format = format_;
  bags.samples = bags.offsets.bags() / feature_count();
  int64_t columns = 0;
  for (int64_t i = 0; i < feature_count(); ++i) columns += tables_[table_of(i)].shape[1];
  require_real(like_output).shape({bags.samples, columns}).contiguous_rows();
}

template <class Void>
TableEntry Catalog<Void>::entry(int64_t table, int64_t first_key) const {
  const auto rows_of = [&](const BasicView<Void>& array) {
    const Spaced<Void> rows(seen_from(call_, call_.device(), "a table", array));
    return SpacedSink(const_cast<void*>(rows.data), rows.stride);
  };
  return {.rows = rows_of(tables_[table]),
          .length = tables_[table].shape[0],
          .dim = tables_[table].shape[1],
          .first_key = first_key,
          .state = states_.empty() ? SpacedSink() : rows_of(states_[table])};
}

template class Catalog<void>;
template class Catalog<const void>;

}  // namespace hotloop::rows
