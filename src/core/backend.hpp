// The back ends. An operation overloads one function on these tags, and Call picks the overload.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hotloop/core/context.hpp"

namespace hotloop {

enum class Isa : std::uint8_t { baseline, avx2, avx512 };

/// Each *.cpu.cpp file is compiled once per instruction set and defines one specialisation.
template <Isa>
struct Cpu {
  int threads;
};

/// The device is current while a back end runs. HOTLOOP_GPU_PATH can lower its limits.
struct Cuda {
  int device;
  Stream stream;
  int multiprocessors;
  std::size_t shared_bytes;  ///< The most that one block can ask for.
  bool hopper;               ///< Whether to use the kernels for compute capability 9.0.
  int resident_threads;      ///< The most that one multiprocessor holds.
  int batch = 1;             ///< Each grid is repeated this many times, along y. See batch.hpp.
};

/// The widest instruction set that was built and that this processor has, unless HOTLOOP_ISA names
/// another. Throws ValueError if that one cannot run here.
Isa chosen_isa();

const char* name_of(Isa isa);

}  // namespace hotloop
