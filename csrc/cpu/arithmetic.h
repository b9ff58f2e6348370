// The floating-point mode that the library computes in, whatever its caller's.
#pragma once

#include <fenv.h>

namespace tvm_kernels::cpu {

/// Until the end of the scope, this thread rounds to nearest, keeps subnormals and does not trap.
/// XLA flushes subnormals around its calls, and PyTorch does on request. A thread that starts
/// inherits the mode, so OpenMP's workers, which PyTorch shares, must start within such a scope.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    fegetmode(&callers_);
    fesetmode(FE_DFL_MODE);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { fesetmode(&callers_); }

 private:
  femode_t callers_;
};

}  // namespace tvm_kernels::cpu
