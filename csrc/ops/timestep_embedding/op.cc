#include <numbers>

#include "ffi/call.h"
#include "ffi/row_layout.h"
#include "ops/timestep_embedding/params.h"

namespace tvm_kernels {
namespace {

void timestep_embedding(Call& call) {
  const Tensor& t = call.input("t").dtype({kActivations, DType::kFloat64, kFloat8s, kIntegers});
  const Tensor& out = call.output("out").rank_between(1, kMaxRank, "[..., dim]");
  const int64_t dim = call.integer("dim").value_or(out.size(-1));
  if (dim < 0) value_error("dim is ", dim, ", expected 0 or more");
  const bool flip = call.flag("flip_sin_to_cos").value_or(false);
  const double shift = call.number("downscale_freq_shift").value_or(1);
  const double scale = call.number("scale").value_or(1);
  const double max_period = call.number("max_period").value_or(10000);
  const std::optional<DType> dtype = call.dtype("dtype", kActivations);

  out.dtype(dtype ? DTypeSet(*dtype) : kActivations, "dtype")
      .shape(Shape(t.shape(), {dim}), "the shape of t, then dim");
  const int64_t half = dim / 2;
  if (half == shift) {
    value_error("downscale_freq_shift is ", shift, ", expected anything but dim // 2 (dim is ", dim,
                "), as the frequencies divide by their difference");
  }
  if (max_period <= 0) value_error("max_period is ", max_period, ", expected more than 0");
  call.finish_checks();
  if (out.elements() == 0) return;

  TimestepParams p{};
  p.t_size = t.element_size();
  p.half = half;
  (flip ? p.sin_column : p.cos_column) = half;
  p.first_frequency = scale * std::numbers::inv_pi;
  p.log_ratio = -std::log(max_period) / (half - shift);
  RowLayout layout(p.rows, t.shape(), dim);
  layout.bind(p.out, out);
  layout.bind(p.t, t, 0);
  layout.for_each_launch([&] { call.run(p); });
}

}  // namespace

TK_EXPORT_OPERATOR(timestep_embedding)

}  // namespace tvm_kernels
