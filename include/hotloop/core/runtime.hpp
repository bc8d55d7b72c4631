// The process-wide state: threads, recorded GPU errors, and what was built and found.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace hotloop {

/// Waits for every GPU that the library has used. Then, if a kernel met a bad value, throws for
/// the lowest position in the first call that did, and forgets it. The error is the one that the
/// CPU would have thrown: IndexError for an index out of range, or else ValueError.
void synchronize();

/// Receives the warning given, once, by a call that finds such an error still unreported. The
/// default prints to standard error; null restores it.
void set_warning_handler(void (*handler)(const char* message));

/// Called about ten times a second, on the calling thread, during the CPU work that can be long:
/// sparse analysis, factoring and solves, whole minimisations, and the work on patches and fields.
/// It stops the call by throwing. The outputs are then unspecified, and Factors that were being
/// refactored must be so again. Null, the default, turns it off.
void set_interrupt_check(void (*check)());

/// Threads that a CPU call uses: OpenMP's count unless set here, and 1 in a forked child.
int threads();

/// Sets that count for the whole process. 0 goes back to OpenMP's.
void set_threads(int count);

struct GpuInfo {
  int index;  ///< For Device::cuda.
  std::string name;
  int compute_capability;  ///< 90 for 9.0.
  std::size_t memory_bytes;
};

struct Info {
  std::string version;
  std::string instruction_set;  ///< "baseline", "avx2" or "avx512". HOTLOOP_ISA forces one.
  int threads;
  bool openmp;
  std::string cuda_version;   ///< Of the toolkit that built the kernels; empty if there are none.
  std::vector<GpuInfo> gpus;  ///< Those that can be used: compute capability 8.0 or later.
  std::string why_no_gpu;     ///< Empty if there is one.
};

/// Starts the CUDA driver, if there is one. Loading the library and CPU calls never do.
Info info();

}  // namespace hotloop
