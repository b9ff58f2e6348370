// Shares out a batch's keys on the device, from the lengths as they are when the kernel runs.
//
// The tiles of all sequences lie end to end on one line, which is cut into equal shares. Each share
// has a worker for every KV head, and a worker's piece is what its share holds of one sequence. For
// batch invariance a sequence is cut by its own length, and a piece goes where its first tile lies.
#pragma once

#include <tvm_kernels/device/dependency.cuh>
#include <tvm_kernels/device/global.cuh>

#include "ops/decode_attention/params.h"

namespace tvm_kernels::cuda {

using namespace device;

struct SchedulePlan {
  int shares;
  int least_share;       ///< In tiles.
  Divisor share_blocks;  ///< The blocks that work on one share.
  bool by_length;        ///< Whether sequences are cut by their own length.
  bool merges;           ///< Whether any can be cut at all.
};

struct Piece {
  Sequence sequence;
  int first;       ///< The sequence's first key to read.
  int begin, end;  ///< Positions, in whole tiles.
  int slot;        ///< For its partial result, or -1 if it is the whole sequence.
};

/// A worker's pieces. Every warp of a block makes one, and they all agree.
template <int kTokens>
class Schedule {
 public:
  /// Starts bringing what `Schedule` and the first pieces read into L2.
  TK_DEVICE static void prefetch(const AttentionParams& p) {
    const int64_t line = int64_t(blockIdx.x) * kWarpSize + lane_index();
    if (threadIdx.y + threadIdx.z > 0) return;
    if (line < p.batch) {
      prefetch_l2(p.seq_lens.address(line));
      if (p.seq_starts) prefetch_l2(p.seq_starts.address(line));
    }
    constexpr int kEntriesPerSector = 8;
    const int sectors = ceil_div(p.kv.page_size.divide(p.capacity), kEntriesPerSector);
    if (p.page_table && line < int64_t(sectors) * p.batch) {
      prefetch_l2(p.pages_of(int(line) / sectors).address(int(line) % sectors * kEntriesPerSector));
    }
  }

  TK_DEVICE Schedule(const AttentionParams& p, const SchedulePlan& plan) : p_(p), plan_(plan) {
    find_first_sequence();
    if (plan.merges && !plan.by_length && leads()) p.layout.job(p.scratch, share())->pieces = 0;
  }

  TK_DEVICE bool next(Piece& piece) {
    while (index_ < p_.batch && cursor_ < limit()) {
      const Sequence s = p_.sequence(index_);
      const int tiles = tiles_of(s), origin = s.first / kTokens;
      int begin = cursor_ - base_, end;
      const bool found = plan_.by_length ? cut_by_length(tiles, begin, end, piece.slot)
                                         : cut_by_share(tiles, begin, end, piece.slot);
      cursor_ = base_ + end;
      if (end == tiles) ++index_, base_ += tiles;
      if (!found) continue;
      piece.sequence = s;
      piece.first = p_.first_seen(s);
      piece.begin = (origin + begin) * kTokens;
      piece.end = (origin + end) * kTokens;
      return true;
    }
    return false;
  }

 private:
  // An empty sequence counts as a tile too, so that some worker writes its zeros.
  TK_DEVICE static int tiles_of(const Sequence& s) {
    return max(ceil_div(s.end, kTokens) - s.first / kTokens, 1);
  }
  TK_DEVICE int share() const { return plan_.share_blocks.divide(blockIdx.x); }
  TK_DEVICE int64_t limit() const { return (share() + 1) * size_; }
  TK_DEVICE bool leads() const {
    return blockIdx.x == share() * plan_.share_blocks.value && thread_index() == 0;
  }

  // A 32-way search: each lane adds up a run of sequences, and one run is searched again.
  TK_DEVICE void find_first_sequence() {
    const int lane = lane_index();
    for (int count = p_.batch;;) {
      const int run = ceil_div(count, kWarpSize), stop = min((lane + 1) * run, count);
      int64_t own = 0;
#pragma unroll 4
      for (int i = lane * run; i < stop; ++i) own += tiles_of(p_.sequence(index_ + i));
      int64_t through = own;
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int64_t before = __shfl_up_sync(kAllLanes, through, step);
        if (lane >= step) through += before;
      }
      if (size_ == 0) {
        const uint64_t total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
        size_ = std::max<int64_t>(ceil_div<uint64_t>(total, plan_.shares), plan_.least_share);
        cursor_ = share() * size_;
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

  // A share has at most one piece that continues a sequence, and one that leaves its own unfinished.
  // The shares that continue a sequence also divide the merging of it.
  TK_DEVICE bool cut_by_share(int tiles, int begin, int& end, int& slot) const {
    end = std::min<int64_t>(limit() - base_, tiles);
    slot = begin > 0 ? share() : end < tiles ? plan_.shares + share() : -1;
    if (begin > 0 && leads()) {
      const int size = std::min<int64_t>(size_, INT32_MAX / 2);
      const int part = ceil_div(begin, size) - 1, parts = part + ceil_div(tiles - begin, size);
      const int opener = share() - part - 1, each = ceil_div(vectors(), parts);
      *p_.layout.job(p_.scratch, share()) = {
          index_,      parts + 1,                        plan_.shares + opener,    opener + 1,
          part * each, min(vectors(), (part + 1) * each), min(31 - __clz(parts), 5)};
    }
    return true;
  }

  TK_DEVICE bool cut_by_length(int tiles, int& begin, int& end, int& slot) const {
    const ScratchLayout& layout = p_.layout;
    const int size = layout.piece_tokens(tiles * kTokens, layout.piece_limit) / kTokens;
    const int pieces = ceil_div(tiles, size), index = ceil_div(begin, size);
    const int first_slot = index_ * layout.max_pieces;
    begin = min(index * size, tiles);
    end = min(begin + size, tiles);
    slot = pieces > 1 ? first_slot + index : -1;
    if (begin == 0 && plan_.merges && leads()) {
      *layout.job(p_.scratch, index_) = {index_, pieces,    first_slot,         first_slot + 1,
                                         0,      vectors(), lanes_log2(layout)};
    }
    return begin < end && base_ + begin < limit();
  }

  TK_DEVICE int vectors() const { return int(p_.layout.slot_rows) * (p_.kv.head_size / 8); }

 public:
  /// For sequences that are cut by length: a lane merges at most 8 pieces.
  TK_INLINE static int lanes_log2(const ScratchLayout& layout) {
    int log2 = 0;
    while (8 << log2 < layout.piece_limit) ++log2;
    return log2;
  }

 private:
  const AttentionParams& p_;
  const SchedulePlan& plan_;
  int index_ = 0;       // The current sequence,
  int64_t base_ = 0;    // and its first tile on the line.
  int64_t cursor_ = 0;  // The next tile to hand out.
  int64_t size_ = 0;    // Of a share.
};

}  // namespace tvm_kernels::cuda
