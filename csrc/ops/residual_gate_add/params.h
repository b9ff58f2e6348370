#pragma once

#include "core/rows.h"
#include "cpu/tiles.h"

namespace tvm_kernels {

struct GateParams {
  RowSpace rows;
  Rows residual, update, gate, y;
  DType product_dtype;  ///< Of update * gate.

  cpu::Work cpu_work() const { return cpu::tile_work(rows); }
};

}  // namespace tvm_kernels
