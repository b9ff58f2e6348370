// Checks of the options that several operators take.
#pragma once

#include <cfloat>

#include "core/common.h"

namespace tvm_kernels {

inline float checked_eps(double eps) {
  if (eps < 0) value_error("eps is ", eps, ", expected 0 or more");
  return eps;
}

/// A number that kernels divide by.
inline float checked_divisor(const char* name, double value) {
  if (value < FLT_MIN) {
    value_error(name, " is ", value, ", expected a positive, normal float32 value");
  }
  return value;
}

}  // namespace tvm_kernels
