// Each thread lists a run of pairs, and asks for their rows some way ahead.
#include "rows/dots/dots.hpp"

#include "core/simd/row.hpp"
#include "rows/sums/add_rows.hpp"

namespace hotloop::rows {
namespace {

template <class Real>
Real dot(const Real* a, const Real* b, int64_t width) {
  simd::Vec<Real> sums{};
  simd::for_each_vector<Real>(width, [&](auto at) { sums += at.load(a) * at.load(b); });
  return simd::sum(sums);
}

// A piece's pairs, which go on for `ahead` more.
struct Listed : Piece {
  const Pair* pairs;
  int64_t ahead;

  Pair operator[](int64_t i) const { return pairs[i - begin]; }
  Pair later(int64_t i) const { return pairs[i - begin + ahead]; }
};

// Heads this narrow are multiplied where they lie, a number at a time.
constexpr int64_t most_narrow_width = 4;

template <class T, class U, bool IsGated>
void multiply_narrow(const Dots job, const Listed piece) {
  for (int64_t i = piece.begin; i < piece.end; ++i) {
    const Pair pair = piece[i];
    const auto* row = reinterpret_cast<const T*>(pair.row);
    const auto* upstream = reinterpret_cast<const U*>(pair.upstream);
    for (int64_t head = 0; head < job.heads; ++head) {
      decltype(widen(T{}) * widen(U{})) sum = 0;
      using Real = decltype(sum);
      const Real weight =
          IsGated ? number_at<Real>(job.gates.even_row(i, head), job.gates.dtype) : 1;
      for (int64_t j = 0; j < most_narrow_width && j < pair.width; ++j, ++row, ++upstream) {
        const Real own = simd::load_few<1>(row), share = simd::load_few<1>(upstream);
        if constexpr (IsGated) {
          const Real best = simd::load_few<1>(upstream + job.heads * pair.width);
          sum += own * gated(share, best, weight, own, dtype_of<T>());
        } else {
          sum += own * share;
        }
      }
      store_number(job.out.even_row(i, head), job.out.dtype, sum);
    }
  }
}

// Where each head is one column, there is nothing to sum, and a vector spans heads.
template <class T, class U, class Real>
void multiply_columns(const Dots job, const Listed piece, ConvertRow round, Real* scratch) {
  for (int64_t i = piece.begin; i < piece.end; ++i) {
    const Pair pair = piece[i], later = piece.later(i);
    char* const out = job.out.even_row(i);
    if (pair.width == 0) {
      __builtin_memset(out, 0, job.heads * job.out.bytes);
      continue;
    }
    Real* const products = round != nullptr ? scratch : reinterpret_cast<Real*>(out);
    simd::for_each_vector<Real>(job.heads, [&](auto at) {
      simd::prefetch(simd::unchecked_row(later.row, at.index, sizeof(T)));
      simd::prefetch(simd::unchecked_row(later.upstream, at.index, sizeof(U)));
      at.store(products, at.load(reinterpret_cast<const T*>(pair.row)) *
                             at.load(reinterpret_cast<const U*>(pair.upstream)));
    });
    if (round != nullptr) round(out, products, job.heads);
  }
}

template <class Real>
void multiply_in(Cpu<simd::isa> cpu, const Dots& job, AnyLister lister, Arena& arena) {
  const int64_t widest = job.heads * job.rows.widest;
  const int64_t grain = grain_for(widest * int64_t{sizeof(Real)} + int64_t{sizeof(Pair)});
  const int64_t ahead = terms_ahead(2 * widest * job.rows.bytes);
  const int64_t room = min_of(grain, job.count) + ahead;
  const int workers = workers_for(cpu.threads, job.count, grain);
  const int64_t pitch = round_up(2 * widest, simd::cache_line);
  auto* const scratch = arena.take<Real>(workers * pitch);
  auto* const lists = arena.take<Pair>(workers * room);
  if (arena.sizing()) return;

  const ConvertRow widen_row = converter(cpu, dtype_of<Real>(), job.rows.dtype);
  const ConvertRow widen_upstream = converter(cpu, dtype_of<Real>(), job.upstream.dtype);
  parallel_by_shares(cpu.threads, job.count, grain, [&](Piece given) {
    Pair* const pairs = lists + given.worker * room;
    const int64_t reach = min_of(given.end + ahead, job.count);
    lister.list(lister.lister, given.begin, reach, pairs);
    for (int64_t i = reach; i < given.end + ahead; ++i) pairs[i - given.begin] = {};
    const Listed piece{given, pairs, ahead};
    Real* const own = scratch + piece.worker * pitch;
    if (job.rows.widest == 1 && job.heads > 1 && job.gates.data == nullptr) {
      return with_types_of<Real>(job.rows.dtype, job.upstream.dtype, [&]<class T, class U>(T, U) {
        multiply_columns<T, U>(job, piece, converter(cpu, job.out.dtype, dtype_of<Real>()), own);
      });
    }
    if (job.rows.widest <= most_narrow_width) {
      return with_real_type(job.rows.dtype, [&]<class T>(T) {
        if (job.gates.data != nullptr) return multiply_narrow<T, Real, true>(job, piece);
        with_real_type(job.upstream.dtype,
                       [&]<class U>(U) { multiply_narrow<T, U, false>(job, piece); });
      });
    }
    for (int64_t i = piece.begin; i < piece.end; ++i) {
      const Pair pair = piece[i], later = piece.later(i);
      prefetch_row(later.row, job.heads * later.width * job.rows.bytes);
      prefetch_row(later.upstream, job.heads * later.width * job.upstream.bytes);
      const int64_t width = pair.width, dim = job.heads * width;
      const Real* const row = Widener<Real>{widen_row, dim}(pair.row, own);
      const Real* upstream = Widener<Real>{widen_upstream, dim}(pair.upstream, own + widest);
      if (job.gates.data != nullptr) {
        for (int64_t head = 0, j = 0; head < job.heads; ++head) {
          const Real weight = number_at<Real>(job.gates.even_row(i, head), job.gates.dtype);
          for (; j < (head + 1) * width; ++j)
            own[widest + j] = gated(upstream[j], upstream[dim + j], weight, row[j], job.rows.dtype);
        }
        upstream = own + widest;
      }
      for (int64_t head = 0; head < job.heads; ++head) {
        store_number(job.out.even_row(i, head), job.out.dtype,
                     dot(row + head * width, upstream + head * width, width));
      }
    }
  });
}

}  // namespace

template <>
void multiply(Cpu<simd::isa> cpu, const Dots& job, AnyLister lister, Arena& arena) {
  with_dtype<float, double>(job.sums_type(),
                            [&]<class Real>(Real) { multiply_in<Real>(cpu, job, lister, arena); });
}

}  // namespace hotloop::rows
