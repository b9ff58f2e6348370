// What a kernel brings into L2 while the kernel before it still runs.
#pragma once

#include "attention/schedule.cuh"

namespace tvm_kernels::cuda {

/// Starts bringing the lengths and the page table into L2, a sector per thread of the grid.
TK_DEVICE void prefetch_indices(const AttentionParams& p) {
  constexpr int kEntriesPerSector = 8;
  const int index = thread_index() * gridDim.x + blockIdx.x;
  if (index < ceil_div(p.batch, kEntriesPerSector))
    prefetch_l2(p.seq_lens.address(index * kEntriesPerSector));
  if (!p.page_table || p.capacity == 0) return;
  const int sectors = p.kv.page_size.divide(p.capacity - 1) / kEntriesPerSector + 1,
            sequence = index / sectors;
  if (sequence < p.batch)
    prefetch_l2(p.pages_of(sequence).address((index - sequence * sectors) * kEntriesPerSector));
}

/// One of the warps that share a job.
struct WarpOf {
  int index, count;
};

/// Starts on `count` query rows of a guessed piece. Eight lanes share a row.
TK_DEVICE void prefetch_queries(const AttentionParams& p, const Piece& piece, int head,
                                int first_row, int count, WarpOf warp) {
#pragma unroll 1
  for (int row = warp.index * 4 + lane_index() / 8; row < count; row += warp.count * 4) {
    const Row q = p.row_of(p.q, piece.sequence.place, head, first_row + row);
#pragma unroll 1
    for (int channel = lane_index() % 8 * 64; channel < p.kv.head_size; channel += 8 * 64)
      prefetch_l2(q.address(channel));
  }
  __syncwarp();
}

/// Starts on the first `count` keys and values of a guessed piece. They keep memory busy through
/// the end of the kernel before and the set-up of this one.
TK_DEVICE void prefetch_keys(const AttentionParams& p, const Piece& piece, int head, int count,
                             WarpOf warp) {
  const int sequence = piece.sequence.index;
  const int end = min(min(piece.end, piece.sequence.end), piece.begin + count);
#pragma unroll 1
  for (int key = piece.begin + warp.index * kWarpSize + lane_index(); key < end;
       key += warp.count * kWarpSize) {
    const int index = p.kv.page_size.divide(key), token = key - index * p.kv.page_size.value;
    const uint32 page = p.page_table ? guess(p.pages_of(sequence).address(index)) : sequence;
    if (page >= uint32(p.kv.pages) || key < piece.first) continue;
#pragma unroll 1
    for (int byte = 0; byte < p.kv.head_size * p.kv.element_size; byte += 128) {
      prefetch_l2(p.kv.k.address(page, token, head) + byte);
      if (!p.is_latent) prefetch_l2(p.kv.v.address(page, token, head) + byte);
    }
  }
  __syncwarp();  // Or the lanes would run apart from here on.
}

}  // namespace tvm_kernels::cuda
