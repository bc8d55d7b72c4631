// Eliminates the pivots of one front: a dense L D U with no row swaps, blocked for the caches as in
// Goto and van de Geijn, "Anatomy of high-performance matrix multiplication" (2008). A front is
// stored in the form that they pack their operands into, so nothing needs packing here.
//
// A tile is where a strip of rows meets the eight columns of the same number as another strip.
// Nearly all the time goes to one product. For a tile of strip I and columns J, and some pivots k,
//
//     tile(I, J) -= L(I, k) * weights(J, k)^T       where weights(J, k) = (D U)(k, J)^T.
//
// The pivots are taken a block at a time. Within a block, each tile of columns is brought up to
// date and then factored. After the block, all the later columns are updated at once, the update
// included. Both steps go by chunks of rows, which stay in the L2 cache and are what threads share.
// An entry gets its terms in the same order however the rows are cut.
#pragma once

#include "sparse/frontal/cpu/factors.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

/// Strips or pivots, from `begin` up to `end`.
struct Range {
  int32_t begin;
  int32_t end;
};

template <class T>
class DenseFront {
 public:
  DenseFront(const FrontalFactors<T>& factors, const Front& front, Strip<T> update)
      : front_(front),
        halves_(factors.plan.halves),
        is_hermitian_(factors.is_hermitian()),
        pivot_strips_(front.pivot_strips()),
        panels_{factors.panel(front, 0, 0), factors.panel(front, 1, 0)},
        updates_{update, update.from(front.update_size())},
        pivots_(factors.pivots + front.first),
        partner_(factors.plan.partner + front.first) {}

  HOTLOOP_INLINE Strip<T> panel(int half, int32_t strip) const {
    return panels_[half].from(front_.panel_offset(strip));
  }

  /// A strip of the border, from its first column in the update.
  HOTLOOP_INLINE Strip<T> update(int half, int32_t strip) const {
    return updates_[half].from(triangle_size(strip - pivot_strips_));
  }

  void eliminate(int threads) const {
    const int32_t strips = front_.strips();
    for (int32_t first = 0; first < pivot_strips_; first += block_strips) {
      const Range block{first, min_of(first + block_strips, pivot_strips_)};
      // The first chunk holds the diagonal, which the others need.
      const int32_t head_end = threads > 1 ? block.end : min_of(first + chunk_strips, strips);
      factor_block(block, {first, head_end});
      for_each_chunk(threads, {head_end, strips}, [&](Range rows) { factor_block(block, rows); });
      for_each_chunk(threads, {block.end, strips}, [&](Range rows) { update_after(block, rows); });
    }
  }

 private:
  using Real = RealOf<T>;
  using Part = typename Strip<T>::Part;
  static constexpr int parts = Strip<T>::parts;

  // A longer block reads and writes each tile less often, but its weights must stay in the L1
  // cache, and its diagonal is one thread's work. A taller chunk spreads the cost of the weights
  // further.
  static constexpr int32_t block_strips = 16;
  static constexpr int32_t chunk_strips = 24;

  // The sums that a product keeps in registers: three quarters of them.
  static constexpr int sum_parts = 3;
  static constexpr int sum_columns = (simd::isa == Isa::avx512 ? 8 : 4) / (is_complex<T> ? 2 : 1);

  template <int Columns>
  struct Scratch {
    alignas(64) Real numbers[Columns * Strip<T>::column_size];
    HOTLOOP_INLINE Strip<T> strip() { return {numbers}; }
  };

  // The last rows have the most columns, so they are handed out first.
  template <class Body>
  static void for_each_chunk(int threads, Range rows, Body body) {
    const int32_t count = rows.end - rows.begin;
    if (count == 0) return;
    const int32_t height =
        threads == 1 ? chunk_strips
                     : min_of(round_up(ceil_div(count, 3 * threads), sum_parts), chunk_strips);
    share_out(threads, ceil_div(count, height), 1, [&](int64_t chunk, int) {
      const auto end = static_cast<int32_t>(rows.end - chunk * height);
      if (count > chunk_strips) poll_interrupt();
      body({max_of(end - height, rows.begin), end});
    });
  }

