// layer_norm, norm_modulate and gate_add_norm_modulate.
#include "ffi/options.h"
#include "ffi/row_layout.h"
#include "ops/norm/params.h"

namespace tvm_kernels {
namespace {

struct Arrays {
  const Tensor &x, &update, &gate, &scale, &shift, &weight, &bias, &y, &residual_out;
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

void run(Call& call, const Arrays& a, NormParams& p) {
  call.finish_checks();
  if (a.x.elements() == 0) return;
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

NormParams read_options(Call& call) {
  NormParams p{};
  p.centered = call.choice("norm", {"layer", "rms"}) == 0;
  p.eps = read_eps(call, 1e-6);
  p.stepwise = read_stepwise(call);
  return p;
}

void layer_norm(Call& call) {
  const Tensor& x = call.input("x");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& bias = call.optional_input("bias");
  const Tensor& out = call.output("out");
  const Tensor& none = call.absent("");
  const Arrays a{x, none, none, none, none, weight, bias, out, none};
  NormParams p{};
  p.centered = true;
  p.eps = read_eps(call, 1e-5);
  check(a, "the shape of x", "the last axis of x");
  run(call, a, p);
}

void norm_modulate(Call& call) {
  const Arrays a{
      .x = call.input("x"),
      .update = call.absent(""),
      .gate = call.absent(""),
      .scale = call.optional_input("scale"),
      .shift = call.optional_input("shift"),
      .weight = call.optional_input("weight"),
      .bias = call.optional_input("bias"),
      .y = call.output("out"),
      .residual_out = call.absent(""),
  };
  NormParams p = read_options(call);
  check(a, "the shape of x", "the last axis of x");
  run(call, a, p);
}

void gate_add_norm_modulate(Call& call) {
  const Arrays a{
      .x = call.input("residual"),
      .update = call.input("update"),
      .gate = call.optional_input("gate"),
      .scale = call.optional_input("scale"),
      .shift = call.optional_input("shift"),
      .weight = call.optional_input("weight"),
      .bias = call.optional_input("bias"),
      .y = call.output("out"),
      .residual_out = call.output("residual_out"),
  };
  NormParams p = read_options(call);
  check(a, "the shape of residual", "the last axis of residual");
  run(call, a, p);
}

}  // namespace

TK_EXPORT_OPERATOR(layer_norm)
TK_EXPORT_OPERATOR(norm_modulate)
TK_EXPORT_OPERATOR(gate_add_norm_modulate)

}  // namespace tvm_kernels
