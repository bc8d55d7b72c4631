// Each thread moves the rows of a run of ids, asking for the table's rows some way ahead. A large
// move writes past the cache, which saves reading the destination first. Bound by memory latency
// and bandwidth.
#include "rows/move/move.hpp"

#include "core/each.hpp"
#include "core/simd/cache.hpp"
#include "rows/move/repeats.hpp"

namespace hotloop::rows {
namespace {

// Rows shorter than this are copied with no loop.
constexpr int most_short_bytes = 128;
// Up to here, a call of memcpy and a choice of route for each row cost a good part of its copy.
constexpr int64_t most_inline_bytes = 2048;

void find_repeats(int threads, const Lookup& lookup, const Repeats& repeats) {
  constexpr int64_t ahead = 16;
  const int64_t count = lookup.count();
  parallel_for(threads, count, grain_for(simd::cache_line), [&](Piece piece) {
    for (int64_t i = count - 1 - piece.begin; i >= count - piece.end; --i) {
      if (i >= ahead) simd::prefetch(repeats.slots + repeats.home(lookup.ids[i - ahead]));
      if (const int64_t id = lookup.ids[i]; lookup.names_row(id)) repeats.enter(lookup.ids, i, id);
    }
  });
}

void move_rows(const Move& job, const bool* overwritten, ConvertRow convert, Piece piece) {
  const Indices& ids = job.lookup.ids;
  const int64_t row_bytes = job.dim * job.to.bytes;
  simd::RowPrefetcher prefetcher(row_bytes);
  const bool streaming = convert == nullptr && simd::is_worth_streaming(ids.count, row_bytes);
  for (int64_t i = piece.begin; i < piece.end; ++i) {
    const char* const next = prefetcher.advance(i, [&](int64_t later) {
      const int64_t row = job.lookup.row_to_prefetch(later);
      return job.scatters() ? job.to.even_row(row) : job.from.even_row(row);
    });
    const Route route = job.route(i, ids[i], overwritten);
    if (route.to == nullptr) continue;
    if (route.from == nullptr) {
      __builtin_memset(route.to, route.fill, row_bytes);
    } else if (convert != nullptr) {
      convert(route.to, route.from, job.dim);
    } else if (streaming) {
      simd::stream_copy(route.to, route.from, row_bytes, job.scatters() ? route.from : next);
    } else {
      __builtin_memcpy(route.to, route.from, row_bytes);
    }
  }
  if (streaming) simd::finish_streaming();
}

// Copies evenly spaced rows in a loop that does nothing else. A row goes as words of `Bytes`, of
// which the last may overlap the one before. Unless it `IsLong`, there are two.
template <int Bytes = simd::cache_line, bool IsLong = true>
void copy_inline(const Move& job, int64_t begin, int64_t end) {
  const int64_t last = job.dim * job.to.bytes - Bytes;
  if constexpr (IsLong) {
    if (last <= Bytes) return copy_inline<Bytes, false>(job, begin, end);
  } else if constexpr (Bytes > 1) {
    if (last < 0) return copy_inline<Bytes / 2, false>(job, begin, end);
  }
  const SpacedSource from = job.from.spaced();
  const SpacedSink to = job.to.spaced();
  const auto copy = [=](int64_t to_row, int64_t from_row) {
    const auto word = [=](int64_t at) {
      __builtin_memcpy(to.at<char>(to_row) + at, from.at<char>(from_row) + at, Bytes);
    };
    word(0);
    for (int64_t at = Bytes; IsLong && at < last; at += Bytes) word(at);
    word(last);
  };
  const Lookup lookup = job.lookup;
  lookup.ids.with_reader([=, &job](auto id_at) {
    constexpr int64_t ahead = 32;
    if (job.scatters()) {
      for (int64_t i = begin; i < end; ++i) {
        simd::prefetch(simd::unchecked_row(to.data, id_at(min_of(i + ahead, end - 1)), to.stride));
        if (const int64_t id = id_at(i); lookup.names_row(id)) copy(id, i);
      }
      return;
    }
    for (int64_t i = begin; i < end; ++i) {
      if (Bytes >= 16)
        simd::prefetch(
            simd::unchecked_row(from.data, id_at(min_of(i + ahead, end - 1)), from.stride));
      if (const int64_t id = id_at(i); lookup.names_row(id)) [[likely]] {
        copy(i, id);
      } else if (job.kind == Move::Kind::gather) {
        __builtin_memset(to.at<char>(i), 0, last + Bytes);
      }
    }
  });
}

// Gathers a batch of short rows as they are, and converts them as one long row.
void convert_short_rows(const Move& job, ConvertRow convert, Piece piece) {
  constexpr int64_t batch = 64;
  alignas(simd::cache_line) char gathered[batch * most_short_bytes];
  Move plain = job;
  for (int64_t first = piece.begin; first < piece.end; first += batch) {
    const int64_t count = min_of(piece.end - first, batch);
    plain.lookup.ids.source.data = job.lookup.ids.source.at<char>(first);
    plain.to = TypedSink(MutableView(gathered, job.from.dtype, {count, job.dim}, {job.dim, 1}));
    copy_inline(plain, 0, count);
    convert(job.to.even_row(first), gathered, count * job.dim);
  }
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Move& job, Arena& arena) {
  const int64_t count = job.lookup.count();
  const int64_t row_bytes = job.dim * job.to.bytes;
  // One thread writes short rows in order sooner than a few could find the repeats.
  const bool may_repeat = job.kind == Move::Kind::scatter;
  const bool is_short =
      row_bytes < most_short_bytes || (row_bytes <= most_inline_bytes && !may_repeat &&
                                       !simd::is_worth_streaming(count, row_bytes));
  const bool is_inline =
      is_short && !job.converts() && job.from.layout.is_even() && job.to.layout.is_even();
  const Repeats repeats(arena, may_repeat && !is_inline ? count : 0);
  if (arena.sizing()) return;
  job.lookup.check(cpu.threads, job.site(), 0, count);
  if (job.dim == 0) return;
  if (is_inline) {
    return parallel_by_shares(cpu.threads, count, may_repeat ? count + 1 : grain_for(row_bytes),
                              [&](Piece piece) { copy_inline(job, piece.begin, piece.end); });
  }
  if (repeats.slot_count > 0) {
    clear(cpu, repeats.slots, repeats.bytes());
    find_repeats(cpu.threads, job.lookup, repeats);
  }
  const ConvertRow convert = converter(cpu, job.to.dtype, job.from.dtype);
  const bool batches = convert != nullptr && job.kind == Move::Kind::gather &&
                       job.dim * job.from.bytes < most_short_bytes &&
                       job.lookup.ids.source.layout.is_even() && job.to.layout.is_even() &&
                       job.to.layout.even_stride() == row_bytes;
  parallel_by_shares(cpu.threads, count, grain_for(row_bytes), [&](Piece piece) {
    batches ? convert_short_rows(job, convert, piece)
            : move_rows(job, repeats.overwritten, convert, piece);
  });
}

}  // namespace hotloop::rows
