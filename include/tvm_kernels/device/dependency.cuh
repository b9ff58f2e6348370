// Programmatic dependent launch: a kernel starts while the one before it in the stream still runs.
// Both functions do nothing before compute capability 9.0, or in a launch that did not ask for it.
#pragma once

#include "base.cuh"

namespace tvm_kernels::device {

/// Waits until the previous kernel has ended and its writes are visible. Read and write no global
/// memory before it, weights and scales included.
TK_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start, up to its own wait, once every block has called this or ended.
TK_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace tvm_kernels::device
