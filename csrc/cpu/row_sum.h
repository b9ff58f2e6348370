// The sum over a row, in one order for every operator.
#pragma once

#include <cmath>

#include "cpu/row_access.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// `add(access, column, sums)` returns `sums` with that vector's terms added.
template <class Access, class Add>
TK_INLINE double row_sum(Access, int64_t width, Add add) {
  // Four chains hide the latency of the add. Short blocks keep a wide row's error small.
  constexpr int kChains = 4, kBlock = 64 * kChains * kLanes;
  double total = 0;
  for (int64_t column = 0; column < width;) {
    const int64_t end = std::min(width, column + kBlock);
    Floats sums[kChains] = {};
    for (; column + kChains * kLanes <= end; column += kChains * kLanes) {
#pragma GCC unroll kChains
      for (int i = 0; i < kChains; ++i) sums[i] = add(Access{}, column + i * kLanes, sums[i]);
    }
    each_vector(Access{}, column, end,
                [&](auto access, int64_t at) { sums[0] = add(access, at, sums[0]); });
    total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    column = end;
  }
  return total;
}

/// Of the vectors `values(access, column)`, which are zero past the row's end.
template <class Access, class Values>
TK_INLINE float mean_square(Access, int64_t width, Values values) {
  const double squares = row_sum(Access{}, width, [&](auto access, int64_t column, Floats sums) {
    const Floats v = values(access, column);
    return multiply_add(v, v, sums);
  });
  return squares / std::max<int64_t>(width, 1);
}

template <class Access, class Values>
TK_INLINE float inverse_rms(Access, int64_t width, float eps, Values values) {
  return 1 / std::sqrt(mean_square(Access{}, width, values) + eps);
}

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
