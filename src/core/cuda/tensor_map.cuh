// Hopper's tensor memory accelerator, which copies a box of a matrix between global and shared
// memory at one thread's request. Only files that are built for Hopper may include this.
#pragma once

#include <cuda.h>

#include "core/cuda/hopper.cuh"
#include "core/cuda/launch.cuh"

namespace hotloop::gpu {

/// A matrix, in boxes whose rows are 128 bytes. In shared memory they are swizzled as
/// describe_matrix() wants. What lies outside the matrix is loaded as zeros, and is not stored. A
/// kernel must take this as a __grid_constant__ argument.
struct TensorMap {
  CUtensorMap map;

  /// The address and `row_bytes` are multiples of 16.
  static TensorMap of_bfloat16(const void* data, int64_t rows, int64_t columns, int64_t row_bytes,
                               int box_rows) {
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        driver_function("cuTensorMapEncodeTiled"));
    const cuuint64_t sizes[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
    const auto stride = static_cast<cuuint64_t>(row_bytes);
    const cuuint32_t box[] = {64, static_cast<cuuint32_t>(box_rows)};
    const cuuint32_t steps[] = {1, 1};
    TensorMap result{};
    const CUresult status =
        encode(&result.map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void*>(data), sizes,
               &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    check(static_cast<cudaError_t>(status), "describing a matrix");  // The two share their codes.
    return result;
  }

  /// Starts loading the box whose corner is there. It reports all its bytes to the barrier.
  __device__ void load(void* shared, BulkBarrier& barrier, int row, int column) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
        : "memory");
  }

  /// The same, to that place and that barrier in each of a cluster's blocks.
  __device__ void multicast(void* shared, BulkBarrier& barrier, int row, int column,
                            int blocks) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)),
        "h"(static_cast<std::uint16_t>((1 << blocks) - 1))
        : "memory");
  }

  /// Starts storing a box.
  __device__ void store(const void* shared, int row, int column) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(column), "r"(row), "r"(shared_address(shared))
        : "memory");
  }
};

/// Waits until all but the newest `Pending` of this thread's stores have read their shared memory.
template <int Pending>
__device__ void await_tensor_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace hotloop::gpu
