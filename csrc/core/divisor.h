// Division by a value that is fixed for a launch, as a multiplication.
#pragma once

#include <bit>

#include "core/common.h"

namespace tvm_kernels {

/// Divisors from 1 and dividends from 0, both below 2^31.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  static Divisor of(int value) {
    const int shift = 31 + std::bit_width(uint32_t(value - 1));
    return {value, uint32_t(ceil_div(uint64_t(1) << shift, uint64_t(value))), shift};
  }

  TK_INLINE int divide(int dividend) const {
    return int(uint64_t(uint32_t(dividend)) * multiplier >> shift);
  }
};

}  // namespace tvm_kernels
