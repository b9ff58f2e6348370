#include "ops/decode_attention/group_attention.cuh"

namespace tvm_kernels::cuda {
namespace {

/// The registers leave the merge room to start beside it.
__global__ void __maxnreg__(216) group_kernel(const __grid_constant__ AttentionParams p,
                                              const __grid_constant__ TensorCorePlan plan) {
  extern __shared__ __align__(1024) char shared_tiles[];
  attend_share<GroupAttention>(p, plan, shared_tiles);
}

}  // namespace

TensorCoreKernel select_group_kernel() { return group_kernel; }

}  // namespace tvm_kernels::cuda
