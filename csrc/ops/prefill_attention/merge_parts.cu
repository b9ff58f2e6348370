// The last launch of a packed call. It joins the parts of each row of q that has some, in order.
#include "attention/results.cuh"
#include "ops/prefill_attention/query_rows.cuh"

namespace tvm_kernels::cuda {
namespace {

constexpr int kThreads = 256;

// The last whose rows start at or before this one.
TK_DEVICE int find_rank(const WorkList& list, int count, uint32 row) {
  int rank = 0;
  for (int half; (half = count / 2) > 0; count -= half)
    rank += list.entries[rank + half].first_merged <= row ? half : 0;
  return rank;
}

// Eight columns of the partial results from `first` on, which lie `stride` rows apart.
TK_DEVICE Attended merge(const PrefillParams& p, int first, int stride, int parts, int column) {
  Merger merger;
#pragma unroll 2
  for (int part = 0; part < parts; part += Merger::kBatch) {
    Array<Array<float, 8>, Merger::kBatch> values;
    Array<float, Merger::kBatch> lse;
#pragma unroll
    for (int k = 0; k < Merger::kBatch; ++k) {
      const float* row = p.partial_row(first + min(part + k, parts - 1) * stride);
      values[k] = load<8, Cache::kL2Only>(row + column);
      lse[k] = load<1, Cache::kL2Only>(row + p.value_size)[0] * kLog2E;
      if (part + k >= parts) lse[k] = -INFINITY;
    }
    merger.add(values, lse);
  }
  return merger.result();
}

__global__ void __launch_bounds__(kThreads)
    merge_parts_kernel(const __grid_constant__ PrefillParams p) {
  if (decode_left_nothing(p)) return;
  release_next_kernel();
  // Else the kernel before had waited before it let this one start, and the list is final.
  if (p.follows_decode) wait_for_previous_kernel();
  const WorkList& list = WorkList::of(p);
  const uint32 row_vectors = p.value_size / 8, vectors = list.merged_rows * row_vectors;
  for (uint32 i = blockIdx.x * kThreads + threadIdx.x; i < vectors; i += gridDim.x * kThreads) {
    const WorkList::Entry& place = list.entries[find_rank(list, p.batch + 2, i / row_vectors)];
    const WorkList::Entry& entry = list.entries[place.ranked];
    const PrefillSequence s = entry.sequence;
    const int row = i / row_vectors - place.first_merged, column = i % row_vectors * 8;
    const int token = s.first_query + row / p.q_heads, head = row % p.q_heads;
    const int first = entry.first_partial + row, parts = entry.parts;
    wait_for_previous_kernel();
    const Attended merged = merge(p, first, s.queries * p.q_heads, parts, column);
    RowResult result{1, merged.lse * kLn2};
    join_sink(result, p, head);
    Strided{p.value_size}.store(p.out.at(0, token, head), column, merged.values * result.factor);
    if (p.lse && column == 0) store_float(p.lse.at(0, token, head), 0, result.lse);
  }
  wait_for_previous_kernel();  // So that this kernel's end implies that one's.
}

}  // namespace

void launch_merge_parts(const PrefillParams& p, const Tiling& tiling, const Launcher& launcher) {
  if (!tiling.may_split) return;
  const int64_t vectors = int64_t(p.queries) * p.q_heads * p.value_size / 8;
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(vectors, kThreads),
                                           2 * launcher.device().multiprocessors);
  launcher.launch(merge_parts_kernel, {blocks, kThreads}, [] { return "merge_parts"; }, p);
}

}  // namespace tvm_kernels::cuda
