// The launch of operators that treat every element alike: one vector per thread, numbered across
// rows, so that no width leaves threads idle.
#pragma once

#include "core/rows.h"
#include "cuda/row_access.cuh"
#include "cuda/runtime.h"

namespace tvm_kernels::cuda {

constexpr int kElementwiseThreads = 256;

inline LaunchShape elementwise_shape(const RowSpace& rows, int elements) {
  const int64_t vectors = rows.count * ceil_div<int64_t>(rows.width, elements);
  return {ceil_div<int64_t>(vectors, kElementwiseThreads), kElementwiseThreads};
}

/// This thread's vector.
struct Place {
  TK_DEVICE Place(const RowSpace& rows, int elements) {
    const uint64_t vector = uint64_t(blockIdx.x) * kElementwiseThreads + threadIdx.x;
    const uint64_t row_vectors = ceil_div<uint64_t>(rows.width, elements);
    row = vector / row_vectors;
    column = (vector - row * row_vectors) * elements;
    inside = row < rows.count;
  }

  int64_t row, column;
  bool inside;
};

}  // namespace tvm_kernels::cuda
