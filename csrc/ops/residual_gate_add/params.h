#pragma once

#include "core/rows.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

struct GateParams {
  /// The columns in one item of CPU work, so that a single long row is shared out too.
  static constexpr int64_t kCpuTile = 8192;

  RowSpace rows;
  Rows residual, update, gate, y;
  DType product_dtype;  ///< Of update * gate.

  cpu::Work cpu_work() const {
    return {rows.count * ceil_div(rows.width, kCpuTile), std::min(rows.width, kCpuTile)};
  }
};

}  // namespace tvm_kernels
