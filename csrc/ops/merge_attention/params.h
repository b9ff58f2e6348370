#pragma once

#include <cmath>

#include "core/rows.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

struct MergeParams {
  RowSpace rows;
  Rows o_a, lse_a, o_b, lse_b, out, lse;

  cpu::Work cpu_work() const { return {rows.count, rows.width + 64}; }
};

/// The shares of two parts in their merged result. An empty part's output is not to be read. Its
/// lse is -inf, or +inf where it comes from FlashAttention 2 or vLLM.
struct MergeWeights {
  TK_INLINE MergeWeights(float lse_a, float lse_b)
      : has_a(fabsf(lse_a) != INFINITY), has_b(fabsf(lse_b) != INFINITY) {
    if (!has_a) lse_a = -INFINITY;
    if (!has_b) lse_b = -INFINITY;
    const bool a_is_top = lse_a > lse_b;
    const float ratio = has_a && has_b ? expf(-fabsf(lse_a - lse_b)) : 0;
    const float top = 1 / (1 + ratio);
    a = a_is_top ? top : ratio * top;
    b = a_is_top ? ratio * top : top;
    lse = has_a && has_b ? (a_is_top ? lse_a : lse_b) + log1pf(ratio) : has_a ? lse_a : lse_b;
    if (lse != lse) a = b = lse;
  }

  bool has_a, has_b;
  float a, b, lse;
};

}  // namespace tvm_kernels
