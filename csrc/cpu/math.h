// Elementary functions of a vector, accurate to a few units in the last place.
#pragma once

#include "cpu/vector.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// Highest power first.
TK_INLINE Floats polynomial(Floats x, std::initializer_list<float> coefficients) {
  Floats sum = splat(*coefficients.begin());
#pragma GCC unroll 16
  for (size_t i = 1; i < coefficients.size(); ++i) {
    sum = multiply_add(sum, x, splat(coefficients.begin()[i]));
  }
  return sum;
}

/// 2^x. It is zero from -126.5 down, infinite from 127.5 up, and NaN for NaN.
TK_INLINE Floats exp2(Floats x) {
  x = x < -127.0f ? splat(-127) : x;
  x = x > 128.0f ? splat(128) : x;
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Floats shifted = x + 0x1.8p23f, rest = x - (shifted - 0x1.8p23f);
  // The Taylor series: ln(2)^n / n!. The first term left out is below 6e-9.
  const Floats power =
      polynomial(rest, {1.52527338e-5f, 1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f,
                        5.55041087e-2f, 0.240226507f, 0.693147181f, 1});
  return power * Floats((Bits(shifted) + 127) << 23);
}

TK_INLINE Floats tanh(Floats x) {
  const Floats series = polynomial(x * x, {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1});
  return magnitude(x) < 0.25f ? x * series : 1.0f - 2.0f / (exp2(x * 2.88539008f) + 1.0f);
}

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
