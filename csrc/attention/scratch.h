// The scratch memory of attention. It follows from shapes alone, on every device.
//
// A long sequence is cut into pieces along its keys. Each piece leaves a partial result in a slot:
// a normalised output and an lse for every query row. The slots of a sequence are then merged.
#pragma once

#include <algorithm>
#include <bit>

#include "core/common.h"

namespace tvm_kernels {

/// The widest head, and the widest row of a latent cache.
constexpr int kMaxHeadSize = 512, kMaxLatentSize = 576;

struct ScratchLayout {
  /// Pieces start at multiples of this many tokens, which a ring's tile divides.
  static constexpr int kAlignment = 32;
  /// Of a sequence, over all its KV heads and groups of 16 rows: enough to keep memory busy.
  static constexpr int kMostPieces = 512;

  int max_shares;  ///< The most equal shares that a batch's work is cut into.
  // For pieces that follow from a sequence's own length:
  int least_piece;  ///< In tokens. A shorter one would cost too much in partial results.
  int piece_limit;  ///< Per sequence, of any length.
  int max_pieces;   ///< Per sequence that fits the page table.
  int share_slots;  ///< Of each share, or 0 where each piece has a slot. See piece_tree.cuh.
  int64_t slots;
  int64_t slot_rows;
  int head_size;
  /// A slot's outputs, then their lse, in whole lines. So slots seldom lie a power of two apart,
  /// which would slow the merge of many.
  int64_t slot_floats;

  static ScratchLayout of(int64_t batch, int64_t drafts, int64_t q_heads, int64_t kv_heads,
                          int64_t head_size, int64_t capacity, bool batch_invariant) {
    // Enough workers to fill any GPU, unless their partial results would pass 32 MiB.
    constexpr int64_t kWorkers = 2048, kFloats = 1 << 22;
    kv_heads = std::max<int64_t>(kv_heads, 1);
    ScratchLayout s{.slot_rows = drafts * q_heads, .head_size = int(head_size)};
    const int64_t outputs = std::max<int64_t>(s.slot_rows * head_size, 1);
    s.slot_floats = round_up<int64_t>(s.slot_rows * (head_size + 1), 32);
    s.max_shares = std::max<int64_t>(std::min(kWorkers / kv_heads, kFloats / outputs), 1);
    s.least_piece = std::clamp<int64_t>(64 * (s.slot_rows / kv_heads), 256, 1024);
    const int64_t workers = kv_heads * std::max<int64_t>(s.slot_rows / kv_heads / 16, 1);
    s.piece_limit = std::max<int64_t>(kMostPieces / workers, 4);
    s.max_pieces =
        std::clamp<int64_t>(ceil_div<int64_t>(capacity, s.least_piece), 1, s.piece_limit);
    s.slots = 2 * s.max_shares;
    if (batch_invariant) s.make_room_for_trees(batch, kv_heads);
    return s;
  }

  /// The tokens in each piece of a sequence that spans `tokens`, and has at most `limit` pieces.
  TK_INLINE int piece_tokens(int tokens, int limit) const {
    return std::max(least_piece, round_up(ceil_div(tokens, limit), kAlignment));
  }

  TK_INLINE float* output(char* scratch, int64_t slot, int64_t row) const {
    return reinterpret_cast<float*>(scratch) + slot * slot_floats + row * head_size;
  }
  TK_INLINE float* lse(char* scratch, int64_t slot, int64_t row) const {
    return output(scratch, slot, slot_rows) + row;
  }
  int64_t bytes() const { return slots * slot_bytes(); }

 private:
  int64_t slot_bytes() const { return slot_floats * int64_t(sizeof(float)); }

  // The smaller of two: a slot for each piece, or a few for each share. Neither shrinks as the
  // batch or the table grows, since an engine sizes its scratch once, for the largest.
  void make_room_for_trees(int64_t batch, int64_t kv_heads) {
    // As many workers as the largest GPU has, unless their slots would pass 256 MiB.
    constexpr int64_t kWorkers = 1536, kBytes = 1 << 28;
    slots = max_pieces > 1 ? batch * max_pieces : 0;
    if (slots == 0 || slot_rows == 0) return;
    const int each = 3 * std::bit_width(unsigned(max_pieces - 1));
    const int64_t shares = std::min<int64_t>(max_shares, kWorkers / kv_heads);
    // The CPU takes a few sequences at a time, and needs the slots of one.
    const int64_t least = std::max(each, max_pieces);
    const int64_t needed = std::max(std::min(shares * each, kBytes / slot_bytes()), least);
    if (needed >= slots) return;
    max_shares = std::min<int64_t>(max_shares, needed / each), share_slots = each, slots = needed;
  }
};

}  // namespace tvm_kernels
