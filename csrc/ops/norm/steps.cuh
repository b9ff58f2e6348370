// The arithmetic of a norm on one vector. All kernels are made of these steps, so they give the
// same bits. An operand is passed as a function, which is called only if the operand is present.
#pragma once

#include "cuda/quantize.cuh"
#include "cuda/row_access.cuh"
#include "cuda/row_team.cuh"
#include "ops/norm/params.h"

namespace tvm_kernels::cuda {

template <class Access, class Gate, class Floats = typename Access::Floats>
TK_DEVICE Floats gated(const NormParams& p, Access access, Floats addend, Gate gate) {
  if (p.gate) addend *= gate();
  return p.product_dtype == DType::kFloat32 ? addend : access.round(addend, p.product_dtype);
}

/// A row's width, to divide by.
struct Width {
  float value, inverse;

  /// One correction makes the quotient exact where it can be.
  TK_DEVICE float mean(float sum) const {
    const float estimate = sum * inverse;
    return fmaf(fmaf(-estimate, value, sum), inverse, estimate);
  }
};

struct Moments {
  float mean = 0;
  float squares;  ///< Of the deviations.

  /// Whether the row is so nearly constant that the rounding of its sum shows in its deviations.
  TK_DEVICE bool is_flat(Width width) const {
    const float least_spread = mean * 0x1p-12f;
    return mean != 0 && squares * width.inverse <= least_spread * least_spread;
  }

  /// A flat row's, corrected by the sum of its deviations, so that a constant row has none. Other
  /// rows keep theirs.
  TK_DEVICE Moments recentered(Width width, float deviations) const {
    if (!is_flat(width)) return *this;
    const float error = width.mean(deviations);
    return {mean + error, fmaxf(fmaf(-error, deviations, squares), 0)};
  }
};

template <class Access, class Weight, class Floats = typename Access::Floats>
TK_DEVICE Floats normalize(const NormParams& p, Access access, Floats v, float inv_rms,
                           Weight weight) {
  v *= inv_rms;
  if (p.rounds_norm) v = access.round(v, p.result_dtype);
  if (p.weight) v *= weight() + p.weight_offset;
  return v;
}

template <class Access, class Bias, class Multiplier, class Shift,
          class Floats = typename Access::Floats>
TK_DEVICE Floats modulate(const NormParams& p, Access access, Floats v, Bias bias,
                          Multiplier multiplier, Shift shift) {
  if (p.bias) v = (p.rounds_norm ? access.round(v, p.result_dtype) : v) + bias();
  if (p.stepwise) v = access.round(v, p.result_dtype);
  if (p.multiplier) {
    const Floats factor = multiplier() + p.multiplier_offset;
    if (p.stepwise && p.multiplier.dtype != DType::kFloat32) {
      v = access.round(v * access.round(factor, p.multiplier.dtype),
                       wider(p.result_dtype, p.multiplier.dtype));
    } else {
      v *= factor;
    }
  }
  return p.shift ? v + shift() : v;
}

TK_DEVICE bool has_packed_modulation(const NormParams& p) {
  const auto is_packed = [](const Row& row) { return row.step == 2; };
  return !p.weight && !p.bias && is_packed(p.multiplier) && is_packed(p.shift);
}

/// A stepwise `modulate` in 16-bit arithmetic, whose results are the same.
template <class Access>
TK_DEVICE Raw modulate_packed(const Raw& n, const Raw& multiplier, const Raw& shift) {
  const Raw ones = Access::narrow(filled<typename Access::Floats>(1), Access::kDType);
  const auto add = [](const Raw& a, const Raw& b) {
    return Access::add(a, Access::kDType, b, Access::kDType);
  };
  return add(Access::multiply(n, add(multiplier, ones)), shift);
}

/// What is quantised, before its scale.
template <class Access, class Scale, class Floats = typename Access::Floats>
TK_DEVICE Floats smooth(const NormParams& p, Access access, Floats v, Scale scale) {
  if (p.stepwise) v = access.round(v, p.result_dtype);
  if (p.quant.smooth_scale) v *= scale();
  return v;
}

/// The same with the scale from memory.
template <class Access, class Floats = typename Access::Floats>
TK_DEVICE Floats smooth_at(const NormParams& p, Access access, const Floats& v, int64_t column) {
  const Row& scale = p.quant.smooth_scale;
  return smooth(p, access, v,
                [&] { return access.load({scale.data, scale.step, DType::kFloat32}, column); });
}

}  // namespace tvm_kernels::cuda
