// Shares out a batch's keys on the device, from the lengths as they are when the kernel runs.
//
// The tiles of all sequences lie end to end on one line, which is cut into equal shares. Each share
// has a worker for every KV head, and a worker's piece is what its share holds of one sequence. For
// batch invariance a sequence is cut by its own length, and a piece goes where its first tile lies.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "ops/decode_attention/params.h"

namespace tvm_kernels::cuda {

using namespace device;

struct SchedulePlan {
  Divisor shares;
  int least_share;  ///< In tiles.
  int tile_log2;    ///< Of the tokens in a tile.
  bool by_length;   ///< Whether sequences are cut by their own length.
  bool merges;      ///< Whether any can be cut at all.

  /// An empty sequence counts as a tile too, so that some worker writes its zeros.
  TK_DEVICE int tiles_of(const Sequence& s) const {
    return max(((s.end - 1) >> tile_log2) + 1 - (s.first >> tile_log2), 1);
  }

  /// In tiles, for a sequence that is cut by its length.
  TK_DEVICE int piece_size(const ScratchLayout& layout, int tiles) const {
    return layout.piece_tokens(tiles << tile_log2, layout.piece_limit) >> tile_log2;
  }
};

struct Piece {
  Sequence sequence;
  int first;       ///< The sequence's first key to read.
  int begin, end;  ///< Positions, in whole tiles.
  int slot;        ///< For its partial result, or -1 if it is the whole sequence.
};

/// A part in merging the pieces of a sequence.
struct MergeJob {
  int sequence;
  int pieces;      ///< Below 2, there is nothing to do.
  int first_slot;  ///< Piece i > 0 is in `next_slot + i - 1`.
  int next_slot;
  int part, parts;
};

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

/// The pieces of one share. A whole warp makes it.
class Schedule {
 public:
  TK_DEVICE Schedule(const AttentionParams& p, const SchedulePlan& plan, int share)
      : p_(p), plan_(plan), share_(share) {
    find_first_sequence();
  }

  TK_DEVICE bool next(Piece& piece) {
    while (index_ < p_.batch && cursor_ < limit()) {
      const Sequence s = p_.sequence(index_);
      const int tiles = plan_.tiles_of(s), origin = s.first >> plan_.tile_log2;
      int begin = cursor_ - base_, end;
      const bool found = plan_.by_length ? cut_by_length(tiles, begin, end, piece.slot)
                                         : cut_by_share(tiles, begin, end, piece.slot);
      cursor_ = base_ + end;
      if (end == tiles) ++index_, base_ += tiles;
      if (!found) continue;
      piece.sequence = s;
      piece.first = p_.first_seen(s);
      piece.begin = (origin + begin) << plan_.tile_log2;
      piece.end = (origin + end) << plan_.tile_log2;
      return true;
    }
    return false;
  }

  /// The shares that continue a sequence divide the merging of it. Call this in place of `next`.
  TK_DEVICE MergeJob merge_job() const {
    const int begin = cursor_ - base_;
    if (index_ >= p_.batch || begin == 0) return {};
    const int part = ceil_div(begin, size_) - 1, opener = share_ - part - 1;
    const int parts = part + ceil_div(plan_.tiles_of(p_.sequence(index_)) - begin, size_);
    return {index_, parts + 1, plan_.shares.value + opener, opener + 1, part, parts};
  }

 private:
  TK_DEVICE int limit() const { return (share_ + 1) * size_; }

  // A 32-way search: each lane adds up a run of sequences, and one run is searched again.
  TK_DEVICE void find_first_sequence() {
    const int lane = lane_index();
    for (int count = p_.batch;;) {
      const int run = ceil_div(count, kWarpSize), stop = min((lane + 1) * run, count);
      int own = 0;
#pragma unroll 4
      for (int i = lane * run; i < stop; ++i) own += plan_.tiles_of(p_.sequence(index_ + i));
      int through = own;
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int before = __shfl_up_sync(kAllLanes, through, step);
        if (lane >= step) through += before;
      }
      if (size_ == 0) {
        const int total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
        size_ = max(plan_.shares.divide(total + plan_.shares.value - 1), plan_.least_share);
        cursor_ = share_ * size_;
      }
      const int owner = __ffs(__ballot_sync(kAllLanes, base_ + through > cursor_)) - 1;
      if (owner < 0) {
        index_ = p_.batch;
        return;
      }
      base_ += __shfl_sync(kAllLanes, through - own, owner);
      index_ += owner * run;
      count = min(run, count - owner * run);
      if (run == 1) return;
    }
  }

  // A share has at most one piece that continues a sequence, and one that leaves its own
  // unfinished.
  TK_DEVICE bool cut_by_share(int tiles, int begin, int& end, int& slot) const {
    end = min(limit() - base_, tiles);
    slot = begin > 0 ? share_ : end < tiles ? plan_.shares.value + share_ : -1;
    return true;
  }

  TK_DEVICE bool cut_by_length(int tiles, int& begin, int& end, int& slot) const {
    const int size = plan_.piece_size(p_.layout, tiles), index = ceil_div(begin, size);
    begin = min(index * size, tiles);
    end = min(begin + size, tiles);
    slot = tiles > size ? index_ * p_.layout.max_pieces + index : -1;
    return begin < end && base_ + begin < limit();
  }

  const AttentionParams& p_;
  const SchedulePlan& plan_;
  const int share_;
  int index_ = 0;   // The current sequence,
  int base_ = 0;    // and its first tile on the line.
  int cursor_ = 0;  // The next tile to hand out.
  int size_ = 0;    // Of a share.
};

/// The job of the `index`th share, or with cuts by length, of that sequence.
TK_DEVICE MergeJob find_merge_job(const AttentionParams& p, const SchedulePlan& plan, int index) {
  if (!plan.by_length) return Schedule(p, plan, index).merge_job();
  const int tiles = plan.tiles_of(p.sequence(index)), first_slot = index * p.layout.max_pieces;
  return {index, ceil_div(tiles, plan.piece_size(p.layout, tiles)), first_slot, first_slot + 1, 0,
          1};
}

}  // namespace tvm_kernels::cuda