  HOTLOOP_INLINE Strip<T> tile(int half, int32_t i, int32_t j) const {
    return j < pivot_strips_ ? panel(half, i).from(j * strip_rows)
                             : update(half, i).from((j - pivot_strips_) * strip_rows);
  }

  HOTLOOP_INLINE int width(int32_t j) const {
    return min_of(strip_rows, j < pivot_strips_ ? front_.pivots - j * strip_rows
                                                : front_.border - (j - pivot_strips_) * strip_rows);
  }

  HOTLOOP_INLINE Range pivots_of(Range strips) const {
    return {strips.begin * strip_rows, min_of(strips.end * strip_rows, front_.pivots)};
  }

  void factor_block(Range block, Range rows) const {
    for (int32_t j = block.begin; j < block.end; ++j) {
      for (int half = 0; half < halves_ && j > block.begin; ++half)
        subtract(half, rows, j, pivots_of({block.begin, j}));
      if (rows.begin <= j) factor_diagonal(j);
      for (int half = 0; half < halves_; ++half)
        solve_tiles(half, {max_of(rows.begin, j + 1), rows.end}, j);
    }
  }

  void update_after(Range block, Range rows) const {
    for (int half = 0; half < halves_; ++half) {
      for (int32_t j = block.end; j < rows.end; ++j) subtract(half, rows, j, pivots_of(block));
    }
  }

  // The weights come from the other half, which for a symmetric matrix is the same one.
  HOTLOOP_INLINE void find_weights(int half, int32_t j, Range pivots, Strip<T> weights) const {
    const Strip<T> other = panel(halves_ - 1 - half, j);
    for (int32_t k = pivots.begin; k < pivots.end; ++k) {
      for (int part = 0; part < parts; ++part) {
        Part weight = product_of(pivots_[k].own, other.part(part).load(k));
        if (partner_[k] != 0)
          add_product(weight, pivots_[k].cross, other.part(part).load(k + partner_[k]));
        weights.part(part).store(k - pivots.begin, conjugate_if(is_hermitian_, weight));
      }
    }
  }

  // The product of this file's opening, for those of the rows that have columns j.
  void subtract(int half, Range rows, int32_t j, Range pivots) const {
    Scratch<block_strips * strip_rows> weights;
    find_weights(half, j, pivots, weights.strip());
    const int32_t end = rows.end * parts;
    int32_t part = max_of(rows.begin, j) * parts;
    // Two and two keep the arithmetic units busier than three and one.
    for (; end - part >= sum_parts && end - part != 4; part += sum_parts)
      multiply<sum_parts>(half, part, j, pivots, weights.strip());
    for (; end - part >= 2; part += 2) multiply<2>(half, part, j, pivots, weights.strip());
    if (part < end) multiply<1>(half, part, j, pivots, weights.strip());
  }

  template <int Parts>
  HOTLOOP_INLINE void multiply(int half, int32_t first_part, int32_t j, Range pivots,
                               Strip<T> weights) const {
    Strip<T> sources[Parts];
    Strip<T> targets[Parts];
    for (int p = 0; p < Parts; ++p) {
      const auto at = static_cast<uint32_t>(first_part + p);
      sources[p] = panel(half, at / parts).part(at % parts).from(pivots.begin);
      targets[p] = tile(half, at / parts, j).part(at % parts);
    }
    const int columns = width(j);
    for (int first = 0; first < columns; first += sum_columns) {
      Part sums[sum_columns][Parts] = {};
      for (int64_t k = 0; k < pivots.end - pivots.begin; ++k) {
        Part entries[Parts];
        for (int p = 0; p < Parts; ++p) entries[p] = sources[p].load(k);
#pragma GCC unroll 8
        for (int c = 0; c < sum_columns; ++c) {
          for (int p = 0; p < Parts; ++p)
            add_product(sums[c][p], weights(first + c, k), entries[p]);
        }
      }
#pragma GCC unroll 8
      for (int c = 0; c < sum_columns; ++c) {
        for (int p = 0; p < Parts && first + c < columns; ++p) {
          Part target = targets[p].load(first + c);
          target -= sums[c][p];
          targets[p].store(first + c, target);
        }
      }
    }
  }

