// Scaling floats into int8 or float8.
#pragma once

#include <tvm_kernels/device/cast.cuh>
#include <tvm_kernels/device/math.cuh>
#include <tvm_kernels/device/reduce.cuh>

#include <cfloat>

#include "core/quantizer.h"
#include "cuda/row_access.cuh"

namespace tvm_kernels::cuda {

using namespace device;

/// The scale that maps `magnitude` to the dtype's largest value. NaN stays NaN.
TK_DEVICE float scale_for(float magnitude, DType quant) {
  constexpr auto kInverse = [](DType dtype) { return 1 / largest_quantized(dtype); };
  const float inverse = quant == DType::kInt8         ? kInverse(DType::kInt8)
                        : quant == DType::kFloat8E4M3 ? kInverse(DType::kFloat8E4M3)
                                                      : kInverse(DType::kFloat8E5M2);
  return Max{}(magnitude * inverse, FLT_MIN);
}

/// Within one unit in the last place, for any scale: a true division would cost a branch and a
/// call.
TK_DEVICE float reciprocal_of(float scale) {
  const float unit = fabsf(scale) > 1 ? 0.25f : 0x1p24f;  // Keeps both ends normal.
  return fast_reciprocal(scale * unit) * unit;
}

/// The bits of `values` in the 8-bit dtype, saturated symmetrically.
template <int N>
TK_DEVICE Bytes<N> quantize(const Array<float, N>& values, DType quant) {
  if (quant == DType::kFloat8E4M3) return cast_to_words<float8_e4m3>(values);
  if (quant == DType::kFloat8E5M2) return cast_to_words<float8_e5m2>(values);
  return cast_to_words<int8>(map(values, [](float value) { return Max{}(value, -127.0f); }));
}

/// The static scale, or the bound for computed ones.
TK_DEVICE float load_given(const Quantizer& q) {
  Array<float, 1> given{{q.given_number}};
  load_if(bool(q.given), given, reinterpret_cast<const float*>(q.given.data));
  return given[0];
}

template <int N>
TK_DEVICE float largest_magnitude(const Array<float, N>& values) {
  return fold(map(values, [](float value) { return fabsf(value); }), Max{});
}

/// Finds and stores the scale of the group that this vector of N is in. The whole warp calls it.
template <int N>
TK_DEVICE float group_scale(const Quantizer& q, float bound, const Row& scales, float largest,
                            int64_t column, bool inside) {
  const float scale = scale_for(bounded(warp_max(largest, q.group_size / N), bound), q.dtype);
  if (inside && (column & (q.group_size - 1)) == 0) {
    store_float(scales, column >> (__ffs(q.group_size) - 1), scale);
  }
  return scale;
}

}  // namespace tvm_kernels::cuda
