// Conversions between float, float16, bfloat16, the float8 types and int8, on scalars and arrays.
#pragma once

#include "array.cuh"

namespace tvm_kernels::device {

namespace detail {

template <class T>
constexpr bool kIsFloat8 = kSame<T, float8_e4m3> || kSame<T, float8_e5m2>;

template <class T>
constexpr bool kIsNarrowFloat = kIsFloat8<T> || kSame<T, float16> || kSame<T, bfloat16>;

template <class T>
constexpr __nv_fp8_interpretation_t kFloat8Format = kSame<T, float8_e4m3> ? __NV_E4M3 : __NV_E5M2;

template <class From>
TK_DEVICE Array<float, 2> widen_pair(const Array<From, 2>& pair) {
  if constexpr (kSame<From, bfloat16>) {
    const uint32 bits = bit_cast<uint32>(pair);
    return {{__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)}};
  } else if constexpr (kSame<From, float16>) {
    const float2 wide = __half22float2(bit_cast<__half2_raw>(pair));
    return {{wide.x, wide.y}};
  } else if constexpr (kIsFloat8<From>) {
    const __half2_raw halves =
        __nv_cvt_fp8x2_to_halfraw2(bit_cast<uint16>(pair), kFloat8Format<From>);
    return widen_pair(bit_cast<Array<float16, 2>>(halves));
  } else {
    return {{float(pair[0]), float(pair[1])}};
  }
}

// Float8 bits without the instruction of compute capability 8.9. The toolkit's own fallback goes
// through double and branches.
template <int kExponentBits, int kMantissaBits, int kLargest>
TK_DEVICE uint32 float8_bits(float value) {
  constexpr uint32 kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr uint32 kDropped = 23 - kMantissaBits;
  constexpr uint32 kSmallestNormal = (128 - kBias) << 23;
  // One unit in the last place of this float is the smallest float8 subnormal.
  constexpr uint32 kSubnormalRounder = kSmallestNormal + (kDropped << 23);
  const float magnitude = fminf(fabsf(value), kLargest);
  const uint32 bits = __float_as_uint(magnitude);
  const uint32 subnormal =
      __float_as_uint(magnitude + __uint_as_float(kSubnormalRounder)) - kSubnormalRounder;
  const uint32 half_unit = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  const uint32 normal = (bits - ((127 - kBias) << 23) + half_unit) >> kDropped;
  const uint32 sign = __float_as_uint(value) >> 24 & 0x80;
  return isnan(value) ? 0x7f : sign | (bits < kSmallestNormal ? subnormal : normal);
}

template <class To>
TK_DEVICE uint16 byte_pair(float low, float high) {
  if constexpr (kSame<To, int8>) {
    uint32 bits;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(bits)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return bits;
  } else {
    static_assert(kIsFloat8<To>, "only int8 and the float8 types are packed");
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kFloat8Format<To>);
#else
    const auto bits = [](float value) {
      return kSame<To, float8_e4m3> ? float8_bits<4, 3, 448>(value)
                                    : float8_bits<5, 2, 57344>(value);
    };
    return bits(low) | bits(high) << 8;
#endif
  }
}

template <class To>
TK_DEVICE Array<To, 2> narrow_pair(const Array<float, 2>& pair) {
  using Pair = Array<To, 2>;
  if constexpr (kSame<To, bfloat16>) {
    return bit_cast<Pair>(__nv_bfloat162_raw(__floats2bfloat162_rn(pair[0], pair[1])));
  } else if constexpr (kSame<To, float16>) {
    return bit_cast<Pair>(__half2_raw(__floats2half2_rn(pair[0], pair[1])));
  } else if constexpr (kIsFloat8<To> || kSame<To, int8>) {
    return bit_cast<Pair>(byte_pair<To>(pair[0], pair[1]));
  } else {
    return {{To(pair[0]), To(pair[1])}};
  }
}

template <class To, class From>
TK_DEVICE Array<To, 2> cast_pair(const Array<From, 2>& pair) {
  if constexpr (kSame<To, From>) {
    return pair;
  } else if constexpr (kIsNarrowFloat<To> || kIsNarrowFloat<From> || kSame<To, int8>) {
    return narrow_pair<To>(widen_pair(pair));
  } else {
    return {{To(pair[0]), To(pair[1])}};
  }
}

}  // namespace detail

/// `value` as a `To`, rounded to nearest-even. Float8 saturates at its largest finite value and
/// keeps NaN; int8 saturates at -128 and 127 and turns NaN into 0. Other pairs of built-in types
/// convert as in C++.
template <class To, class From>
TK_DEVICE To cast(const From& value) {
  return detail::cast_pair<To>(Array<From, 2>{{value, value}})[0];
}

/// The same for every scalar of a possibly nested array, two per instruction where there is one.
template <class To, class From, int N>
TK_DEVICE auto cast(const Array<From, N>& array) {
  if constexpr (kSame<From, ScalarOf<From>> && N % 2 == 0) {
    const auto pairs = bit_cast<Array<Array<From, 2>, N / 2>>(array);
    return bit_cast<Array<To, N>>(
        map(pairs, [](const Array<From, 2>& pair) { return detail::cast_pair<To>(pair); }));
  } else {
    return map(array, [](const From& element) { return cast<To>(element); });
  }
}

/// The bits of `cast<To>(values)` for an 8-bit type, four to a word. It is faster on the way to
/// memory, as the compiler gives each byte of an array a register of its own.
template <class To, int N>
TK_DEVICE Array<uint32, N / 4> cast_to_words(const Array<float, N>& values) {
  static_assert(N % 4 == 0, "a word holds four values");
  Array<uint32, N / 4> words;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    asm("mov.b32 %0, {%1, %2};"
        : "=r"(words[i / 4])
        : "h"(detail::byte_pair<To>(values[i], values[i + 1])),
          "h"(detail::byte_pair<To>(values[i + 2], values[i + 3])));
  }
  return words;
}

}  // namespace tvm_kernels::device
