// rms_norm, add_rms_norm and fused_rms_norm: three argument lists for one operation.
#include <cfloat>

#include "ffi/options.h"
#include "ffi/row_layout.h"
#include "ops/norm/params.h"

namespace tvm_kernels {
namespace {

constexpr const char* kLikeX = "the shape of x";
constexpr const char* kLastAxis = "the last axis of x";

// In the order of fused_rms_norm's arguments.
struct Arrays {
  const Tensor &x, &weight, &residual, &smooth_scale, &static_scale;
  const Tensor &y, &residual_out, &scale, &inv_rms, &unquantized;
};

void read_norm_options(Call& call, const Arrays& a, NormParams& p) {
  p.eps = read_eps(call, 1e-6);
  p.weight_offset = call.number("weight_offset").value_or(0);
  if (p.weight_offset == 0) p.weight_offset = -0.0f;  // Adding it keeps the sign of a zero weight.
  p.rounds_norm = p.stepwise = read_stepwise(call);
  p.result_dtype = call.dtype("out_dtype", kActivations).value_or(a.x.dtype());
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
    if (fixed_scale && *fixed_scale < FLT_MIN) {
      value_error("static_scale is ", *fixed_scale, ", expected a positive, normal float32 value");
    }
    p.fixed_scale = fixed_scale.value_or(0);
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

void run_unquantized(Call& call, const Arrays& a) {
  NormParams p{};
  p.quant = DType::kNone;
  read_norm_options(call, a, p);
  check_norm(a, p);
  run(call, a, p);
}

void rms_norm(Call& call) {
  const Tensor& x = call.input("x");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& out = call.output("out");
  const Tensor& none = call.absent("");
  run_unquantized(call, {x, weight, none, none, none, out, none, none, none, none});
}

void add_rms_norm(Call& call) {
  const Tensor& x = call.input("x");
  const Tensor& residual = call.input("residual");
  const Tensor& weight = call.optional_input("weight");
  const Tensor& out = call.output("out");
  const Tensor& residual_out = call.output("residual_out");
  const Tensor& none = call.absent("");
  run_unquantized(call, {x, weight, residual, none, none, out, residual_out, none, none, none});
}

void fused_rms_norm(Call& call) {
  const Arrays a{
      .x = call.input("x"),
      .weight = call.optional_input("weight"),
      .residual = call.optional_input("residual"),
      .smooth_scale = call.optional_input("smooth_scale"),
      .static_scale = call.optional_input("static_scale"),
      .y = call.output("out.y"),
      .residual_out = call.optional_output("out.residual"),
      .scale = call.optional_output("out.scale"),
      .inv_rms = call.optional_output("out.inv_rms"),
      .unquantized = call.optional_output("out.unquantized"),
  };
  call.forbid_in_place(a.static_scale);
  NormParams p{};
  read_norm_options(call, a, p);
  p.quant = call.dtype("quant", kQuantized).value_or(DType::kNone);
  const auto group_size = call.integer("group_size");
  const auto fixed_scale = call.number("static_scale");
  check_norm(a, p);
  check_quantization(a, group_size, fixed_scale, p);
  run(call, a, p);
}

}  // namespace

TK_EXPORT_OPERATOR(rms_norm)
TK_EXPORT_OPERATOR(add_rms_norm)
TK_EXPORT_OPERATOR(fused_rms_norm)

}  // namespace tvm_kernels
