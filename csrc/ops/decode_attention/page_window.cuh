// The page ids of a piece, 32 at a time and one window ahead: a load waits behind all earlier copies
// of its multiprocessor, so one per tile would stall the stream.
#pragma once

#include "ops/decode_attention/schedule.cuh"

namespace tvm_kernels::cuda {

/// Where a key lies.
struct KeyPlace {
  int page;  ///< Negative if its id is outside the cache.
  int token;
};

/// A whole warp uses it, for the tiles of a piece in rising order.
template <int kTokens>
class PageWindow {
 public:
  TK_DEVICE PageWindow(const AttentionParams& p, const Piece& piece)
      : p_(p), piece_(piece), end_(piece.begin) {
    start_loading();
  }

  /// Whether a key is to be read.
  TK_DEVICE bool holds(int key) const { return key >= piece_.first && key < stop(); }

  TK_DEVICE void move_to(int tile_key) {
    if (tile_key < end_) return;
    pages_ = loaded_high_ == 0 && loaded_ < uint32(p_.kv.pages) ? int(loaded_) : -1;
    first_entry_ = p_.kv.page_size.divide(end_);
    // So many tokens touch at most 32 pages, wherever they start.
    end_ += (31 * min(p_.kv.page_size.value, 1 << 20) + 1) / kTokens * kTokens;
    start_loading();
  }

  /// For a key of the current tile.
  TK_DEVICE KeyPlace find(int key) const {
    const int entry = p_.kv.page_size.divide(key);
    return {__shfl_sync(kAllLanes, pages_, entry - first_entry_), key - entry * p_.kv.page_size.value};
  }

 private:
  TK_DEVICE int stop() const { return min(piece_.end, piece_.sequence.end); }

  TK_DEVICE void start_loading() {
    const int entry = p_.kv.page_size.divide(end_) + lane_index();
    loaded_ = piece_.sequence.index, loaded_high_ = 0;
    if (!p_.page_table || end_ >= stop() || entry > p_.kv.page_size.divide(stop() - 1)) return;
    const auto* id = reinterpret_cast<const uint32*>(p_.pages_of(piece_.sequence.index).address(entry));
    loaded_ = id[0];
    if (p_.page_table.dtype == DType::kInt64) loaded_high_ = id[1];
  }

  const AttentionParams& p_;
  const Piece& piece_;
  int pages_, first_entry_, end_;  // This lane's id in the current window, and that window's span.
  uint32 loaded_, loaded_high_;    // Its id in the next one.
};

/// Brings the start of a share into L2 while the previous kernel ends. The lengths and page ids may
/// still change, so each is checked, and all are read again after the wait.
TK_DEVICE void prefetch_share(const AttentionParams& p, const SchedulePlan& plan, int share, int head, int tokens, int step) {
  Piece piece;
  if (!Schedule<PeekIndex>(p, plan, share).next(piece)) return;
  const int first = max(piece.begin, piece.first);
  const int stop = min(min(piece.end, piece.sequence.end), first + tokens);
  if (lane_index() < p.rows) prefetch_l2(p.row_of(p.q, piece.sequence.index, head, lane_index()).data);
#pragma unroll 2
  for (int key = first + lane_index(); key < stop; key += kWarpSize) {
    const int entry = p.kv.page_size.divide(key), token = key - entry * p.kv.page_size.value;
    const int64_t page = p.page_table ? PeekIndex{}(p.pages_of(piece.sequence.index), entry) : piece.sequence.index;
    if (uint64_t(page) >= uint64_t(p.kv.pages)) continue;
#pragma unroll 1
    for (int i = 0; i < p.kv.head_size * p.kv.element_size; i += step) {
      prefetch_l2(p.kv.k.address(page, token, head) + i);
      prefetch_l2(p.kv.v.address(page, token, head) + i);
    }
  }
}

}  // namespace tvm_kernels::cuda
