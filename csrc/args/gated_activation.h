// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct GatedActivationArgs {
  Call& call;
  const Tensor& gate = call.input("gate");
  const Tensor& up = call.optional_input("up");
  const Tensor& out = call.output("out");
  Activation activation = call.choice<Activation>("activation", kActivationTexts).value_or(Activation::kSilu);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
};

}  // namespace tvm_kernels
