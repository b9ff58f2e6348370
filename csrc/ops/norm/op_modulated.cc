// layer_norm, norm_modulate and gate_add_norm_modulate.
#include <numeric>

#include "args/layer_norm.h"
#include "ffi/options.h"
#include "ffi/row_layout.h"
#include "ops/norm/params.h"

namespace tvm_kernels {
namespace {

struct Arrays {
  const Tensor &x, &weight, &bias, &y;
  const Tensor &scale = Tensor::absent(), &shift = Tensor::absent();
  const Tensor &update = Tensor::absent(), &gate = Tensor::absent();
  const Tensor& residual_out = Tensor::absent();
};

void check(const Arrays& a, const char* like_x, const char* last_axis) {
  a.x.dtype(kActivations).rank_between(1, kMaxRank, "[..., D]");
  a.update.dtype(addable_to(a.x.dtype())).shape(a.x.shape(), like_x);
  const DTypeSet dtypes{a.x.dtype(), a.update ? a.update.dtype() : a.x.dtype(), DType::kFloat32};
  for (const Tensor* array : {&a.gate, &a.scale, &a.shift}) {
    array->dtype(dtypes).broadcasts_to(a.x.shape(), like_x);
  }
  for (const Tensor* array : {&a.weight, &a.bias}) {
    array->dtype(dtypes).shape(Shape{a.x.size(-1)}, last_axis);
  }
  for (const Tensor* array : {&a.y, &a.residual_out}) {
    array->dtype(a.x.dtype()).shape(a.x.shape(), like_x);
  }
}

// A GPU's partial sums of a constant row are multiples of it, by at most 256 or by a multiple of
// gcd(width, 256). They are exact if that factor fits the bits that float32 has to spare.
bool may_round_sum(DType dtype, int64_t width) {
  const int64_t spare = dtype == DType::kBFloat16 ? 1 << 16 : 1 << 13;
  return dtype == DType::kFloat32 || width / std::gcd(width, 256) > spare;
}

void run(Call& call, const Arrays& a, Norm norm, double eps, Rounding rounding) {
  NormParams p{.eps = checked_eps(eps)};
  call.finish_checks();
  if (a.x.elements() == 0) return;
  p.centered = norm == Norm::kLayer;
  p.may_round_sum = p.centered && may_round_sum(a.x.dtype(), a.x.size(-1));
  p.stepwise = rounding == Rounding::kStepwise;
  p.family = NormFamily::kModulated;
  p.hidden_dtype = p.result_dtype = a.x.dtype();
  p.product_dtype = a.gate ? wider(a.update.dtype(), a.gate.dtype()) : DType::kFloat32;
  p.inverse_width = 1.0 / a.x.size(-1);
  p.weight_offset = -0.0f;
  // Eager code has one kernel for a whole layer norm, and several for an RMS norm.
  p.rounds_norm = p.stepwise && !p.centered;

  // The multiplier and the shift are loaded early, so without them the weight and bias go there.
  const bool is_plain = !a.scale && !a.shift && !p.stepwise;
  p.multiplier_offset = is_plain ? -0.0f : 1;
  if (!is_plain) p.weight = a.weight.row(), p.bias = a.bias.row();
  RowLayout layout(p.rows, a.x.leading_shape(), a.x.size(-1));
  layout.bind(p.y, a.y);
  layout.bind(p.x, a.x);
  layout.bind(p.addend, a.update);
  layout.bind(p.sum_out, a.residual_out);
  layout.bind(p.gate, a.gate);
  layout.bind(p.multiplier, is_plain ? a.weight : a.scale);
  layout.bind(p.shift, is_plain ? a.bias : a.shift);
  layout.for_each_launch([&] { call.run(p); });
}

void layer_norm(Call& call, const LayerNormArgs& a) {
  const Arrays arrays{.x = a.x, .weight = a.weight, .bias = a.bias, .y = a.out};
  check(arrays, "the shape of x", "the last axis of x");
  run(call, arrays, Norm::kLayer, a.eps, Rounding::kOnce);
}

void norm_modulate(Call& call, const NormModulateArgs& a) {
  const Arrays arrays{
      .x = a.x, .weight = a.weight, .bias = a.bias, .y = a.out, .scale = a.scale, .shift = a.shift};
  check(arrays, "the shape of x", "the last axis of x");
  run(call, arrays, a.norm, a.eps, a.rounding);
}

void gate_add_norm_modulate(Call& call, const GateAddNormModulateArgs& a) {
  const Arrays arrays{.x = a.residual,
                      .weight = a.weight,
                      .bias = a.bias,
                      .y = a.out,
                      .scale = a.scale,
                      .shift = a.shift,
                      .update = a.update,
                      .gate = a.gate,
                      .residual_out = a.residual_out};
  check(arrays, "the shape of residual", "the last axis of residual");
  run(call, arrays, a.norm, a.eps, a.rounding);
}

}  // namespace

TK_EXPORT_OPERATOR(layer_norm)
TK_EXPORT_OPERATOR(norm_modulate)
TK_EXPORT_OPERATOR(gate_add_norm_modulate)

}  // namespace tvm_kernels
