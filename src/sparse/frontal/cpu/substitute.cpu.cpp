// Solves with the frontal engine's factors: forward through L, then D, and backward through U.
//
// One right-hand side is bound by reading the factors, and its vectors run down the rows of a
// strip. Several share that reading, and their vectors run across the right-hand sides. Either way
// each row of a strip has a sum of its own, so the two give the same bits.
//
// Each pass reads one half of every panel, and the backward one takes the fronts in reverse. A
// processor's own prefetching follows neither, so the panels are asked for ahead of their use.
#include "core/simd/cache.hpp"
#include "sparse/frontal/cpu/factors.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {
namespace {

// Adds the upper half to the lower, and so on, which is the order of simd::sum.
template <class X, int Count>
HOTLOOP_INLINE X sum_by_halves(const X (&terms)[Count]) {
  if constexpr (Count == 1) {
    return terms[0];
  } else {
    X halved[Count / 2];
    for (int i = 0; i < Count / 2; ++i) (halved[i] = terms[i]) += terms[i + Count / 2];
    return sum_by_halves(halved);
  }
}

// An X for each row of a strip. This form is for an X that is a vector.
template <class T, class X>
struct Rows {
  X rows[strip_rows];

  HOTLOOP_INLINE X operator[](int row) const { return rows[row]; }

  HOTLOOP_INLINE void add(Strip<T> strip, int32_t column, const X& factor) {
    for (int row = 0; row < strip_rows; ++row) add_product(rows[row], strip(row, column), factor);
  }

  HOTLOOP_INLINE void add(Strip<T> strip, int32_t column, const Rows& factors) {
    for (int row = 0; row < strip_rows; ++row)
      add_product(rows[row], strip(row, column), factors.rows[row]);
  }

  template <class Value>
  HOTLOOP_INLINE void fill(Value value) {
#pragma GCC unroll 8
    for (int row = 0; row < strip_rows; ++row) rows[row] = value(row);
  }

  HOTLOOP_INLINE X total() const { return sum_by_halves(rows); }
};

template <class T>
struct Rows<T, T> {
  using Part = typename Strip<T>::Part;
  static constexpr int part_rows = Strip<T>::part_rows;

  Part parts[Strip<T>::parts];

  HOTLOOP_INLINE T operator[](int row) const {
    return lane_of(parts[row / part_rows], row % part_rows);
  }

  HOTLOOP_INLINE void add(Strip<T> strip, int32_t column, T factor) {
    const Part factors = gather<Part>([&](int) { return factor; });
    for (int part = 0; part < Strip<T>::parts; ++part)
      add_product(parts[part], strip.part(part).load(column), factors);
  }

  HOTLOOP_INLINE void add(Strip<T> strip, int32_t column, const Rows& factors) {
    for (int part = 0; part < Strip<T>::parts; ++part)
      add_product(parts[part], strip.part(part).load(column), factors.parts[part]);
  }

  template <class Value>
  HOTLOOP_INLINE void fill(Value value) {
    for (int part = 0; part < Strip<T>::parts; ++part)
      parts[part] = gather<Part>([&](int row) { return value(part * part_rows + row); });
  }

  HOTLOOP_INLINE T total() const {
    const Part sums = sum_by_halves(parts);
    if constexpr (is_complex<T>) {
      return {simd::sum(sums.re), simd::sum(sums.im)};
    } else {
      return simd::sum(sums);
    }
  }
};

template <class T, class X>
class Substitution {
 public:
  Substitution(const FrontalFactors<T>& factors, X* vector, bool transposed, X* gathered)
      : factors_(factors),
        plan_(factors.plan),
        vector_(vector),
        gathered_(reinterpret_cast<Rows<T, X>*>(gathered)),
        transposed_(transposed),
        lower_(transposed ? plan_.halves - 1 : 0),
        upper_(plan_.halves - 1 - lower_) {}

  // Where U = L^H, the conjugates are taken of the vector, and not of the factors: solving with the
  // conjugate of a matrix is solving with the matrix, between two conjugations.
  void run() const {
    const bool is_hermitian = factors_.is_hermitian();
    if (is_hermitian && transposed_) conjugate();
    solve_by_blocks(factors_.matrix, transposed_, vector_, factors_.value, [&](int32_t block) {
      const Front* const begin = plan_.fronts + plan_.block_start[block];
      const Front* const end = plan_.fronts + plan_.block_start[block + 1];
      for (const Front* front = begin; front < end; ++front) {
        if (end - front > fronts_ahead) prefetch(front[fronts_ahead], lower_);
        forward(*front);
      }
      if (is_hermitian) conjugate();  // Such a matrix is one block.
      for (const Front* front = end; front > begin;) {
        if (--front - begin >= fronts_ahead) prefetch(front[-fronts_ahead], upper_);
        backward(*front);
      }
    });
    if (is_hermitian && !transposed_) conjugate();
  }

 private:
  static constexpr int64_t column_bytes = strip_rows * sizeof(T);
  static constexpr int32_t columns_ahead = simd::prefetch_bytes / 2 / column_bytes;
  static constexpr int fronts_ahead = 2;
  // As many columns' sums as there are registers for.
  static constexpr int columns_together = std::is_same_v<X, T> ? 4 : 1;

  HOTLOOP_INLINE static void prefetch(Strip<T> strip, int64_t columns) {
    for (int64_t at = 0; at < columns * column_bytes; at += simd::cache_line)
      simd::prefetch(reinterpret_cast<const char*>(strip.data) + at);
  }

