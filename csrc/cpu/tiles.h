// The CPU's items of work for operators that treat every element alike: runs of columns, so that a
// single long row is shared out too.
#pragma once

#include <algorithm>

#include "core/rows.h"
#include "cpu/runtime.h"

namespace tvm_kernels::cpu {

constexpr int64_t kTileColumns = 8192;

inline Work tile_work(const RowSpace& rows, int cost_per_element = 1) {
  return {rows.count * ceil_div(rows.width, kTileColumns),
          std::min(rows.width, kTileColumns) * cost_per_element};
}

struct RowTile {
  TK_INLINE RowTile(const RowSpace& rows, int64_t index) {
    const int64_t per_row = ceil_div(rows.width, kTileColumns),
                  row = per_row == 1 ? index : index / per_row;
    at = rows.locate(row);
    begin = (index - row * per_row) * kTileColumns;
    end = std::min(begin + kTileColumns, rows.width);
  }

  RowIndex at;
  int64_t begin, end;
};

}  // namespace tvm_kernels::cpu
