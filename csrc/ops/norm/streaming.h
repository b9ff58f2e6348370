#pragma once

#include "cuda/runtime.h"
#include "ops/norm/params.h"

namespace tvm_kernels::cuda {

/// For contiguous rows in a compact space. Launches nothing, and returns false, if a cluster has no
/// room for one.
bool try_streaming(const NormParams& p, const Launcher& launcher);

}  // namespace tvm_kernels::cuda
