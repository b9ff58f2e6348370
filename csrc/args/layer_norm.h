// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct LayerNormArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& bias = call.optional_input("bias");
  const Tensor& out = call.output("out");
  double eps = call.number("eps").value_or(1e-05);
};

struct NormModulateArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& scale = call.optional_input("scale");
  const Tensor& shift = call.optional_input("shift");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& bias = call.optional_input("bias");
  const Tensor& out = call.output("out");
  Norm norm = call.choice<Norm>("norm", kNormTexts).value_or(Norm::kLayer);
  double eps = call.number("eps").value_or(1e-06);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
};

struct GateAddNormModulateArgs {
  Call& call;
  const Tensor& residual = call.input("residual");
  const Tensor& update = call.input("update");
  const Tensor& gate = call.optional_input("gate");
  const Tensor& scale = call.optional_input("scale");
  const Tensor& shift = call.optional_input("shift");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& bias = call.optional_input("bias");
  const Tensor& out = call.output("out");
  const Tensor& residual_out = call.output("residual_out");
  Norm norm = call.choice<Norm>("norm", kNormTexts).value_or(Norm::kLayer);
  double eps = call.number("eps").value_or(1e-06);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
};

}  // namespace tvm_kernels
