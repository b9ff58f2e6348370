// The soft cap and the sinks, for both back ends. Either may be near float32's largest value, where
// a change to base 2 would overflow.
#pragma once

#ifdef __CUDACC__
#include <tvm_kernels/device/math.cuh>
#endif

#include <cfloat>
#include <cmath>

#include "core/common.h"

namespace tvm_kernels {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

struct SoftCap {
  float limit;  ///< In base 2, and 0 for none.
  float inverse;

  /// A cap that base 2 cannot hold is lowered, which changes no logit below 10^34.
  static SoftCap of(double cap) {
    cap = std::fmin(cap, FLT_MAX / 2);
    return {float(cap * kLog2E), float(1 / cap)};
  }

  TK_INLINE explicit operator bool() const { return limit > 0; }

  /// Takes natural logits, and gives them in base 2.
  template <class V, class Tanh>
  TK_INLINE V apply(V logits, Tanh tanh) const {
    return tanh(logits * inverse) * limit;
  }
  TK_INLINE float apply(float logit) const {
    return apply(logit, [](float x) { return tanhf(x); });
  }
};

/// What multiplies a row's sums, and its natural lse.
struct RowResult {
  float factor, lse;

  /// A row with no key stays empty. A sink of +inf leaves a finite lse, which no merge takes for an
  /// empty part.
  TK_INLINE void join_sink(float sink) {
#ifdef __CUDA_ARCH__
    const auto exp2 = device::fast_exp2, reciprocal = device::fast_reciprocal;
#else
    const auto exp2 = exp2f;
    const auto reciprocal = [](float x) { return 1 / x; };
#endif
    if (lse == -INFINITY) return;
    if (sink > FLT_MAX) sink = FLT_MAX;
    const float top = fmaxf(lse, sink), own = exp2((lse - top) * kLog2E);
    const float total = own + exp2((sink - top) * kLog2E);
    factor *= own * reciprocal(total);
    lse = top + log2f(total) * kLn2;
  }
};

}  // namespace tvm_kernels
