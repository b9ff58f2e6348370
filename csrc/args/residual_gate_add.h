// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct ResidualGateAddArgs {
  Call& call;
  const Tensor& residual = call.input("residual");
  const Tensor& update = call.input("update");
  const Tensor& gate = call.input("gate");
  const Tensor& out = call.output("out");
};

}  // namespace tvm_kernels
