// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct RmsNormArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& out = call.output("out");
  double eps = call.number("eps").value_or(1e-06);
  double weight_offset = call.number("weight_offset").value_or(0.0);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
  std::optional<DType> out_dtype = call.dtype("out_dtype", dtypes_named({"float16", "bfloat16", "float32"}));
};

struct AddRmsNormArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& residual = call.input("residual");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& out = call.output("out");
  const Tensor& residual_out = call.output("residual_out");
  double eps = call.number("eps").value_or(1e-06);
  double weight_offset = call.number("weight_offset").value_or(0.0);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
  std::optional<DType> out_dtype = call.dtype("out_dtype", dtypes_named({"float16", "bfloat16", "float32"}));
};

struct FusedRmsNormArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& residual = call.optional_input("residual");
  const Tensor& smooth_scale = call.optional_input("smooth_scale");
  const Tensor& static_scale = call.optional_input("static_scale");
  const Tensor& out_y = call.output("out.y");
  const Tensor& out_residual = call.optional_output("out.residual");
  const Tensor& out_scale = call.optional_output("out.scale");
  const Tensor& out_inv_rms = call.optional_output("out.inv_rms");
  const Tensor& out_unquantized = call.optional_output("out.unquantized");
  double eps = call.number("eps").value_or(1e-06);
  double weight_offset = call.number("weight_offset").value_or(0.0);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
  std::optional<DType> out_dtype = call.dtype("out_dtype", dtypes_named({"float16", "bfloat16", "float32"}));
  std::optional<DType> quant = call.dtype("quant", dtypes_named({"int8", "float8_e4m3fn", "float8_e5m2"}));
  std::optional<int64_t> group_size = call.integer("group_size");
  std::optional<double> static_scale_value = call.number("static_scale");
  const Tensor& scale_ub = call.optional_input("scale_ub");
  std::optional<double> scale_ub_value = call.number("scale_ub");
};

}  // namespace tvm_kernels
