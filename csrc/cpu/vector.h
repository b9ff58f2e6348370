// A vector of floats as wide as the instruction set that this file is compiled for. Everything is
// in a namespace named after that set, so the linker never mixes two builds of one function.
#pragma once

#include <cstring>

#include "cpu/runtime.h"

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

constexpr Isa kIsa = Isa::TK_ISA;
constexpr int kLanes = kIsa == Isa::kAvx512 ? 16 : kIsa == Isa::kAvx2 ? 8 : 4;

template <class T>
using VectorOf [[gnu::vector_size(kLanes * sizeof(T))]] = T;
using Floats = VectorOf<float>;
using Bits = VectorOf<uint32_t>;
using Ints = VectorOf<int32_t>;

template <class Vector>
TK_INLINE Vector read(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
TK_INLINE void write(void* target, const Vector& vector) {
  std::memcpy(target, &vector, sizeof vector);
}

TK_INLINE Floats splat(float value) { return value - Floats{}; }
TK_INLINE Floats magnitude(Floats v) { return Floats(Bits(v) & 0x7fffffff); }

/// a * b + c, with one rounding where the instruction set has that.
TK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

/// The larger of two magnitudes, or NaN if either is: as integers, NaNs lie above infinity.
TK_INLINE Floats larger_magnitude(Floats a, Floats b) {
  return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
}

/// `v` within ±`limit`. NaN stays NaN.
TK_INLINE Floats clamp(Floats v, float limit) {
  v = v > limit ? splat(limit) : v;
  return v < -limit ? splat(-limit) : v;
}

TK_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

/// Lane i of the result is lane i ^ kStep.
template <int kStep>
TK_INLINE Floats swap_lanes(Floats v) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(v, v, (kLane ^ kStep)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

/// Combines all lanes, as a tree.
template <int kStep = kLanes / 2, class Op>
TK_INLINE float fold(Floats v, Op op) {
  const Floats other = swap_lanes<kStep>(v);
  if constexpr (kStep == 1) {
    return op(v, other)[0];
  } else {
    return fold<kStep / 2>(op(v, other), op);
  }
}

TK_INLINE float sum_of_lanes(Floats v) {
  return fold(v, [](Floats a, Floats b) { return a + b; });
}

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
