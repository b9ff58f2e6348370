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

struct LayerNormQuantizeArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& bias = call.optional_input("bias");
  const Tensor& smooth_scale = call.optional_input("smooth_scale");
  const Tensor& static_scale = call.optional_input("static_scale");
  const Tensor& scale_ub = call.optional_input("scale_ub");
  const Tensor& out_y = call.output("out.y");
  const Tensor& out_scale = call.optional_output("out.scale");
  std::optional<DType> quant = call.dtype("quant", dtypes_named({"int8", "float8_e4m3fn", "float8_e5m2"}));
  double eps = call.number("eps").value_or(1e-05);
  std::optional<double> static_scale_value = call.number("static_scale");
  std::optional<int64_t> group_size = call.integer("group_size");
  std::optional<double> scale_ub_value = call.number("scale_ub");
};

struct NormModulateQuantizeArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& scale = call.optional_input("scale");
  const Tensor& shift = call.optional_input("shift");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& bias = call.optional_input("bias");
  const Tensor& smooth_scale = call.optional_input("smooth_scale");
  const Tensor& static_scale = call.optional_input("static_scale");
  const Tensor& scale_ub = call.optional_input("scale_ub");
  const Tensor& out_y = call.output("out.y");
  const Tensor& out_scale = call.optional_output("out.scale");
  std::optional<DType> quant = call.dtype("quant", dtypes_named({"int8", "float8_e4m3fn", "float8_e5m2"}));
  Norm norm = call.choice<Norm>("norm", kNormTexts).value_or(Norm::kLayer);
  double eps = call.number("eps").value_or(1e-06);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
  std::optional<double> static_scale_value = call.number("static_scale");
  std::optional<int64_t> group_size = call.integer("group_size");
  std::optional<double> scale_ub_value = call.number("scale_ub");
};

struct GateAddNormModulateQuantizeArgs {
  Call& call;
  const Tensor& residual = call.input("residual");
  const Tensor& update = call.input("update");
  const Tensor& gate = call.optional_input("gate");
  const Tensor& scale = call.optional_input("scale");
  const Tensor& shift = call.optional_input("shift");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& bias = call.optional_input("bias");
  const Tensor& smooth_scale = call.optional_input("smooth_scale");
  const Tensor& static_scale = call.optional_input("static_scale");
  const Tensor& scale_ub = call.optional_input("scale_ub");
  const Tensor& out_y = call.output("out.y");
  const Tensor& out_residual = call.output("out.residual");
  const Tensor& out_scale = call.optional_output("out.scale");
  std::optional<DType> quant = call.dtype("quant", dtypes_named({"int8", "float8_e4m3fn", "float8_e5m2"}));
  Norm norm = call.choice<Norm>("norm", kNormTexts).value_or(Norm::kLayer);
  double eps = call.number("eps").value_or(1e-06);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
  std::optional<double> static_scale_value = call.number("static_scale");
  std::optional<int64_t> group_size = call.integer("group_size");
  std::optional<double> scale_ub_value = call.number("scale_ub");
};

}  // namespace tvm_kernels
