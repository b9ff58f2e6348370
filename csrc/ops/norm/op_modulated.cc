// layer_norm, norm_modulate and gate_add_norm_modulate, and their quantising forms.
#include <numeric>

#include "args/layer_norm.h"
#include "ffi/options.h"
#include "ffi/quantizer.h"
#include "ffi/row_layout.h"
#include "ops/norm/params.h"

namespace tvm_kernels {
namespace {

struct Inputs {
  const Tensor &x, &weight, &bias;
  double eps;
  Norm norm = Norm::kLayer;
  Rounding rounding = Rounding::kOnce;
  const Tensor &scale = Tensor::absent(), &shift = Tensor::absent();
  const Tensor &update = Tensor::absent(), &gate = Tensor::absent();
};

Inputs plain_inputs(const auto& a) { return {a.x, a.weight, a.bias, a.eps}; }
Inputs modulated_inputs(const auto& a) {
  return {a.x, a.weight, a.bias, a.eps, a.norm, a.rounding, a.scale, a.shift};
}
Inputs gated_inputs(const auto& a) {
  return {a.residual, a.weight, a.bias,  a.eps,    a.norm,
          a.rounding, a.scale,  a.shift, a.update, a.gate};
}

void check(const Inputs& a, const Tensor& y, const Tensor& residual_out) {
  const char* like_x = a.update ? "the shape of residual" : "the shape of x";
  a.x.dtype(kActivations).rank_between(1, kMaxRank, "[..., D]");
  a.update.dtype(addable_to(a.x.dtype())).shape(a.x.shape(), like_x);
  for (const Tensor* array : {&a.gate, &a.scale, &a.shift}) {
    array->dtype(kActivations).broadcasts_to(a.x.shape(), like_x);
  }
  for (const Tensor* array : {&a.weight, &a.bias}) array->dtype(kActivations).holds_rows_of(a.x);
  y.shape(a.x.shape(), like_x);
  residual_out.dtype(a.x.dtype()).shape(a.x.shape(), like_x);
}

// A GPU's partial sums of a constant row are multiples of it, by at most 256 or by a multiple of
// gcd(width, 256). They are exact if that factor fits the bits that float32 has to spare.
bool may_round_sum(DType dtype, int64_t width) {
  const int64_t spare = dtype == DType::kBFloat16 ? 1 << 16 : 1 << 13;
  return dtype == DType::kFloat32 || width / std::gcd(width, 256) > spare;
}

// Without a `quantizer`, y has the dtype of x.
void run(Call& call, const Inputs& a, const Tensor& y, const Tensor& residual_out,
         const QuantizerArgs* quantizer = nullptr) {
  check(a, y, residual_out);
  NormParams p{.family = quantizer ? NormFamily::kModulatedQuantized : NormFamily::kModulated,
               .eps = checked_eps(a.eps)};
  if (quantizer) {
    p.quant = check_quantizer(call, *quantizer, a.x);
    // A row's scale may be written while some of the row has yet to read its modulation.
    for (const Tensor* array : {&a.gate, &a.scale, &a.shift}) {
      if (*array && array->elements() != a.x.elements()) call.forbid_in_place(*array);
    }
  } else {
    y.dtype(a.x.dtype());
  }
  call.finish_checks();
  const Tensor& scales = quantizer ? quantizer->scale : Tensor::absent();
  // Rows of no elements still have their scales.
  if (a.x.elements() == 0 && scales.elements() == 0) return;
  const int64_t width = a.x.size(-1);
  p.centered = a.norm == Norm::kLayer;
  p.may_round_sum = p.centered && may_round_sum(a.x.dtype(), width);
  p.stepwise = a.rounding == Rounding::kStepwise;
  p.hidden_dtype = p.result_dtype = a.x.dtype();
  p.product_dtype = a.gate ? wider(a.update.dtype(), a.gate.dtype()) : DType::kFloat32;
  p.inverse_width = width > 0 ? 1.0 / width : 0;
  p.weight_offset = -0.0f;
  // Eager code has one kernel for a whole layer norm, and several for an RMS norm.
  p.rounds_norm = p.stepwise && !p.centered;

  // The multiplier and the shift are loaded early, so without them the weight and bias go there.
  const bool is_plain = !a.scale && !a.shift && !p.stepwise;
  p.multiplier_offset = is_plain ? -0.0f : 1;
  RowLayout layout(p.rows, a.x.leading_shape(), width);
  layout.bind(p.y, y);
  layout.bind(p.x, a.x);
  layout.bind(p.addend, a.update);
  layout.bind(p.sum_out, residual_out);
  layout.bind(p.gate, a.gate);
  layout.bind(is_plain ? p.multiplier : p.weight, a.weight);
  layout.bind(is_plain ? p.shift : p.bias, a.bias);
  layout.bind(p.multiplier, a.scale);
  layout.bind(p.shift, a.shift);
  layout.bind(p.quant.scales, scales);
  layout.for_each_launch([&] { call.run(p); });
}

void run_quantized(Call& call, const Inputs& a, const QuantizerArgs& quantizer,
                   const Tensor& residual_out = Tensor::absent()) {
  run(call, a, quantizer.y, residual_out, &quantizer);
}

void layer_norm(Call& call, const LayerNormArgs& a) {
  run(call, plain_inputs(a), a.out, Tensor::absent());
}

void norm_modulate(Call& call, const NormModulateArgs& a) {
  run(call, modulated_inputs(a), a.out, Tensor::absent());
}

void gate_add_norm_modulate(Call& call, const GateAddNormModulateArgs& a) {
  run(call, gated_inputs(a), a.out, a.residual_out);
}

void layer_norm_quantize(Call& call, const LayerNormQuantizeArgs& a) {
  run_quantized(call, plain_inputs(a), QuantizerArgs::of(a));
}

void norm_modulate_quantize(Call& call, const NormModulateQuantizeArgs& a) {
  run_quantized(call, modulated_inputs(a), QuantizerArgs::of(a));
}

void gate_add_norm_modulate_quantize(Call& call, const GateAddNormModulateQuantizeArgs& a) {
  run_quantized(call, gated_inputs(a), QuantizerArgs::of(a), a.out_residual);
}

}  // namespace

TK_EXPORT_OPERATOR(layer_norm)
TK_EXPORT_OPERATOR(norm_modulate)
TK_EXPORT_OPERATOR(gate_add_norm_modulate)
TK_EXPORT_OPERATOR(layer_norm_quantize)
TK_EXPORT_OPERATOR(norm_modulate_quantize)
TK_EXPORT_OPERATOR(gate_add_norm_modulate_quantize)

}  // namespace tvm_kernels
