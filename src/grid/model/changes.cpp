// Taking branches out of a tree cuts it into pieces, each of which is a few ranges of places (see
// forest.hpp). The chords that remain join pieces into parts, and each part lives or dies whole.
#include "grid/model/changes.hpp"

#include <algorithm>
#include <numeric>

#include "core/interrupt.hpp"

namespace hotloop::grid {
namespace {

using Rows = std::vector<int32_t>;
using Kind = Change::Kind;

/// What every scenario's search shares.
struct Survey {
  const Tables& tables;
  const HostNetwork& network;
  const Forest& forest;
  Rows references = {};   ///< Their places, ascending.
  Rows by_capacity = {};  ///< The generators in service, with the greatest PMAX first.
};

Survey survey_of(const Tables& tables, const HostNetwork& network, const Forest& forest) {
  Survey survey{tables, network, forest};
  for (int32_t place = 0; place < std::ssize(forest.nodes); ++place) {
    if (network.buses[forest.nodes[place].bus].role == Role::reference)
      survey.references.push_back(place);
  }
  for (const Generator& generator : network.generators) {
    if (generator.setpoint > 0) survey.by_capacity.push_back(generator.row);
  }
  std::ranges::sort(survey.by_capacity, {}, [&](int32_t row) {
    return std::pair(min_of(infinity<double>, -tables.gen(row, GenColumn::pmax)), row);  // No NaN.
  });
  return survey;
}

Rows distinct_rows(const std::optional<Outages>& outages, int64_t scenario) {
  if (!outages) return {};
  const auto& given = (*outages)[scenario % outages->size()];
  Rows rows(given.begin(), given.end());
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

/// The islands that one scenario splits, or takes a reference bus's generator from.
class Islands {
 public:
  Islands(const Survey& survey, const Rows& branches, const Rows& generators)
      : survey_(survey), generators_(generators) {
    // With just one branch gone that is no bridge, a chord stands in for it.
    const auto is_meshed = [&](int32_t branch) {
      const int32_t child = forest_.below[branch];
      return child == none || !forest_.nodes[child].hangs_by_bridge;
    };
    const bool searches = std::ranges::count_if(branches, is_meshed) > 1;
    for (const int32_t branch : branches) {
      if (forest_.below[branch] != none && (searches || !is_meshed(branch)))
        cut_at(forest_.below[branch]);
    }
    for (const int32_t row : generators) {
      const int32_t bus = survey.tables.bus_of_gen[row];
      if (bus != none && role_of(bus) == Role::reference)
        cut_at(forest_.nodes[forest_.place_of[bus]].root);
    }
    list_spans();
    if (searches) join_by_chords(branches);
  }

  void list_changes(std::vector<Change>& changes) {
    std::vector<Part> parts = measured_parts();
    for (int32_t first = 0, end = 0; first < std::ssize(tops_); first = end) {
      const auto root_of = [&](int32_t top) { return forest_.nodes[top].root; };
      end = static_cast<int32_t>(std::ranges::upper_bound(tops_, tops_[first], {}, root_of) -
                                 tops_.begin());
      const auto largest = std::max_element(parts.begin() + first, parts.begin() + end);
      if (largest->is_led) continue;
      const auto part = static_cast<int32_t>(largest - parts.begin());
      const bool is_whole = largest->buses == forest_.nodes[tops_[first]].end - tops_[first];
      const int32_t leader = is_whole ? first_pv_bus(part) : bus_of_greatest_generator(part);
      largest->is_led = leader != none;
      if (leader != none)
        changes.push_back({is_whole ? Kind::stand_in : Kind::island_reference, leader});
    }
    for (const Span& span : spans_) {
      if (!parts[part_of(span.piece)].is_led) changes.push_back({Kind::dead, span.begin, span.end});
    }
  }

 private:
  struct Span {
    int32_t begin;
    int32_t end;
    int32_t piece;
  };

  /// The greatest is the largest part. On a tie, one that has a reference bus goes on alone.
  struct Part {
    int32_t buses = 0;
    bool is_led = false;
    auto operator<=>(const Part&) const = default;
  };

  Role role_of(int32_t bus) const { return survey_.network.buses[bus].role; }
  bool runs(int32_t row) const { return !std::ranges::binary_search(generators_, row); }
  bool has_generator(int32_t bus) const {
    return std::ranges::any_of(survey_.network.generators_at(bus),
                               [&](const Generator& each) { return runs(each.row); });
  }

  void cut_at(int32_t place) { tops_.insert(tops_.end(), {place, forest_.nodes[place].root}); }

  // A piece is its top's subtree, less the subtrees of the tops within that.
  void list_spans() {
    std::ranges::sort(tops_);
    tops_.erase(std::unique(tops_.begin(), tops_.end()), tops_.end());
    joined_.resize(tops_.size());
    std::iota(joined_.begin(), joined_.end(), 0);
    Rows open;
    int32_t reached = 0;
    const auto advance_to = [&](int32_t place) {
      while (!open.empty()) {
        const int32_t end = forest_.nodes[tops_[open.back()]].end;
        if (reached < min_of(end, place))
          spans_.push_back({reached, min_of(end, place), open.back()});
        if (end > place) break;
        reached = end;
        open.pop_back();
      }
      reached = place;
    };
    for (const int32_t piece : joined_) {
      advance_to(tops_[piece]);
      open.push_back(piece);
    }
    advance_to(largest<int32_t>);
  }

  /// A part goes by the number of one of its pieces.
  int32_t part_of(int32_t piece) {
    while (joined_[piece] != piece) piece = joined_[piece] = joined_[joined_[piece]];
    return piece;
  }

  /// None in an island that is not affected.
  int32_t part_at(int32_t place) {
    const auto span = std::ranges::upper_bound(spans_, place, {}, &Span::end);
    return span != spans_.end() && span->begin <= place ? part_of(span->piece) : none;
  }

  void join_by_chords(const Rows& branches_out) {
    auto joins_left = std::ranges::count_if(
        tops_, [&](int32_t top) { return !forest_.nodes[top].hangs_by_bridge; });
    for (const Forest::Chord& chord : forest_.chords) {
      if (joins_left == 0) return;
      const int32_t upper = part_at(chord.upper);
      const int32_t lower = part_at(chord.lower);
      if (upper == lower || std::ranges::binary_search(branches_out, chord.branch)) continue;
      joined_[max_of(upper, lower)] = min_of(upper, lower);
      --joins_left;
    }
  }

  std::vector<Part> measured_parts() {
    std::vector<Part> parts(tops_.size());
    for (const Span& span : spans_) {
      Part& part = parts[part_of(span.piece)];
      part.buses += span.end - span.begin;
      auto place = std::ranges::lower_bound(survey_.references, span.begin);
      for (; !part.is_led && place != survey_.references.end() && *place < span.end; ++place)
        part.is_led = has_generator(forest_.nodes[*place].bus);
    }
    return parts;
  }

  int32_t first_pv_bus(int32_t part) {
    for (const Generator& generator : survey_.network.generators) {
      const int32_t bus = survey_.tables.bus_of_gen[generator.row];
      if (role_of(bus) == Role::generator && serves(generator.row, part)) return bus;
    }
    return none;
  }

  int32_t bus_of_greatest_generator(int32_t part) {
    for (const int32_t row : survey_.by_capacity) {
      if (serves(row, part)) return survey_.tables.bus_of_gen[row];
    }
    return none;
  }

  bool serves(int32_t row, int32_t part) {
    return runs(row) && part_at(forest_.place_of[survey_.tables.bus_of_gen[row]]) == part;
  }

  const Survey& survey_;
  const Forest& forest_ = survey_.forest;
  const Rows& generators_;
  Rows tops_;    // Each piece's first place, ascending. An island's first piece has its root.
  Rows joined_;  // Leads from a piece toward its part's own.
  std::vector<Span> spans_;
};

}  // namespace

Changes changes_of(const Tables& tables, const HostNetwork& network, const Forest& forest,
                   const Scenarios& scenarios, Memory& memory) {
  constexpr int64_t grain = 1024;
  const Survey survey = survey_of(tables, network, forest);
  const auto size_of = [](const auto& outages) { return outages ? std::ssize(*outages) : 1; };
  const int64_t count = max_of(size_of(scenarios.outages), size_of(scenarios.generator_outages));
  std::vector<int64_t> start(count + 1);
  std::vector<std::vector<Change>> lists(ceil_div(count, grain));
  interruptible_for(threads(), count, grain, [&](Piece piece) {
    std::vector<Change>& list = lists[piece.begin / grain];
    for (int64_t scenario = piece.begin; scenario < piece.end; ++scenario) {
      const auto before = std::ssize(list);
      const Rows branches = distinct_rows(scenarios.outages, scenario);
      const Rows generators = distinct_rows(scenarios.generator_outages, scenario);
      for (const int32_t row : branches) {
        if (tables.from[row] == none) continue;
        list.insert(list.end(), {{Kind::branch_out, row},
                                 {Kind::end_out, tables.from[row]},
                                 {Kind::end_out, tables.to[row]}});
      }
      for (const int32_t row : generators) list.push_back({Kind::generator_out, row});
      Islands(survey, branches, generators).list_changes(list);
      start[scenario + 1] = std::ssize(list) - before;
    }
  });
  std::partial_sum(start.begin(), start.end(), start.begin());
  std::vector<Change> all;
  for (const auto& list : lists) all.insert(all.end(), list.begin(), list.end());
  return {count, memory.upload(start), memory.upload(all)};
}

}  // namespace hotloop::grid
