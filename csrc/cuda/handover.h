// When a small kernel lets the next one start.
#pragma once

#include "cuda/runtime.h"

namespace tvm_kernels::cuda {

/// Whether a kernel that is launched now should release the next one before its own wait. Between
/// two products, the second then takes each multiprocessor as the first leaves it, and prefetches
/// its weights. Among small kernels, many would pile up, unevenly. So it holds only where this
/// thread's last launch had multiprocessors to itself. No result depends on it.
bool should_release_early(const Device& device);

}  // namespace tvm_kernels::cuda
