// The second launch of attention whose sequences were cut.
#pragma once

#include "attention/schedule.cuh"
#include "cuda/runtime.h"

namespace tvm_kernels::cuda {

/// What a kernel leaves of its multiprocessors to the merge, while it runs.
enum class Room { kSome, kNone };

/// Merges the pieces that a kernel with this schedule left in the scratch memory, if it leaves any.
void launch_merge(const AttentionParams& p, const SchedulePlan& schedule, const Launcher& launcher,
                  Room room = Room::kSome);

}  // namespace tvm_kernels::cuda
