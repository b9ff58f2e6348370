// What a warp of the kernels for sm_90a does as one. `wgmma` needs the assembler to see that its
// lanes stay together.
#pragma once

#include <tvm_kernels/device/barrier.cuh>

namespace tvm_kernels::cuda {

using namespace device;

/// Lane 0's value.
TK_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900

/// For a buffer that only `wgmma` has read since the last named barrier: racecheck takes the
/// arrival for lane 0's alone.
template <int kStages>
TK_DEVICE void release_as_warp(Pipeline<kStages>& pipeline, uint32 turn) {
  __syncwarp();
  if (lane_index() == 0) pipeline.release(turn);
  __syncwarp();  // Or the assembler may take a loop that ends here for a divergent one.
}

#endif

}  // namespace tvm_kernels::cuda
