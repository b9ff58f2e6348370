#include "cuda/probe.h"

namespace tvm_kernels::cuda {

static __global__ void probe() {}

const void* probe_kernel() { return reinterpret_cast<const void*>(probe); }

}  // namespace tvm_kernels::cuda
