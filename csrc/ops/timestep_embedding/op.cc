#include <numbers>

#include "args/timestep_embedding.h"
#include "ffi/row_layout.h"
#include "ops/timestep_embedding/params.h"

namespace tvm_kernels {
namespace {

void timestep_embedding(Call& call, const TimestepEmbeddingArgs& a) {
  a.t.dtype({kActivations, DType::kFloat64, kFloat8s, kIntegers});
  const int64_t dim = a.dim.value_or(a.out.rank_between(1, kMaxRank, "[..., dim]").size(-1));
  if (dim < 0) value_error("dim is ", dim, ", expected 0 or more");
  a.out.dtype(a.dtype ? DTypeSet(*a.dtype) : kActivations, "dtype")
      .shape(Shape(a.t.shape(), {dim}), "the shape of t, then dim");
  const int64_t half = dim / 2;
  const double shift = a.downscale_freq_shift;
  if (half == shift) {
    value_error("downscale_freq_shift is ", shift, ", expected anything but dim // 2 (dim is ", dim,
                "), as the frequencies divide by their difference");
  }
  if (a.max_period <= 0) value_error("max_period is ", a.max_period, ", expected more than 0");
  call.finish_checks();
  if (a.out.elements() == 0) return;

  TimestepParams p{.half = half,
                   .first_frequency = a.scale * std::numbers::inv_pi,
                   .log_ratio = -std::log(a.max_period) / (half - shift)};
  (a.flip_sin_to_cos ? p.sin_column : p.cos_column) = half;
  RowLayout layout(p.rows, a.t.shape(), dim);
  layout.bind(p.out, a.out);
  layout.bind(p.t, a.t, 0);
  layout.for_each_launch([&] { call.run(p); });
}

}  // namespace

TK_EXPORT_OPERATOR(timestep_embedding)

}  // namespace tvm_kernels
