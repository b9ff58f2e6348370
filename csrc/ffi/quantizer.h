// The checks of the arguments that all quantising operators have.
#pragma once

#include "core/quantizer.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct QuantizerArgs {
  std::optional<DType> quant;
  std::optional<int64_t> group_size;
  const Tensor &smooth_scale, &static_scale, &scale_ub;
  std::optional<double> static_scale_value, scale_ub_value;
  const Tensor &y, &scale;

  static QuantizerArgs of(const auto& a) {
    return {a.quant,          a.group_size, a.smooth_scale,
            a.static_scale,   a.scale_ub,   a.static_scale_value,
            a.scale_ub_value, a.out_y,      a.out_scale};
  }

  /// The name of one that is given and needs `quant`, or null.
  const char* any_given() const;
};

/// For the rows of `x`, which has an axis. The caller checks y's shape, and binds `scales`.
Quantizer check_quantizer(Call& call, const QuantizerArgs& a, const Tensor& x);

}  // namespace tvm_kernels
