// The launches of the two GPU kernels. Each dtype has a file of its own, to compile in parallel.
#pragma once

#include "cuda/runtime.h"
#include "ops/prefill_attention/params.h"

namespace tvm_kernels::cuda {

/// For queries of the 16-bit type T, with contiguous rows and an aligned result. Launches
/// nothing, and returns false, for heads above 256 and layouts that TMA cannot load.
template <class T>
bool try_hopper(const PrefillParams& p, const Launcher& launcher);

/// For any call whose queries have the type T.
template <class T>
void run_portable(const PrefillParams& p, const Launcher& launcher);

}  // namespace tvm_kernels::cuda