  // The whole of a small panel, and the start of a large one.
  HOTLOOP_INLINE void prefetch(const Front& front, int half) const {
    prefetch(factors_.panel(front, half, 0),
             min_of<int64_t>(front.panel_size(), 2 * columns_ahead));
  }

  void conjugate() const {
    for (int32_t i = 0; is_complex<T> && i < factors_.matrix.n; ++i)
      vector_[i] = conjugate_if(true, vector_[i]);
  }

  void forward(const Front& front) const {
    X* const own = vector_ + front.first;
    const int32_t ahead = front.panel_size() > 2 * columns_ahead ? columns_ahead : 0;
    const auto products = [&](Strip<T> strip, int32_t columns) __attribute__((always_inline)) {
      Rows<T, X> sums{};
      for (int32_t k = 0; k < columns; ++k) {
        prefetch(strip.from(k + ahead), 1);
        sums.add(strip, k, own[k]);
      }
      return sums;
    };
    for (int32_t first = 0; first < front.pivots; first += strip_rows) {
      const Strip<T> strip = factors_.panel(front, lower_, first / strip_rows);
      const Rows<T, X> sums = products(strip, first);
      const int rows = min_of(strip_rows, front.pivots - first);
      X known[strip_rows];
#pragma GCC unroll 8
      for (int row = 0; row < strip_rows; ++row) {
        if (row == rows) break;
        (known[row] = own[first + row]) -= sums[row];
#pragma GCC unroll 8
        for (int k = 0; k < row; ++k) subtract_product(known[row], strip(row, first + k), known[k]);
        own[first + row] = known[row];
      }
    }
    const int32_t* const border = plan_.border_pivots + front.first_border;
    Strip<T> strip = factors_.panel(front, lower_, front.pivot_strips());
    for (int32_t first = 0; first < front.border; first += strip_rows) {
      const Rows<T, X> sums = products(strip, front.pivots);
#pragma GCC unroll 8
      for (int row = 0; row < strip_rows; ++row) {
        if (first + row < front.border) vector_[border[first + row]] -= sums[row];
      }
      strip = strip.from(front.pivots);
    }
    divide(front);
  }

  void divide(const Front& front) const {
    for (int32_t j = front.first; j < front.first + front.pivots; ++j) {
      const Pivot<T>* const pivot = factors_.pivots + j;
      const X value = vector_[j];
      vector_[j] = product_of(pivot->inverse_own, value);
      if (plan_.partner[j] == 0) continue;
      const X next = vector_[++j];
      add_product(vector_[j - 1], pivot[1].inverse_cross, next);
      vector_[j] = product_of(pivot[1].inverse_own, next);
      add_product(vector_[j], pivot->inverse_cross, value);
    }
  }

  // `gathered_` holds the solution for the front's rows, as far as it is known.
  void backward(const Front& front) const {
    X* const own = vector_ + front.first;
    const int32_t* const border = plan_.border_pivots + front.first_border;
    const int32_t strips = front.strips();
    const int32_t last = front.pivot_strips() - 1;
    for (int32_t first = 0; first < front.border; first += strip_rows) {
      keep(last + 1 + first / strip_rows, front.border - first,
           [&](int row) { return vector_[border[first + row]]; });
    }
    for (int32_t number = last; number >= 0; --number) {
      const int32_t first = number * strip_rows;
      const int columns = min_of(strip_rows, front.pivots - first);
      const Strip<T> diagonal = factors_.panel(front, upper_, number);
      const int32_t end = first + columns;
      for (int32_t k = first; k < end; k += columns_together) {
        Rows<T, X> sums[columns_together]{};
        Strip<T> strip = diagonal;
        for (int32_t below = number + 1; below < strips; ++below) {
          strip = strip.from(min_of(below * strip_rows, front.pivots));
          // The columns to the left come next, once every strip has given these.
          if (number > 0) prefetch(strip.from(k - strip_rows), columns_together);
          for (int i = 0; i < columns_together; ++i)
            sums[i].add(strip, min_of(k + i, end - 1), gathered_[below]);
        }
#pragma GCC unroll 4
        for (int i = 0; i < columns_together; ++i) {
          if (k + i < end) own[k + i] -= sums[i].total();
        }
      }
      for (int row = columns - 1; row > 0; --row) {
        const X known = own[first + row];
        for (int32_t k = first; k < first + row; ++k)
          subtract_product(own[k], diagonal(row, k), known);
      }
      if (number > 0) keep(number, columns, [&](int row) { return own[first + row]; });
    }
  }

  template <class Value>
  HOTLOOP_INLINE void keep(int32_t strip, int32_t count, Value value) const {
    gathered_[strip].fill([&](int row) { return row < count ? value(row) : X{}; });
  }

  const FrontalFactors<T>& factors_;
  const Fronts& plan_;
  X* const vector_;
  Rows<T, X>* const gathered_;
  const bool transposed_;
  const int lower_;  // The halves that hold L and U^T, which a transposed solve swaps.
  const int upper_;
};

}  // namespace

template <class T>
void FrontalFactors<T>::substitute(T* vector, bool transposed, T* gathered) const {
  Substitution<T, T>(*this, vector, transposed, gathered).run();
}

template <class T>
void FrontalFactors<T>::substitute(Lanes<T>* vector, bool transposed, Lanes<T>* gathered) const {
  Substitution<T, Lanes<T>>(*this, vector, transposed, gathered).run();
}

template class FrontalFactors<double>;
template class FrontalFactors<float>;
template class FrontalFactors<Complex<double>>;
template class FrontalFactors<Complex<float>>;

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse
