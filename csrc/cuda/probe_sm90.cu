#include "cuda/probe.h"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "A *_sm90.cu file is for sm_90a alone."
#endif

namespace tvm_kernels::cuda {

static __global__ void probe_sm90() {}

const void* probe_kernel_sm90() { return reinterpret_cast<const void*>(probe_sm90); }

}  // namespace tvm_kernels::cuda
