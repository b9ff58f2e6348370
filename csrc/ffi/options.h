// Scalar arguments that several operators take.
#pragma once

#include "ffi/call.h"

namespace tvm_kernels {

inline float read_eps(Call& call, double fallback) {
  const double eps = call.number("eps").value_or(fallback);
  if (eps < 0) value_error("eps is ", eps, ", expected 0 or more");
  return eps;
}

inline bool read_stepwise(Call& call, const char* name = "rounding", bool fallback = false) {
  return call.choice(name, {"once", "stepwise"}, fallback) == 1;
}

}  // namespace tvm_kernels
