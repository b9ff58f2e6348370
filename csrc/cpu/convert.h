// Conversions between vectors of floats and each stored type. A format has `Stored`, the vector as
// it lies in memory, `widen`, and `narrow`, which rounds to nearest-even as the GPU does.
// Activations have two cheaper forms too. `round_own` is for a sum or product of values of that
// very format, and leaves a NaN's bits as they come. `narrow_exact` is for values that are rounded.
#pragma once

#include <bit>

#include "core/dtype.h"
#include "cpu/vector.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

using Shorts = VectorOf<uint16_t>;
using Bytes = VectorOf<uint8_t>;

// Compilers split these four into many instructions when left to themselves.
TK_INLINE Bits extend(Shorts v) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(__m256i(v)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, Bits);
#endif
}

TK_INLINE Bits extend(Bytes v) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu8_epi32(__m128i(v)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(v))));
#else
  return __builtin_convertvector(v, Bits);
#endif
}

/// Of lanes that are below 2^16.
TK_INLINE Shorts to_shorts(Bits v) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepi32_epi16(__m512i(v)));
#elif defined(__AVX2__)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                 _mm256_extracti128_si256(__m256i(v), 1)));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

/// Of lanes that are below 2^8.
TK_INLINE Bytes to_bytes(Bits v) {
#if defined(__AVX512F__)
  return Bytes(_mm512_cvtepi32_epi8(__m512i(v)));
#elif defined(__AVX2__)
  const __m128i shorts = __m128i(to_shorts(v));
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(v, Bytes);
#endif
}

/// A floating-point format with a smaller exponent than float's, in integer arithmetic.
template <int kExponentBits, int kMantissaBits>
struct SmallFloat {
  static constexpr uint32_t kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr int kSignShift = 31 - kExponentBits - kMantissaBits;
  static constexpr uint32_t kNan = (1 << (kExponentBits + kMantissaBits)) - 1;
  static constexpr uint32_t kSmallestNormal = (128 - kBias) << 23;
  // One unit in the last place of this float is the format's smallest subnormal.
  static constexpr uint32_t kRounder = kSmallestNormal + (kDropped << 23);

  /// Magnitudes stop at `limit`: the largest finite value, or the next one, which is infinity.
  TK_INLINE static Bits encode(Floats v, float limit) {
    const Floats size = magnitude(v) < limit ? magnitude(v) : splat(limit);
    const Bits bits = Bits(size);
    const Bits subnormal = Bits(size + std::bit_cast<float>(kRounder)) - kRounder;
    const Bits half_unit = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    const Bits normal = (bits - ((127 - kBias) << 23) + half_unit) >> kDropped;
    const Bits finite = Ints(bits) < int32_t(kSmallestNormal) ? subnormal : normal;
    return v == v ? finite | (Bits(v) & 0x80000000) >> kSignShift : Bits{} + kNan;
  }

  /// Codes from `first_special` up are infinity or NaN.
  TK_INLINE static Floats decode(Bits code, int32_t first_special) {
    const Bits size = code & kNan;
    const Bits subnormal = Bits(Floats(size + kRounder) - std::bit_cast<float>(kRounder));
    const Bits normal = (size << kDropped) + ((127 - kBias) << 23);
    const Bits finite = Ints(size) < (1 << kMantissaBits) ? subnormal : normal;
    return Floats((Ints(size) < first_special ? finite : normal | 0x7f800000) |
                  (code << kSignShift & 0x80000000));
  }
};

/// Of two NaNs, an instruction keeps the one that the compiler happened to put first. So results
/// hold a single kind of NaN, or their bits would depend on which loop served the row.
TK_INLINE Floats with_one_nan(Floats v) {
  const Floats usual = Floats(Bits{} + 0x7fc00000);
#if defined(__AVX512F__)
  // The table has a digit per class of value: 0 takes `usual` for both kinds of NaN, and 1 keeps v.
  return _mm512_fixupimm_ps(usual, v, _mm512_set1_epi32(0x11111100), 0);
#else
  return v == v ? v : usual;
#endif
}

/// For a float32 result that is not part of a vector.
TK_INLINE void store_scalar(void* target, float value) {
  write(target, with_one_nan(splat(value))[0]);
}