  // Turns the tiles below a factored diagonal one into L, column by column and in registers.
  void solve_tiles(int half, Range rows, int32_t j) const {
    if (rows.begin >= rows.end) return;
    const Range own = pivots_of({j, j + 1});
    const int columns = own.end - own.begin;
    Scratch<strip_rows> scratch;
    const Strip<T> weights = scratch.strip();
    find_weights(half, j, own, weights);
    for (int32_t part = rows.begin * parts; part < rows.end * parts; ++part) {
      const Strip<T> target = tile(half, part / parts, j).part(part % parts);
      Part raw[strip_rows];
#pragma GCC unroll 8
      for (int k = 0; k < strip_rows; ++k) raw[k] = k < columns ? target.load(k) : Part{};
#pragma GCC unroll 8
      for (int k = 0; k < strip_rows; ++k) {
        if (k >= columns) break;
        const Pivot<T>& pivot = pivots_[own.begin + k];
        Part entry = product_of(pivot.inverse_own, raw[k]);
        if (const int partner = partner_[own.begin + k]; partner != 0) {
          add_product(entry, pivot.inverse_cross,
                      partner > 0 ? raw[min_of(k + 1, strip_rows - 1)] : raw[max_of(k - 1, 0)]);
        }
        target.store(k, entry);
#pragma GCC unroll 8
        for (int later = k + 1; later < strip_rows; ++later)
          subtract_product(raw[later], weights(later, k), entry);
      }
    }
  }

  // Takes a pivot, or a pair, at a time. It leaves zeros on and above the diagonal, and within a
  // pair, so that the tile's columns can be used whole.
  void factor_diagonal(int32_t j) const {
    const int32_t first = j * strip_rows;
    const int columns = width(j);
    for (int k = 0, end = 0; k < columns; k = end) {
      end = k + 1 + partner_[first + k];
      invert(tile(0, j, j).from(k).from_row(k), end - k, pivots_ + first + k);
      Scratch<4> scratch;  // The columns as they are now: of both halves, or of both partners.
      const auto raw = [&](int half, int m) { return scratch.strip().from(2 * half + m - k); };
      for (int half = 0; half < halves_; ++half) {
        for (int m = k; m < end; ++m) copy_rows_from(end, tile(half, j, j).from(m), raw(half, m));
      }
      for (int half = 0; half < halves_; ++half) {
        for (int m = k; m < end; ++m) {
          const Pivot<T>& pivot = pivots_[first + m];
          const Strip<T> weights = raw(halves_ - 1 - half, m);
          for (int part = 0; part < parts; ++part) {
            const Strip<T> target = tile(half, j, j).part(part);
            Part entry = product_of(pivot.inverse_own, raw(half, m).part(part).load(0));
            if (const int partner = partner_[first + m]; partner != 0)
              add_product(entry, pivot.inverse_cross, raw(half, m).part(part).load(partner));
            target.store(m, entry);
            for (int later = end; later < columns; ++later) {
              Part column = target.load(later);
              subtract_product(column, conjugate_if(is_hermitian_, weights(later, 0)), entry);
              target.store(later, column);
            }
          }
        }
      }
    }
  }

  // Copies a column, with zeros before a row.
  HOTLOOP_INLINE static void copy_rows_from(int row, Strip<T> from, Strip<T> to) {
    using Vector = typename Strip<T>::Vector;
    for (int part = 0; part < parts; ++part) {
      const auto rows =
          gather<Vector>([&](int lane) { return Real(part * Strip<T>::part_rows + lane); });
      const Part column = from.part(part).load(0);
      to.part(part).store(0, choose(rows >= Real(row), column, Part{}));
    }
  }

  HOTLOOP_INLINE void invert(Strip<T> block, int size, Pivot<T>* pivots) const {
    if (size == 2) return invert_pair(block(0, 0), block(1, 0), block(1, 1), is_hermitian_, pivots);
    *pivots = single_pivot(block(0, 0), is_hermitian_);
  }

  const Front front_;
  const int halves_;
  const bool is_hermitian_;
  const int32_t pivot_strips_;
  const Strip<T> panels_[2];
  const Strip<T> updates_[2];
  Pivot<T>* const pivots_;
  const std::int16_t* const partner_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse
