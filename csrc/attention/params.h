// A KV head serves `rows` query rows: row r is draft token r / group, and head r % group of its
// group. Logits and lse are in base 2 until they are stored.
#pragma once

#include <algorithm>

#include "attention/mask.h"
#include "attention/scratch.h"
#include "attention/softmax.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

/// An array of [B, T, Hq] rows.
struct HeadRows : Row {
  int64_t sequence_stride, draft_stride, head_stride;

  /// Whether rows of 16-bit elements can move in words of `bytes`.
  bool is_aligned(int bytes) const {
    return step == 2 &&
           ((uintptr_t(data) | sequence_stride | draft_stride | head_stride) & (bytes - 1)) == 0;
  }
};

struct AttentionParams : AttentionMask {
  PagedKv kv;
  HeadRows q, out, lse;
  Row page_table;  ///< The first sequence's pages.
  int64_t page_table_stride;
  Row sinks;
  int batch, rows;
  Divisor group;
  float scale, inverse_out_scale;
  SoftCap softcap;
  bool batch_invariant;
  bool has_packed_out;  ///< Of a 16-bit dtype, in aligned rows.
  bool is_latent;       ///< A value is the first channels of its key, and `kv.v` is `kv.k`.
  ScratchLayout layout;
  char* scratch;

  TK_INLINE int value_size() const { return layout.head_size; }
  TK_INLINE int draft_of(int row) const { return group.divide(row); }
  TK_INLINE int query_head(int head, int row) const {
    return (head - draft_of(row)) * group.value + row;
  }
  TK_INLINE Row row_of(const HeadRows& array, int sequence, int head, int row) const {
    return {array.data + uint32_t(sequence) * array.sequence_stride +
                uint32_t(draft_of(row)) * array.draft_stride +
                uint32_t(query_head(head, row)) * array.head_stride,
            array.step, array.dtype};
  }
  TK_INLINE Row pages_of(int sequence) const {
    return {page_table.data + sequence * page_table_stride, page_table.step, page_table.dtype};
  }

  /// What multiplies q . k: it gives the logit, or what a soft cap takes.
  TK_INLINE float logit_factor(int head) const {
    return scale * kv.k.scale_of(head) * (softcap ? 1 : kLog2E);
  }

  cpu::Work cpu_work(int sequences, int64_t tokens) const {
    return {std::max<int64_t>(tokens / 64, sequences) * kv.heads,
            int64_t(rows + 4) * 16 * kv.head_size};
  }
  cpu::Work cpu_work() const { return cpu_work(batch, int64_t(batch) * capacity); }
};

}  // namespace tvm_kernels
