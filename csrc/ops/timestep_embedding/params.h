#pragma once

#include <cmath>

#include "core/rows.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

// Angles reach thousands of radians, where float32 resolves only 1e-4. So they are formed and
// reduced in float64, in half-turns, and only the sine and cosine of the remainder are float32.
struct TimestepParams {
  RowSpace rows;
  Rows t, out;
  int64_t half;        ///< The number of frequencies.
  int64_t sin_column;  ///< Where the sines start: 0 or `half`.
  int64_t cos_column;
  double first_frequency;  ///< In half-turns per unit of t.
  double log_ratio;        ///< Of one frequency to the one before.

  TK_INLINE double frequency(int64_t i) const { return first_frequency * exp(log_ratio * i); }
  cpu::Work cpu_work() const { return {rows.count, 2 * rows.width}; }
};

/// `f(Tag<T>)` for the built-in type T of `dtype`, which is an integer or float64.
template <class F>
TK_INLINE double with_integer_or_double(DType dtype, F f) {
  switch (dtype) {  // clang-format off
    case DType::kInt8: return f(Tag<int8_t>{});
    case DType::kInt16: return f(Tag<int16_t>{});
    case DType::kInt32: return f(Tag<int32_t>{});
    case DType::kInt64: return f(Tag<int64_t>{});
    case DType::kUInt8: return f(Tag<uint8_t>{});
    case DType::kUInt16: return f(Tag<uint16_t>{});
    case DType::kUInt32: return f(Tag<uint32_t>{});
    case DType::kUInt64: return f(Tag<uint64_t>{});
    default: return f(Tag<double>{});
  }  // clang-format on
}

}  // namespace tvm_kernels
