// What a kernel can do while the previous one still runs.
#pragma once

#include <tvm_kernels/device/dependency.cuh>
#include <tvm_kernels/device/global.cuh>

namespace tvm_kernels::cuda {

using namespace device;

/// Brings a kernel parameter into the constant cache, where each line's first use would otherwise
/// be a miss on the critical path.
template <class Params>
TK_DEVICE void warm_up(const Params& params) {
  constexpr int kLineWords = 16;
  uint32 mix = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Params) / 4; i += kLineWords) mix ^= reinterpret_cast<const uint32*>(&params)[i];
  if (mix == 0x9e3779b9) __nanosleep(0);  // Any harmless use, so that the loads are kept.
}

}  // namespace tvm_kernels::cuda
