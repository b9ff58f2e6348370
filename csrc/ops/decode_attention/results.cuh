// Where a piece's result goes: to the output, or to a slot of the scratch memory.
#pragma once

#include <tvm_kernels/device/math.cuh>

#include "cuda/quantize.cuh"
#include "cuda/row_access.cuh"
#include "ops/decode_attention/schedule.cuh"

namespace tvm_kernels::cuda {

/// Eight normalised outputs of one query row, over some of its keys.
struct Attended {
  Array<float, 8> values;
  float lse;

  /// What is stored for a row that has no keys, and for a sequence that is invalid.
  TK_DEVICE void override(bool is_empty, bool is_invalid) {
    if (is_empty) clear(values), lse = -INFINITY;
    if (is_invalid) fill(values, NAN), lse = NAN;
  }
};

TK_DEVICE void store_final(const AttentionParams& p, int sequence, int head, int row, int column,
                           Attended result) {
  float factor = p.kv.v.scale_of(head) * p.inverse_out_scale;
  if (p.sinks && result.lse != -INFINITY) {
    const float sink = kLog2E * load_float(p.sinks.address(p.query_head(head, row)), p.sinks.dtype);
    const float top = Max{}(sink, result.lse), own = fast_exp2(result.lse - top);
    const float total = own + fast_exp2(sink - top);
    factor *= own / total;
    result.lse = top + log2f(total);
  }
  const Strided access{p.kv.head_size};
  const Row out = p.row_of(p.out, sequence, head, row);
  if (out.dtype == DType::kFloat8E4M3) {
    access.store_bytes(out, column, quantize(result.values * factor, DType::kFloat8E4M3));
  } else {
    access.store(out, column, result.values * factor);
  }
  if (p.lse && column == 0) {
    *reinterpret_cast<float*>(p.row_of(p.lse, sequence, head, row).data) = result.lse * kLn2;
  }
}

TK_DEVICE void store_piece(const AttentionParams& p, const Piece& piece, int head, int row,
                           int column, const Attended& result) {
  if (piece.slot < 0) return store_final(p, piece.sequence.index, head, row, column, result);
  const int slot_row = head * p.rows + row;
  store(p.layout.output(p.scratch, piece.slot, slot_row) + column, result.values);
  if (column == 0) *p.layout.lse(p.scratch, piece.slot, slot_row) = result.lse;
}

}  // namespace tvm_kernels::cuda
