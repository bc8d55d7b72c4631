// gather and scatter, as their back ends see them: each id moves one row, one way or the other.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "rows/convert.hpp"

namespace hotloop::rows {

inline constexpr FaultSite gather_site{"rows.gather", "ids", "rows"};
inline constexpr FaultSite scatter_site{"rows.scatter", "ids", "rows"};

/// What one id asks for.
struct Route {
  const char* from;  ///< Null if every byte of the row is `fill` instead.
  char* to;          ///< Null if nothing is written.
  std::uint8_t fill;
};

struct Move {
  enum class Kind : std::uint8_t { gather, gather_keeping_padding, scatter, scatter_unique };

  Kind kind;
  Path path;
  bool pinned;  ///< The table is in host memory, and the rest on a GPU.
  Lookup lookup;
  TypedSource from;
  TypedSink to;
  int64_t dim;

  HOTLOOP_INLINE bool scatters() const { return kind >= Kind::scatter; }
  HOTLOOP_INLINE bool converts() const { return from.dtype != to.dtype; }
  const FaultSite& site() const { return scatters() ? scatter_site : gather_site; }

  /// `overwritten` is that of Repeats, or null.
  HOTLOOP_INLINE Route route(int64_t i, int64_t id, const bool* overwritten) const {
    const bool moves = lookup.names_row(id) && (overwritten == nullptr || !overwritten[i]);
    if (scatters()) return moves ? Route{from.row(i), to.even_row(id), 0} : Route{};
    char* const out = to.row(i);
    if (moves) return {from.even_row(id), out, 0};
    if (lookup.is_bad(id)) return {nullptr, out, spoilt_byte(from.dtype)};
    return {nullptr, kind == Kind::gather ? out : nullptr, 0};
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Move& job, Arena& arena);
void run(const Cuda& gpu, const Move& job, Arena& arena);

}  // namespace hotloop::rows
