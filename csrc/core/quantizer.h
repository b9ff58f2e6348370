// How rows become 8-bit values and their scales.
#pragma once

#include "core/rows.h"

namespace tvm_kernels {

struct Quantizer {
  DType dtype = DType::kNone;
  int group_size;      ///< 0 for one scale per row.
  float given_number;  ///< In place of an absent `given`.
  Row smooth_scale;
  /// One float: the static scale, or with `scales` the bound on the magnitudes that they come from.
  Row given;
  Rows scales;  ///< Those that are computed.

  TK_INLINE bool has_row_scale() const { return scales && group_size == 0; }
};

/// NaN stays NaN.
TK_INLINE float bounded(float magnitude, float bound) {
  return magnitude > bound ? bound : magnitude;
}

}  // namespace tvm_kernels
