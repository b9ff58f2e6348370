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

/// The low word of an index that may not be final yet. It only steers prefetches, and is checked
/// like any other. The load bypasses L1, where it would be found again after the wait.
TK_DEVICE uint32 guess(const char* address) {
  return load<1, Cache::kL2Only>(reinterpret_cast<const uint32*>(address))[0];
}

/// For a Schedule, in place of FinalLengths.
struct GuessedLengths {
  /// Other calls would take longer to guess than it saves: every warp reads all lengths from L2.
  static bool suit(const AttentionParams& p) {
    return p.batch <= 64 && !p.seq_starts && !(p.draft_mask && p.window);
  }
  TK_DEVICE static bool are_plain(const AttentionParams&) { return true; }
  TK_DEVICE static int read(const AttentionParams& p, int i) {
    return guess(p.seq_lens.address(i));
  }
};

/// Starts on a warp's `count` query rows of a guessed piece, at most 16.
TK_DEVICE void prefetch_queries(const AttentionParams& p, const Piece& piece, int head,
                                int first_row, int count) {
  const int row = first_row + lane_index() % count, lanes = kWarpSize / count;
  if (row < p.rows)
    prefetch_l2(p.row_of(p.q, piece.sequence.index, head, row)
                    .address(lane_index() / count * p.kv.head_size / lanes));
}

/// Starts on the first `count` keys and values of a guessed piece, with the warps of its ring. They
/// keep memory busy through the end of the kernel before and the set-up of this one.
TK_DEVICE void prefetch_keys(const AttentionParams& p, const Piece& piece, int head, int count) {
  const int sequence = piece.sequence.index;
  const int end = min(min(piece.end, piece.sequence.end), piece.begin + count);
#pragma unroll 1
  for (int key = piece.begin + threadIdx.y * kWarpSize + lane_index(); key < end;
       key += blockDim.y * kWarpSize) {
    const int index = p.kv.page_size.divide(key), token = key - index * p.kv.page_size.value;
    const uint32 page = p.page_table ? guess(p.pages_of(sequence).address(index)) : sequence;
    if (page >= uint32(p.kv.pages) || key < piece.first) continue;
#pragma unroll 1
    for (int byte = 0; byte < p.kv.head_size * p.kv.element_size; byte += 128) {
      prefetch_l2(p.kv.k.address(page, token, head) + byte);
      prefetch_l2(p.kv.v.address(page, token, head) + byte);
    }
  }
  __syncwarp();  // Or the lanes would run apart from here on.
}

}  // namespace tvm_kernels::cuda
