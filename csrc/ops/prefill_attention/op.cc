#include <tvm/ffi/function.h>

#include "args/prefill_attention.h"
#include "ffi/attention.h"
#include "ops/prefill_attention/host_indices.h"

namespace tvm_kernels {
namespace {

using Params = PrefillParams;

// The axes from `token_axis` on are [S, H], or [S, H, D]. One before them is the batch.
TokenRows token_rows(const Tensor& array, int token_axis) {
  if (!array) return {};
  return {array.row(), token_axis > 0 ? array.stride(0) : 0, array.stride(token_axis),
          array.stride(token_axis + 1)};
}

TokenRows token_rows(const Cache4d& cache, const PagedKv& kv) {
  return {{cache.data, kv.element_size, kv.dtype},
          cache.page_stride,
          cache.token_stride,
          cache.head_stride};
}

bool has_few_rows(int64_t tokens, int64_t heads) {
  return heads <= Params::kMaxRows / std::max<int64_t>(tokens, 1);
}

int checked_tokens(const Tensor& array) {
  if (array.size(-3) > Params::kMaxTokens) {
    value_error(array.name(), " has shape ", to_text(array.shape()), ", expected at most ",
                Params::kMaxTokens, " tokens");
  }
  return array.size(-3);
}

int checked_batch(const Tensor& array, int64_t batch) {
  if (batch > Params::kMaxBatch) {
    value_error(array.name(), " has shape ", to_text(array.shape()), ", expected at most ",
                Params::kMaxBatch, " sequences");
  }
  return batch;
}

void check_query(const Tensor& q, bool is_packed, Params& p) {
  const int rank = is_packed ? 3 : 4;
  q.dtype(kActivations).rank_between(rank, rank, is_packed ? "[Nq, Hq, D]" : "[B, Sq, Hq, D]");
  p.head_size = checked_head_size(q, kMaxHeadSize);
  p.batch = is_packed ? 1 : checked_batch(q, q.size(0));
  p.queries = checked_tokens(q);
  if (!has_few_rows(int64_t(p.batch) * p.queries, q.size(-2))) {
    value_error("q has shape ", to_text(q.shape()), ", expected at most ", Params::kMaxRows,
                " rows (its tokens times its heads)");
  }
  p.q_heads = q.size(-2);
  p.q = token_rows(q, rank - 3);
}

void check_keys_and_values(const Tensor& q, const Tensor& k, const Tensor& v, Params& p) {
  const int rank = q.rank();
  k.dtype(q.dtype(), "the dtype of q")
      .rank_between(rank, rank, rank == 3 ? "[Nk, Hkv, D]" : "[B, Sk, Hkv, D]")
      .shape(Shape(q.shape().first(rank - 3), {k.size(-3), k.size(-2), p.head_size}),
             rank == 3 ? "the D of q" : "the B and D of q");
  v.dtype(q.dtype(), "the dtype of q")
      .rank_between(rank, rank, rank == 3 ? "[Nk, Hkv, Dv]" : "[B, Sk, Hkv, Dv]")
      .shape(Shape(k.leading_shape(), {v.size(-1)}), "the leading axes of k");
  p.keys = checked_tokens(k);
  p.value_size = checked_head_size(v, kMaxHeadSize);
  p.group = checked_group(q, k.size(-2), "k");
  p.kv_heads = p.q_heads / p.group.value;
  p.k = token_rows(k, rank - 3);
  p.v = token_rows(v, rank - 3);
}

void check_mask(const Tensor& mask, Params& p) {
  if (!mask) return;
  mask.dtype({DType::kBool, kActivations})
      .broadcasts_to(Shape{p.batch, p.q_heads, p.queries, p.keys}, "[B, Hq, Sq, Sk]");
  const auto stride = [&](int axis) { return -axis <= mask.rank() ? mask.stride(axis) : 0; };
  p.mask = {{mask.data(), stride(-1), mask.dtype()}, stride(-4), stride(-2), stride(-3)};
}

void check_q_offsets(const Tensor& offsets, Params& p) {
  offsets.dtype(kIndices).rank_between(1, 1, "[B + 1]");
  if (offsets.size(0) == 0) value_error("q_offsets has shape [0], expected [B + 1]");
  p.batch = checked_batch(offsets, offsets.size(0) - 1);
  p.q_offsets = offsets.row();
}

void check_cache(Call& call, const PagedAttentionArgs& a, Params& p) {
  const PagedKv kv = check_paged_kv(call, CacheArgs::of(a), a.q);
  p.value_size = checked_head_size(a.v_cache, kMaxHeadSize);
  p.group = checked_group(a.q, kv.heads, "k_cache in this layout");
  p.kv_heads = kv.heads;
  p.k = token_rows(kv.k, kv), p.k_scales = {kv.k.scales, kv.k.scale};
  p.v = token_rows(kv.v, kv), p.v_scales = {kv.v.scales, kv.v.scale};
  p.pages = kv.pages, p.page_size = kv.page_size;
  p.keys = checked_capacity(a.page_table, kv, a.k_cache, p.batch, Params::kMaxTokens);
  p.page_table = a.page_table.row();
  p.page_table_stride = a.page_table ? a.page_table.stride(0) : 0;
  p.seq_lens =
      a.seq_lens.dtype(kIndices).shape(Shape{p.batch}, "one per sequence of q_offsets").row();
}

// What the three operators have in common, once their arrays of queries and keys are in `p`.
void finish(Call& call, const auto& a, const Tensor& v, const Tensor& scratch, Params& p) {
  const Tensor& q = a.q;
  p.causal = a.causal;
  check_softmax(a, Params::kMaxTokens, p);
  a.out.dtype(q.dtype(), "the dtype of q")
      .shape(Shape(q.leading_shape(), {p.value_size}), "the shape of q, with the head size of V");
  a.lse.dtype(DType::kFloat32).shape(q.leading_shape(), "the shape of q without D");
  p.out = token_rows(a.out, q.rank() - 3);
  p.lse = token_rows(a.lse, q.rank() - 3);
  if (p.q_offsets)
    p.scratch = PrefillScratch::of(p.batch, p.queries, p.q_heads, p.kv_heads, p.value_size);
  const int64_t bytes = p.scratch.bytes();
  check_scratch(scratch, bytes, "packed_attention_scratch_bytes");
  call.forbid_all_in_place();
  call.finish_checks();

  if (a.out.elements() == 0 && a.lse.elements() == 0) return;
  if (p.head_size == 0 || p.value_size == 0) {
    value_error((p.head_size == 0 ? q : v).name(),
                " has head size 0, expected 8 or more unless all results are empty");
  }
  if (call.can_read_data()) {
    check_indices(p);
  } else if (p.q_offsets) {
    p.scratch.data = scratch ? scratch.data() : call.borrow_scratch(p, bytes);
  }
  call.run(p);
}

void attention(Call& call, const AttentionArgs& a) {
  Params p{};
  check_query(a.q, false, p);
  check_keys_and_values(a.q, a.k, a.v, p);
  check_mask(a.mask, p);
  finish(call, a, a.v, Tensor::absent(), p);
}

void varlen_attention(Call& call, const VarlenAttentionArgs& a) {
  Params p{};
  check_query(a.q, true, p);
  check_keys_and_values(a.q, a.k, a.v, p);
  check_q_offsets(a.q_offsets, p);
  a.k_offsets.dtype(kIndices).shape(a.q_offsets.shape(), "the shape of q_offsets");
  p.k_offsets = a.k_offsets ? a.k_offsets.row() : p.q_offsets;
  finish(call, a, a.v, a.scratch, p);
}

void paged_attention(Call& call, const PagedAttentionArgs& a) {
  Params p{};
  check_query(a.q, true, p);
  check_q_offsets(a.q_offsets, p);
  check_cache(call, a, p);
  p.batch_invariant = a.batch_invariant;
  finish(call, a, a.v_cache, a.scratch, p);
}

// Sizes that the operators refuse need no scratch.
int64_t scratch_bytes(int64_t batch, int64_t rows, int64_t q_heads, int64_t kv_heads,
                      int64_t value_size) {
  if (std::min({batch, rows, q_heads, kv_heads, value_size}) < 0) {
    TVM_FFI_THROW(ValueError) << "packed_attention_scratch_bytes: a size is negative";
  }
  if (batch > Params::kMaxBatch) return 0;
  return PrefillScratch::of(batch, rows, q_heads, kv_heads, value_size).bytes();
}

}  // namespace

TK_EXPORT_OPERATOR(attention)
TK_EXPORT_OPERATOR(varlen_attention)
TK_EXPORT_OPERATOR(paged_attention)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(packed_attention_scratch_bytes, scratch_bytes)

}  // namespace tvm_kernels
