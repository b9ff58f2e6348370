// The special-function unit, without the range checks that the math library puts around it.
#pragma once

#include "base.cuh"

namespace tvm_kernels::device {

/// 2^x within 2 units in the last place. A subnormal result is zero.
TK_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// 1 / x within 1 unit in the last place. Subnormals, given or returned, are zero.
TK_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace tvm_kernels::device
