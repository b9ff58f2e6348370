// Chooses the kernels.
#include <tvm_kernels/device/base.cuh>

#include "attention/params.h"
#include "ops/prefill_attention/kernels.h"

namespace tvm_kernels::cuda {
namespace {

/// The same call as one of `decode_attention`, which attends only the sequences of one query. Its
/// kernels read any cache at the speed of memory.
std::optional<AttentionParams> as_decode(const PrefillParams& p) {
  // More heads to a key make good use of a tile of rows. The other bound is that operator's own.
  constexpr int64_t kMostGroup = 16, kMostTableTokens = int64_t(1) << 34;
  if (!p.seq_lens || p.batch_invariant || p.q.dtype == DType::kFloat32 ||
      p.head_size != p.value_size || p.group.value > kMostGroup ||
      int64_t(p.batch) * p.keys > kMostTableTokens)
    return {};
  const auto cache = [](const TokenRows& rows, const HeadScales& scales) {
    return Cache4d{rows.data,        rows.batch_stride, rows.token_stride,
                   rows.head_stride, scales.array,      scales.number};
  };
  const auto heads = [](const TokenRows& rows) {
    return HeadRows{rows, rows.token_stride, 0, rows.head_stride};
  };
  AttentionParams d{};
  d.seq_lens = p.seq_lens, d.packed_rows = p.queries;
  d.seq_starts = d.q_lens = p.q_offsets, d.q_lens.data += p.q_offsets.step;
  d.batch = p.batch, d.drafts = 1, d.rows = p.group.value, d.group = p.group;
  d.kv = {cache(p.k, p.k_scales),
          cache(p.v, p.v_scales),
          p.k.dtype,
          int(p.k.step),
          p.pages,
          p.page_size,
          p.kv_heads,
          p.head_size};
  d.page_table = p.page_table, d.page_table_stride = p.page_table_stride, d.capacity = p.keys;
  d.q = heads(p.q), d.out = heads(p.out), d.lse = heads(p.lse);
  d.has_packed_out = d.out.is_aligned(16), d.inverse_out_scale = 1;
  d.scale = p.scale, d.window = p.window, d.softcap = p.softcap, d.sinks = p.sinks;
  d.layout = ScratchLayout::of(p.batch, 1, p.q_heads, p.kv_heads, p.head_size, p.keys, false);
  d.scratch = p.scratch.partials();
  if (d.layout.bytes() > p.scratch.partial_bytes) return {};
  return d;
}

/// Two more launches cost some microseconds, even if no sequence has just one query. The Hopper
/// kernel itself reads a 16-bit cache nearly as fast.
bool repays_decode(const PrefillParams& p, const Device& device) {
  const bool streams = device.has_wgmma() && p.k.dtype == p.q.dtype && p.head_size <= 256 &&
                       (!p.page_table || p.page_size.value % 8 == 0);
  const int most_queries = p.batch == 1 ? 1 : streams ? 2 : 256;  // To a sequence, on average.
  return p.queries <= int64_t(most_queries) * p.batch;
}

template <class T>
void run_16_bit(const PrefillParams& p, const Launcher& launcher) {
  if constexpr (kHasSm90Code) {
    const int key_size = p.k.dtype == p.q.dtype ? 2 : 1;
    const bool is_contiguous = p.q.step == 2 && p.k.step == key_size && p.v.step == key_size;
    if (launcher.device().has_wgmma() && is_contiguous && p.out.is_aligned(2, 16) &&
        try_hopper<T>(p, launcher))
      return;
  }
  run_portable<T>(p, launcher);
}

}  // namespace

template <>
void run(const PrefillParams& given, const Launcher& launcher) {
  PrefillParams p = given;
  if (const auto decode = as_decode(p); decode && repays_decode(p, launcher.device()))
    run(*decode, launcher), p.follows_decode = true;
  if (p.q.dtype == DType::kFloat32) return run_portable<float>(p, launcher);
  p.q.dtype == DType::kFloat16 ? run_16_bit<device::float16>(p, launcher)
                               : run_16_bit<device::bfloat16>(p, launcher);
}

template <>
bool uses_scratch(const PrefillParams& p, const Device&) {
  return bool(p.q_offsets);
}

}  // namespace tvm_kernels::cuda
