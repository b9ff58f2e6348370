#include "cuda/memory.h"

#include "cuda/runtime.h"
#include "cuda/status.h"

namespace tvm_kernels::cuda {

void* allocate(int id, size_t bytes) {
  require_device(id);
  const DeviceGuard guard(id);
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status != cudaErrorMemoryAllocation) check(status, "allocate a result");
  return data;
}

void release(int id, void* data) noexcept try {
  const DeviceGuard guard(id);
  cudaFree(data);
} catch (const Error&) {  // CUDA has shut down or failed, and the memory has gone with it.
}

void copy(int id, void* stream, void* to, const void* from, size_t bytes) {
  const DeviceGuard guard(id);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
        "copy");
}

}  // namespace tvm_kernels::cuda
