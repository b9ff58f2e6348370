// Turns the CUDA runtime's results into errors.
#pragma once

#include <cuda_runtime_api.h>

#include "core/common.h"

namespace tvm_kernels::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  runtime_error("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

}  // namespace tvm_kernels::cuda
