// Attention of many queries to a sequence, whose keys are dense, packed or paged.
#pragma once

#include <algorithm>

#include "attention/scratch.h"
#include "attention/softmax.h"
#include "core/kv_cache.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

/// An array of [B, S, H] rows. In a cache the first axis is the page, and in a packed array its
/// stride is 0.
struct TokenRows : Row {
  int64_t batch_stride, token_stride, head_stride;

  TK_INLINE Row at(int batch, int token, int head) const {
    return {data + batch * batch_stride + token * token_stride + head * head_stride, step, dtype};
  }
  /// Whether each row is contiguous, for elements of `size`, and starts at a multiple of `bytes`.
  bool is_aligned(int size, int bytes) const {
    return step == size &&
           (uintptr_t(data) | batch_stride | token_stride | head_stride) % bytes == 0;
  }
};

/// Of a cache's stored values.
struct HeadScales {
  Row array;
  float number = 1;  ///< In place of an absent array.

  TK_INLINE float of(int head) const {
    return array ? read_element<float>(array.address(head)) : number;
  }
};

/// The positions from `begin` to before `end`. It may be empty, or reversed.
struct KeySpan {
  int begin, end;
};

struct PrefillSequence {
  int index;
  int first_query, queries;  ///< On the token axis of q.
  int first_key, keys;       ///< The first is 0 unless keys are packed.
};

/// Of a packed call on a GPU: the list of its works, and then partial results. Neither shrinks as
/// the call grows, since an engine sizes its scratch once, for the largest.
struct PrefillScratch {
  /// That a sequence's keys are cut into.
  static constexpr int kMaxParts = 128;

  char* data;  ///< Aligned to 16 bytes.
  int64_t list_bytes, partial_bytes;

  static PrefillScratch of(int64_t batch, int64_t tokens, int64_t q_heads, int64_t kv_heads,
                           int64_t value_size) {
    constexpr int64_t kMostBytes = 1 << 26;
    for (int64_t* size : {&tokens, &q_heads, &value_size})
      *size = std::min<int64_t>(*size, 1 << 16);
    const int64_t of_parts = tokens * q_heads * kMaxParts * row_floats(value_size) * sizeof(float);
    const auto decode = ScratchLayout::of(batch, 1, q_heads, kv_heads, value_size, 0, false);
    return {nullptr, round_up<int64_t>(48 * (batch + 3), 128),
            std::min(std::max(of_parts, decode.bytes()), kMostBytes)};
  }

  /// A partial result has its normalised values, and then its lse in a sector of its own.
  TK_INLINE static int row_floats(int value_size) { return value_size + 8; }
  TK_INLINE char* partials() const { return data + list_bytes; }
  int64_t bytes() const { return list_bytes + partial_bytes; }
};

struct PrefillParams {
  /// These keep positions, and counts of rows and of tiles, within 32 bits.
  static constexpr int64_t kMaxTokens = 1 << 29, kMaxBatch = 1 << 22, kMaxRows = INT32_MAX;

  TokenRows q, k, v, out, lse;  ///< K and V have one dtype, and a uint8 cache is float8_e4m3fn.
  int batch;
  int queries;  ///< The size of q's token axis.
  int keys;     ///< The same of k, or the most that a sequence's pages can hold.
  int q_heads, kv_heads;
  int head_size, value_size;
  Divisor group;

  // Only `varlen_attention` has both offsets, and only `paged_attention` has lengths.
  Row q_offsets, k_offsets, seq_lens;
  Row page_table;  ///< The first sequence's pages. Without it, page b is sequence b.
  int64_t page_table_stride;
  int pages;
  Divisor page_size;  ///< With a table.
  HeadScales k_scales, v_scales;

  TokenRows mask;  ///< A row has an element for each key. Strides are 0 where it broadcasts.
  bool causal;
  int window;  ///< 0 for none, and at most kMaxTokens.
  float scale;
  SoftCap softcap;
  Row sinks;
  bool batch_invariant;
  PrefillScratch scratch;  ///< With offsets.
  /// Whether the kernels of `decode_attention` have just taken the sequences of one query.
  bool follows_decode;

  TK_INLINE float* partial_row(int row) const {
    return reinterpret_cast<float*>(scratch.partials()) + row * scratch.row_floats(value_size);
  }

  /// What a query sees, but for the mask.
  TK_INLINE KeySpan seen_by(const PrefillSequence& s, int query) const {
    const int position = query + s.keys - s.queries;
    const int end = causal ? position + 1 : window ? position + window : s.keys;
    return {window ? std::max(position - window + 1, 0) : 0, std::min(end, s.keys)};
  }

  /// Pages before the one that holds `seen_by(s, 0).begin` are not read, and may have any id.
  TK_INLINE int page_of(int sequence, int entry) const {
    const Row row{page_table.data + sequence * page_table_stride, page_table.step,
                  page_table.dtype};
    return read_small_index(row, entry, sequence);
  }

  cpu::Work cpu_work() const {
    return {int64_t(q_offsets ? 1 : batch) * queries * q_heads,
            int64_t(std::min(keys, 1 << 20) + 8) * (head_size + value_size) / 8};
  }
};

}  // namespace tvm_kernels
