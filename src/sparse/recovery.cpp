// The last resort for a system that the plan's pivots do not suit: Eigen's LU with partial
// pivoting, on the host and in double precision. Its answers are judged as they will be stored,
// rounded to the caller's type, by the same rule as all others.
#include "sparse/recovery.hpp"

#include <Eigen/SparseLU>
#include <algorithm>
#include "core/interrupt.hpp"

namespace hotloop::sparse {
namespace {

// One system's part of a batched array, which may be broadcast.
template <class Void>
BasicView<Void> system_of(const BasicView<Void>& array, int64_t system) {
  BasicView<Void> part(array.data, array.dtype, {}, {}, array.device);
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  if (array.shape[0] > 1)
    part.data = static_cast<Byte*>(array.data) + system * array.strides[0] * size_of(array.dtype);
  for (int axis = 1; axis < array.rank(); ++axis) {
    part.shape.push_back(array.shape[axis]);
    part.strides.push_back(array.strides[axis]);
  }
  return part;
}

template <class T>
std::vector<T> download(const View& array, Stream stream) {
  std::vector<T> values(array.size());
  copy(array, {values.data(), array.shape}, stream);
  return values;
}

template <class Wide>
using Vector = Eigen::Matrix<Wide, Eigen::Dynamic, 1>;

struct Verdict {
  Status status;
  double error;
  bool plausible = false;  // Its residual is small beside r, and not just beside x.
};

// A system with each equation divided by its 1-norm: what the error is defined on, and also what
// makes the sizes of candidate pivots comparable.
template <class Wide>
class PivotedLu {
 public:
  template <class T>
  PivotedLu(const HostStructure& structure, const Solve& job, const std::vector<T>& values)
      : job_(job), matrix_(structure.n, structure.n) {
    const BasicLines<Owned>& equations = job.transposed() ? structure.columns : structure.rows;
    const BasicLines<Owned>& unknowns = job.transposed() ? structure.rows : structure.columns;
    std::vector<Eigen::Triplet<Wide>> entries;
    for (int32_t i = 0; i < structure.n; ++i) {
      for (int32_t e = equations.start[i]; e < equations.start[i + 1]; ++e) {
        const Entry entry = equations.entries[e];
        for (int32_t source = entry.source; source != none;
             source = structure.has_repeats ? structure.next_repeat[source] : none) {
          const Wide value(values[source]);
          entries.emplace_back(
              i, unknowns.line_of[entry.other],
              job.transpose == Transpose::conjugate ? Eigen::numext::conj(value) : value);
        }
      }
    }
    matrix_.setFromTriplets(entries.begin(), entries.end());
    norms_ = matrix_.cwiseAbs() * Eigen::VectorXd::Ones(structure.n);
    if (norms_.minCoeff() == 0) return;
    lu_.compute(Eigen::SparseMatrix<Wide>(norms_.cwiseInverse().asDiagonal() * matrix_));
    singular_ = lu_.info() != Eigen::Success;
  }

  template <class T>
  Verdict solve(const T* rhs, T* x) const {
    Verdict best{Status::singular, infinity<double>};
    if (singular_) return best;
    const Vector<Wide> r = Eigen::Map<const Vector<T>>(rhs, matrix_.rows()).template cast<Wide>();
    const double rhs_size = size(r.cwiseQuotient(norms_));
    Vector<Wide> trial = Vector<Wide>::Zero(r.size());
    Vector<Wide> residual = r.cwiseQuotient(norms_);
    for (int pass = 0; pass <= job_.max_refinements && best.status != Status::solved; ++pass) {
      const Vector<T> rounded = (trial + lu_.solve(residual)).template cast<T>();
      trial = rounded.template cast<Wide>();
      residual = (r - matrix_ * trial).cwiseQuotient(norms_);
      if (!trial.allFinite() || !residual.allFinite()) break;
      const double miss = size(residual);
      const double error = backward_error_of(miss, size(trial), rhs_size);
      const bool plausible = miss <= most_relative_residual * rhs_size;
      const bool solved = plausible && error <= job_.tolerance;
      if (!solved && !(error < best.error)) break;
      best = {solved ? Status::solved : Status::inaccurate, error, plausible};
      Eigen::Map<Vector<T>>(x, r.size()) = rounded;
    }
    return best;
  }

 private:
  static double size(const Vector<Wide>& vector) { return vector.cwiseAbs().maxCoeff(); }

  const Solve& job_;
  Eigen::SparseMatrix<Wide> matrix_;
  Eigen::VectorXd norms_;
  Eigen::SparseLU<Eigen::SparseMatrix<Wide>> lu_;
  bool singular_ = true;
};

template <class T>
void recover_all(const HostStructure& structure, const Solve& job, const View& values,
                 const View& rhs, const Result& result, Stream stream) {
  using Real = typename Eigen::NumTraits<T>::Real;
  using Wide = std::conditional_t<std::is_same_v<T, Real>, double, std::complex<double>>;
  const std::vector<Status> statuses = download<Status>(result.status, stream);
  for (int64_t system = 0; system < job.systems; ++system) {
    if (statuses[system] != Status::inaccurate && statuses[system] != Status::singular) continue;
    poll_interrupt();
    const PivotedLu<Wide> lu(structure, job, download<T>(system_of(values, system), stream));
    const std::vector<T> sides = download<T>(system_of(rhs, system), stream);
    std::vector<T> x(sides.size());
    Verdict worst{Status::solved, 0, true};
    for (std::size_t start = 0; start < x.size(); start += structure.n) {
      const Verdict verdict = lu.solve(&sides[start], &x[start]);
      worst = {std::max(worst.status, verdict.status), std::max(worst.error, verdict.error),
               worst.plausible && verdict.plausible};
    }

    // A zero pivot with a free choice of pivots settles it. Otherwise the better answer stays, and
    // a huge x is no better than none.
    const MutableView error_view = system_of(result.backward_error, system);
    auto error = static_cast<Real>(worst.error);
    const bool better = statuses[system] == Status::singular
                            ? worst.plausible
                            : error < download<Real>(error_view, stream)[0];
    if (worst.status == Status::inaccurate && !better) continue;
    if (worst.status == Status::singular) {
      error = not_a_number<Real>;
      std::ranges::fill(x, T(error) * error);
    }
    const MutableView x_view = system_of(result.x, system);
    copy({x.data(), x_view.shape}, x_view, stream);
    copy({&worst.status, {}}, system_of(result.status, system), stream);
    copy({&error, {}}, error_view, stream);
  }
}

}  // namespace

void recover(const HostStructure& structure, const Solve& job, const View& values, const View& rhs,
             const Result& result, Stream stream) {
  with_dtype<double, float, std::complex<double>, std::complex<float>>(
      job.dtype, [&]<class T>(T) { recover_all<T>(structure, job, values, rhs, result, stream); });
}

}  // namespace hotloop::sparse
