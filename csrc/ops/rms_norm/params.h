#pragma once

#include "core/rows.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

struct RmsNormParams {
  RowSpace rows;
  Rows x, residual, y, residual_out;
  Row weight;
  float eps;
  float inverse_width;
  float weight_offset;
  bool stepwise;
  DType hidden_dtype;  ///< Of x + residual.
  DType result_dtype;  ///< Of the result before quantisation.
  DType quant;         ///< kNone without quantisation.
  int group_size;      ///< 0 for one scale per row.
  float fixed_scale;   ///< 0 unless the scale was given as a number.
  Row smooth_scale, static_scale;
  Rows scale, inv_rms, unquantized;

  cpu::Work cpu_work() const { return {rows.count, rows.width}; }
};

}  // namespace tvm_kernels
