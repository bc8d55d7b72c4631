// KLU's refactor and solve over a batch, on every thread: the peer for the CPU's sparse solver.
// bench/sparse.py compiles this if SuiteSparse is installed. It is no part of the library.
#include <suitesparse/klu.h>

#include <chrono>
#include <cstddef>

// Overwrites each row of `x`, a right-hand side, with its solution, and returns the seconds taken
// after the first factorisation. KLU takes columns, so the CSR matrix is solved as its transpose.
extern "C" double time_klu(int n, int* indptr, int* indices, double* values, double* x, int systems,
                           [[maybe_unused]] int threads) {
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
#pragma omp parallel num_threads(threads)
  {
    klu_common common;
    klu_defaults(&common);
    klu_symbolic* symbolic = klu_analyze(n, indptr, indices, &common);
    klu_numeric* numeric = klu_factor(indptr, indices, values, symbolic, &common);
#pragma omp barrier
#pragma omp single
    start = std::chrono::steady_clock::now();
#pragma omp for
    for (std::ptrdiff_t system = 0; system < systems; ++system) {
      klu_refactor(indptr, indices, values + system * indptr[n], symbolic, numeric, &common);
      klu_tsolve(symbolic, numeric, n, 1, x + system * n, &common);
    }
#pragma omp single
    end = std::chrono::steady_clock::now();
    klu_free_numeric(&numeric, &common);
    klu_free_symbolic(&symbolic, &common);
  }
  return std::chrono::duration<double>(end - start).count();
}
