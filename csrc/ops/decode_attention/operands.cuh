// The range of the 16-bit operands that the tensor-core kernels multiply.
#pragma once

#include "cuda/quantize.cuh"

namespace tvm_kernels::cuda {

/// A weight is 2^(logit - reference). The largest starts at 2^-8 of this bound, and the reference
/// is left alone until one would pass it, which is rare. float16 needs its whole range, whereas in
/// bfloat16 the products with V must not overflow.
template <class Operand>
constexpr float kTopWeightLog2 = kSame<Operand, float16> ? 15 : 0;

/// The power of two that brings a bfloat16 query into the range of float16, in which it is then
/// exact.
struct QueryUnit {
  int exponent;

  TK_DEVICE static QueryUnit of(float largest) {
    return {max(__float_as_int(largest) >> 23, 32) - (127 + 14)};
  }
  TK_DEVICE float value() const { return __int_as_float((127 + exponent) << 23); }
  TK_DEVICE float inverse() const { return __int_as_float((127 - exponent) << 23); }
};

/// Of a bfloat16 query that `lanes` neighbours hold. Returns what one step of it is then worth.
template <class Words>
TK_DEVICE float convert_to_float16(Words& words, int lanes) {
  const auto values = cast<float>(bit_cast<Array<bfloat16, sizeof(Words) / 2>>(words));
  const QueryUnit unit = QueryUnit::of(warp_max(largest_magnitude(values), lanes));
  words = bit_cast<Words>(cast<float16>(values * unit.inverse()));
  return unit.value();
}

}  // namespace tvm_kernels::cuda
