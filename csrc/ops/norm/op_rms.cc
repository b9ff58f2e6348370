// rms_norm, add_rms_norm and fused_rms_norm: three argument lists for one operation.
#include "args/rms_norm.h"
#include "ffi/options.h"
#include "ffi/quantizer.h"
#include "ffi/row_layout.h"
#include "ops/norm/params.h"

namespace tvm_kernels {
namespace {

constexpr const char* kLikeX = "the shape of x";
constexpr const char* kResultDType = "out_dtype, or the dtype of x";

struct Arrays {
  const Tensor &x, &weight, &y;
  const Tensor &residual = Tensor::absent(), &residual_out = Tensor::absent();
  const Tensor &scale = Tensor::absent(), &inv_rms = Tensor::absent();
  const Tensor& unquantized = Tensor::absent();
};

// The options that all three have.
NormParams read_options(const auto& a) {
  const bool stepwise = a.rounding == Rounding::kStepwise;
  const float offset = a.weight_offset;
  return {.eps = checked_eps(a.eps),
          .weight_offset = offset == 0 ? -0.0f : offset,  // Which keeps the sign of a zero weight.
          .rounds_norm = stepwise,
          .stepwise = stepwise,
          .result_dtype = a.out_dtype.value_or(a.x.dtype())};
}

void check_norm(const Arrays& a, NormParams& p) {
  a.x.dtype(kActivations).rank_between(1, kMaxRank, "[..., D]");
  a.residual.dtype(addable_to(a.x.dtype())).shape(a.x.shape(), kLikeX);
  p.hidden_dtype = a.residual ? wider(a.x.dtype(), a.residual.dtype()) : a.x.dtype();
  a.weight.dtype(kActivations).holds_rows_of(a.x);
  a.y.shape(a.x.shape(), kLikeX);
  if (a.residual_out && !a.residual) value_error("residual_out is given without residual");
  a.residual_out.dtype(p.hidden_dtype, "the wider of x and residual").shape(a.x.shape(), kLikeX);
  a.inv_rms.dtype(DType::kFloat32).shape(Shape(a.x.leading_shape(), {1}), "one per row of x");
}

void run(Call& call, const Arrays& a, NormParams& p) {
  call.finish_checks();
  // Rows of no elements still have their statistics.
  if (a.x.elements() == 0 && a.scale.elements() == 0 && a.inv_rms.elements() == 0) return;
  const int64_t width = a.x.size(-1);
  p.inverse_width = width > 0 ? 1.0 / width : 0;

  RowLayout layout(p.rows, a.x.leading_shape(), width);
  layout.bind(p.y, a.y);
  layout.bind(p.x, a.x);
  layout.bind(p.addend, a.residual);
  layout.bind(p.sum_out, a.residual_out);
  layout.bind(p.weight, a.weight);
  layout.bind(p.quant.scales, a.scale);
  layout.bind(p.inv_rms, a.inv_rms);
  layout.bind(p.unquantized, a.unquantized);
  layout.for_each_launch([&] { call.run(p); });
}

void run_unquantized(Call& call, const Arrays& a, NormParams p) {
  check_norm(a, p);
  a.y.dtype(p.result_dtype, kResultDType);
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
                      .scale = a.out_scale,
                      .inv_rms = a.out_inv_rms,
                      .unquantized = a.out_unquantized};
  NormParams p = read_options(a);
  const QuantizerArgs quantizer = QuantizerArgs::of(a);
  if (!a.quant) {
    const char* stray = a.out_unquantized ? "return_unquantized" : quantizer.any_given();
    if (stray) value_error(stray, " is given without quant, expected ", kQuantized.text());
    return run_unquantized(call, arrays, p);
  }
  check_norm(arrays, p);
  p.family = NormFamily::kQuantized;
  p.quant = check_quantizer(call, quantizer, a.x);
  a.out_unquantized.dtype(p.result_dtype, kResultDType).shape(a.x.shape(), kLikeX);
  run(call, arrays, p);
}

}  // namespace

TK_EXPORT_OPERATOR(rms_norm)
TK_EXPORT_OPERATOR(add_rms_norm)
TK_EXPORT_OPERATOR(fused_rms_norm)

}  // namespace tvm_kernels