struct Float32 {
  using Stored = Floats;
  TK_INLINE static Floats widen(Stored v) { return v; }
  TK_INLINE static Stored narrow(Floats v) { return with_one_nan(v); }
  TK_INLINE static Floats round(Floats v) { return v; }
  TK_INLINE static Floats round_own(Floats v) { return v; }
  TK_INLINE static Stored narrow_exact(Floats v) { return narrow(v); }
};

// AVX-512's own conversion is not used, because it flushes subnormals to zero.
struct BFloat16 {
  using Stored = Shorts;
  TK_INLINE static Floats widen(Stored v) { return Floats(extend(v) << 16); }
  TK_INLINE static Stored narrow(Floats v) { return to_shorts(carried(v) >> 16); }
  TK_INLINE static Floats round(Floats v) { return Floats(carried(v) & 0xffff0000); }
  // A NaN that comes from bfloat16 values has no low bits that could carry.
  TK_INLINE static Floats round_own(Floats v) { return Floats(carried_number(v) & 0xffff0000); }
  TK_INLINE static Stored narrow_exact(Floats v) { return to_shorts(Bits(v) >> 16); }

 private:
  TK_INLINE static Bits carried_number(Floats v) { return Bits(v) + 0x7fff + (Bits(v) >> 16 & 1); }
  TK_INLINE static Bits carried(Floats v) {
    return v == v ? carried_number(v) : Bits{} + 0x7fffffff;
  }
};

struct Float16 {
  using Stored = Shorts;
#if defined(__AVX512F__)
  TK_INLINE static Floats widen(Stored v) { return _mm512_cvtph_ps(__m256i(v)); }
  TK_INLINE static Stored encode(Floats v) {
    return Stored(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__)
  TK_INLINE static Floats widen(Stored v) { return _mm256_cvtph_ps(__m128i(v)); }
  TK_INLINE static Stored encode(Floats v) {
    return Stored(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  TK_INLINE static Floats widen(Stored v) { return SmallFloat<5, 10>::decode(extend(v), 0x7c00); }
  TK_INLINE static Stored encode(Floats v) {
    return to_shorts(SmallFloat<5, 10>::encode(v, 65536));
  }
#endif
  TK_INLINE static Stored narrow(Floats v) { return encode(with_one_nan(v)); }
  TK_INLINE static Floats round(Floats v) { return widen(encode(v)); }
  TK_INLINE static Floats round_own(Floats v) { return round(v); }
  TK_INLINE static Stored narrow_exact(Floats v) { return narrow(v); }
};

// The 8-bit formats saturate at their largest finite value, on both sides.
struct Float8E4M3 {
  using Stored = Bytes;
  TK_INLINE static Floats widen(Stored v) { return SmallFloat<4, 3>::decode(extend(v), 0x7f); }
  TK_INLINE static Stored narrow(Floats v) { return to_bytes(SmallFloat<4, 3>::encode(v, 448)); }
};

struct Float8E5M2 {
  using Stored = Bytes;
  TK_INLINE static Floats widen(Stored v) { return SmallFloat<5, 2>::decode(extend(v), 0x7c); }
  TK_INLINE static Stored narrow(Floats v) { return to_bytes(SmallFloat<5, 2>::encode(v, 57344)); }
};

struct Int8 {
  using Stored = Bytes;
  TK_INLINE static Floats widen(Stored v) {
    return __builtin_convertvector(Ints(extend(v) << 24) >> 24, Floats);
  }
  TK_INLINE static Stored narrow(Floats v) {
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits. NaN becomes 0.
    return to_bytes(v == v ? Bits(clamp(v, 127) + 0x1.8p23f) & 0xff : Bits{});
  }
};

/// `f(format)` for an activation dtype.
template <class F>
TK_INLINE auto with_activation(DType dtype, F f) {
  if (dtype == DType::kBFloat16) return f(BFloat16{});
  return dtype == DType::kFloat16 ? f(Float16{}) : f(Float32{});
}

/// `f(format)` for an 8-bit dtype.
template <class F>
TK_INLINE auto with_quantized(DType dtype, F f) {
  if (dtype == DType::kFloat8E4M3) return f(Float8E4M3{});
  return dtype == DType::kInt8 ? f(Int8{}) : f(Float8E5M2{});
}

/// `f(format)` for the dtype of a KV cache.
template <class F>
TK_INLINE auto with_cache_format(DType dtype, F f) {
  if (dtype == DType::kFloat8E4M3) return f(Float8E4M3{});
  return dtype == DType::kInt8 ? f(Int8{}) : with_activation(dtype, f);
}

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
