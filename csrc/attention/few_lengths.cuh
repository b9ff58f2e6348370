// What a warp may guess of a batch while the kernel before it still runs.
#pragma once

#include "attention/params.h"

namespace tvm_kernels::cuda {

using namespace device;

/// The low word of an index that may not be final yet, and is checked like any other. The load
/// bypasses L1, where it would be found again after the wait.
TK_DEVICE uint32 guess(const char* address) {
  return load<1, Cache::kL2Only>(reinterpret_cast<const uint32*>(address))[0];
}

/// The lengths of a small batch, four neighbours to each lane. They describe plain sequences: with
/// all their drafts, no padding, and one row each of a packed q.
struct FewLengths {
  static constexpr int kPerLane = 4, kMost = kPerLane * kWarpSize;
  Array<int, kPerLane> own;

  /// With a draft mask and a window, a piece also depends on that mask.
  static bool suit(const AttentionParams& p) {
    return p.batch <= kMost && (!p.seq_starts || p.packed_rows == p.batch) &&
           !(p.draft_mask && p.window);
  }

  template <class Read>
  TK_DEVICE static FewLengths of(const AttentionParams& p, Read read) {
    return {map(indices(p), read)};
  }

  /// Whether the sequences are indeed as these say.
  TK_DEVICE bool hold(const AttentionParams& p) const {
    const auto at = indices(p);
    const auto read = [&](const Row& row, int fallback) {
      return map(at, [&](int i) { return read_small_index(row, i, fallback); });
    };
    const auto lengths = read(p.seq_lens, 0);
    bool holds = true;
    if (!p.has_plain_sequences()) {
      const auto starts = read(p.seq_starts, 0), counts = read(p.q_lens, p.drafts);
#pragma unroll
      for (int k = 0; k < kPerLane; ++k) {
        const int start = p.packed_rows ? at[k] : 0;
        holds &= (starts[k] == start) & (counts[k] == start + p.drafts);
      }
    }
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) holds &= lengths[k] == own[k];
    return __all_sync(kAllLanes, holds);
  }

  /// All lanes ask for the same.
  TK_DEVICE int at(int i) const {
    const int low = i & 1 ? own[1] : own[0], high = i & 1 ? own[3] : own[2];
    return __shfl_sync(kAllLanes, i & 2 ? high : low, i / kPerLane);
  }

 private:
  TK_DEVICE static Array<int, kPerLane> indices(const AttentionParams& p) {
    return map(Array<int, kPerLane>{{0, 1, 2, 3}},
               [&](int k) { return min(kPerLane * lane_index() + k, p.batch - 1); });
  }
};

}  // namespace tvm_kernels::cuda
