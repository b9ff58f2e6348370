// Turns codes into the 16-bit operands of an MMA, exactly. T is float16 or bfloat16, and a register
// holds two neighbouring inputs.
#pragma once

#include <tvm_kernels/device/cast.cuh>
#include <tvm_kernels/device/math.cuh>
#include <tvm_kernels/device/mma.cuh>

#include "matmul/weight.h"

namespace tvm_kernels::cuda {

using namespace device;

template <class T>
using Pair = std::conditional_t<kSame<T, float16>, __half2, __nv_bfloat162>;

template <class T>
TK_DEVICE Pair<T> as_pair(uint32 bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}
template <class P>
TK_DEVICE uint32 bits_of(const P& pair) {
  return reinterpret_cast<const uint32&>(pair);
}

/// Two int8 or float8_e4m3 codes, from a half of `bytes`.
template <class T, class Code>
TK_DEVICE uint32 byte_operands(uint32 bytes, int half = 0) {
  if constexpr (kSame<T, float16>) {
    return widen_operands<Code>(bytes)[half];
  } else if constexpr (kSame<Code, int8>) {
    // bfloat16 has room for seven bits. The eighth turns 128 into 256.
    constexpr uint32 k128 = 0x43004300;
    const uint32 spread = __byte_perm(bytes, 0, half ? 0x4342 : 0x4140);
    return bits_of(as_pair<T>(select_bits(0x007f007f, spread, k128)) -
                   as_pair<T>(select_bits(0x00800080, spread, k128)));
  } else {
#if __CUDA_ARCH__ >= 890
    return bit_cast<uint32>(
        cast<T>(bit_cast<Array<float16, 2>>(widen_operands<Code>(bytes)[half])));
#else
    // In place in a bfloat16, the bits are worth 2^-120 of their value. NaN becomes 480, and only
    // that overflows by the second factor.
    const uint32 high = __byte_perm(bytes, 0, half ? 0x3424 : 0x1404);
    const auto value =
        as_pair<T>((high & 0x80008000) | (high >> 4 & 0x07f007f0)) * as_pair<T>(0x7b807b80);
    return bits_of(__hfma2(value * as_pair<T>(0x7b0d7b0d), as_pair<T>(0), value));
#endif
  }
}

/// `int4_operands` are this part of their values, so sums of them are divided by it at the end.
template <class T>
constexpr float kInt4Unit = kSame<T, float16> ? 0x1p-9f : 0x1p-6f;

/// A pair of the largest power of two, over 2^`less`.
template <class T>
TK_DEVICE Pair<T> largest_powers(int less = 0) {
  return as_pair<T>(kSame<T, float16> ? 0x78007800 - less * 0x04000400
                                      : 0x7f007f00 - less * 0x00800080);
}

/// What `int4_operands` adds for a zero point.
template <class T>
TK_DEVICE uint32 zero_operand(uint32 zero) {
  return bits_of(as_pair<T>(zero * 0x00010001) * -largest_powers<T>());
}

/// Word q of a chunk: register i has inputs 8 * i + 2 * q and the next, less the zero point.
template <class T>
TK_DEVICE Array<uint32, 4> int4_operands(uint32 word, uint32 zero) {
  // Either nibble of a low byte is, where it lies, a multiple of the least subnormal.
  Array<uint32, 4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = i % 2 * 4;
    pairs[i] = bits_of(__hfma2(as_pair<T>(word >> i / 2 * 8 & 0x000f000f << at),
                               largest_powers<T>(at), as_pair<T>(zero)));
  }
  return pairs;
}

/// The same of e2m1 codes, times `factor` over `largest_powers<T>(1)`.
template <class T>
TK_DEVICE Array<uint32, 4> e2m1_operands(uint32 word, Pair<T> factor = largest_powers<T>(1)) {
  // A nibble's bits move to the sign and to the foot of the exponent, where subnormals match too.
  constexpr uint32 kKept = kSame<T, float16> ? 0x8e008e00 : 0x81c081c0;
  Array<uint32, 4> placed;
  if constexpr (kSame<T, float16>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32 nibbles = word >> i / 2 * 8;
      placed[i] = select_bits(0x80008000, nibbles << 12 - i % 2 * 4, nibbles << 9 - i % 2 * 4);
    }
  } else {
    // There is room for both nibbles of a byte to move together.
    const uint32 low = select_bits(0x88008800, word << 8, word << 2);
    const uint32 high = select_bits(0x88008800, word, word >> 6);
    placed = {{low << 4, low, high << 4, high}};
  }
  return map(placed, [&](uint32 bits) { return bits_of(as_pair<T>(bits & kKept) * factor); });
}

/// 2^(byte - 127), or NaN for 255.
TK_DEVICE float e8m0_value(uint32 byte) {
  const float power = __uint_as_float(max(byte << 23, 1u << 22));
  return fmaf(power, 0, power);
}

/// The same, twice in bfloat16. That has float32's range, so codes times it are still exact.
TK_DEVICE __nv_bfloat162 e8m0_pair(uint32 byte) {
  const auto power = as_pair<bfloat16>(max(byte * 0x00800080, 0x00400040u));
  return __hfma2(power, as_pair<bfloat16>(0), power);
}

/// The two steps of a chunk, from a lane's operands in row lane / 4 and in the row 8 below.
TK_DEVICE Array<FragmentA, 2> as_steps(const Array<uint32, 4>& top,
                                       const Array<uint32, 4>& bottom) {
  return {{{{top[0], bottom[0], top[1], bottom[1]}}, {{top[2], bottom[2], top[3], bottom[3]}}}};
}

}  // namespace tvm_kernels::cuda
