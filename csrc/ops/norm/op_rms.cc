// rms_norm, add_rms_norm and fused_rms_norm: three argument lists for one operation.
#include "args/rms_norm.h"
#include "ffi/options.h"
#include "ffi/row_layout.h"
#include "ops/norm/params.h"

namespace tvm_kernels {
namespace {

constexpr const char* kLikeX = "the shape of x";
constexpr const char* kLastAxis = "the last axis of x";

struct Arrays {
  const Tensor &x, &weight, &y;
  const Tensor &residual = Tensor::absent(), &residual_out = Tensor::absent();
  const Tensor &smooth_scale = Tensor::absent(), &static_scale = Tensor::absent();
  const Tensor &scale = Tensor::absent(), &inv_rms = Tensor::absent();
  const Tensor& unquantized = Tensor::absent();
};

// The options that all three have.
NormParams read_options(const auto& a, DType quant = DType::kNone) {
  const bool stepwise = a.rounding == Rounding::kStepwise;
  const float offset = a.weight_offset;
  return {.eps = checked_eps(a.eps),
          .weight_offset = offset == 0 ? -0.0f : offset,  // Which keeps the sign of a zero weight.
          .rounds_norm = stepwise,
          .stepwise = stepwise,
          .result_dtype = a.out_dtype.value_or(a.x.dtype()),
          .quant = quant};
}

void check_norm(const Arrays& a, NormParams& p) {
  a.x.dtype(kActivations).rank_between(1, kMaxRank, "[..., D]");
  a.residual.dtype(addable_to(a.x.dtype())).shape(a.x.shape(), kLikeX);
  p.hidden_dtype = a.residual ? wider(a.x.dtype(), a.residual.dtype()) : a.x.dtype();

  DTypeSet weight_dtypes{a.x.dtype(), p.result_dtype, DType::kFloat32};
  if (a.residual) weight_dtypes = {weight_dtypes, a.residual.dtype()};
  a.weight.dtype(weight_dtypes).shape(Shape{a.x.size(-1)}, kLastAxis);

  if (p.quant == DType::kNone) a.y.dtype(p.result_dtype, "out_dtype, or the dtype of x");
  a.y.shape(a.x.shape(), kLikeX);
  if (a.residual_out && !a.residual) value_error("residual_out is given without residual");
  a.residual_out.dtype(p.hidden_dtype, "the wider of x and residual").shape(a.x.shape(), kLikeX);
  a.inv_rms.dtype(DType::kFloat32).shape(Shape(a.x.leading_shape(), {1}), "one per row of x");
}

void check_quantization(const Arrays& a, std::optional<int64_t> group_size,
                        std::optional<double> fixed_scale, NormParams& p) {
  const bool is_static = a.static_scale || fixed_scale;
  if (p.quant == DType::kNone) {
    const char* stray = a.smooth_scale  ? "smooth_scale"
                        : is_static     ? "static_scale"
                        : group_size    ? "group_size"
                        : a.unquantized ? "return_unquantized"
                        : a.scale       ? a.scale.name()
                                        : nullptr;
    if (stray) value_error(stray, " is given without quant, expected ", kQuantized.text());
    return;
  }
  const int64_t width = a.x.size(-1);
  a.y.dtype(p.quant == DType::kInt8 ? DTypeSet(p.quant) : DTypeSet{p.quant, DType::kUInt8},
            "quant");
  a.smooth_scale.dtype(DType::kFloat32).shape(Shape{width}, kLastAxis);
  a.unquantized.dtype(p.result_dtype, "out_dtype, or the dtype of x").shape(a.x.shape(), kLikeX);

  if (is_static) {
    if (group_size) value_error("static_scale and group_size are both given, expected one of them");
    if (a.static_scale && fixed_scale) value_error("static_scale is both an array and a number");
    if (a.scale) value_error(a.scale.name(), " is given, but static_scale returns no scale");
    a.static_scale.dtype(DType::kFloat32);
    if (a.static_scale && a.static_scale.elements() != 1) {
      value_error("static_scale has shape ", to_text(a.static_scale.shape()),
                  ", expected one element");
    }
    if (fixed_scale) p.fixed_scale = checked_divisor("static_scale", *fixed_scale);
    return;
  }
  if (group_size) {
    if ((*group_size != 32 && *group_size != 64 && *group_size != 128) ||
        width % *group_size != 0) {
      value_error("group_size is ", *group_size, ", expected 32, 64 or 128, dividing ", width, " (",
                  kLastAxis, ")");
    }
    p.group_size = *group_size;
  }
  if (!a.scale) type_error(a.scale.name(), " is None, expected an array (quant computes scales)");
  a.scale.dtype(DType::kFloat32)
      .shape(Shape(a.x.leading_shape(), {group_size ? width / *group_size : 1}),
             group_size ? "one per group of x" : "one per row of x");
}

void run(Call& call, const Arrays& a, NormParams& p) {
  call.finish_checks();
  // Rows of no elements still have their statistics.
  if (a.x.elements() == 0 && a.scale.elements() == 0 && a.inv_rms.elements() == 0) return;
  const int64_t width = a.x.size(-1);
  p.family = p.quant == DType::kNone ? NormFamily::kPlain : NormFamily::kQuantized;
  p.inverse_width = width > 0 ? 1.0 / width : 0;
  p.weight = a.weight.row();
  p.smooth_scale = a.smooth_scale.row();
  p.static_scale = a.static_scale.row();

  RowLayout layout(p.rows, a.x.leading_shape(), width);
  layout.bind(p.y, a.y);
  layout.bind(p.x, a.x);
  layout.bind(p.addend, a.residual);
  layout.bind(p.sum_out, a.residual_out);
  layout.bind(p.scale, a.scale);
  layout.bind(p.inv_rms, a.inv_rms);
  layout.bind(p.unquantized, a.unquantized);
  layout.for_each_launch([&] { call.run(p); });
}

void run_unquantized(Call& call, const Arrays& a, NormParams p) {
  check_norm(a, p);
  run(call, a, p);
}

void rms_norm(Call& call, const RmsNormArgs& a) {
  run_unquantized(call, {.x = a.x, .weight = a.weight, .y = a.out}, read_options(a));
}

void add_rms_norm(Call& call, const AddRmsNormArgs& a) {
  const Arrays arrays{.x = a.x,
                      .weight = a.weight,
                      .y = a.out,
                      .residual = a.residual,
                      .residual_out = a.residual_out};
  run_unquantized(call, arrays, read_options(a));
}

void fused_rms_norm(Call& call, const FusedRmsNormArgs& a) {
  const Arrays arrays{.x = a.x,
                      .weight = a.weight,
                      .y = a.out_y,
                      .residual = a.residual,
                      .residual_out = a.out_residual,
                      .smooth_scale = a.smooth_scale,
                      .static_scale = a.static_scale,
                      .scale = a.out_scale,
                      .inv_rms = a.out_inv_rms,
                      .unquantized = a.out_unquantized};
  call.forbid_in_place(a.static_scale);
  NormParams p = read_options(a, a.quant.value_or(DType::kNone));
  check_norm(arrays, p);
  check_quantization(arrays, a.group_size, a.static_scale_value, p);
  run(call, arrays, p);
}

}  // namespace

TK_EXPORT_OPERATOR(rms_norm)
TK_EXPORT_OPERATOR(add_rms_norm)
TK_EXPORT_OPERATOR(fused_rms_norm)

}  // namespace tvm_kernels
