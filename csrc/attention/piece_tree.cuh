// The fixed binary tree by which a sequence's pieces are joined, when it is cut by its length.
//
// A worker holds a run of neighbouring pieces. It joins each to those before it as far as the tree
// allows, so it leaves only the few subtrees that cover its run. A second kernel joins the subtrees
// of all runs. However the pieces are shared out, the same pairs are joined, to the same bits.
#pragma once

#include <tvm_kernels/device/base.cuh>

#include "attention/scratch.h"

namespace tvm_kernels::cuda {

/// A subtree is the pieces from `start` to `stop`. Their count is a power of two that divides
/// `start`, or less where the sequence ends.
struct PieceRun {
  int first, stop;
  bool ends_sequence;

  /// Where the subtree to the left of the one at `start` starts.
  TK_DEVICE static int sibling(int start) { return start & (start - 1); }

  /// Whether the run holds all of the two subtrees that meet at `start`.
  TK_DEVICE bool joins_at(int start) const {
    return start > 0 && sibling(start) >= first &&
           (ends_sequence || start + (start & -start) <= stop);
  }

  /// Where the largest subtree of the run that begins at `start` stops.
  TK_DEVICE int subtree_stop(int start) const {
    const int most = start > 0 ? start & -start : stop;
    if (ends_sequence) return min(start + most, stop);
    return start + (1 << (31 - __clz(min(most, stop - start))));
  }

  /// What `slot` counts from, for a run that `share` holds of `sequence`.
  TK_DEVICE static int first_slot(const ScratchLayout& layout, int sequence, int share) {
    return layout.share_slots ? share * layout.share_slots : sequence * layout.max_pieces;
  }

  /// A share continues at most one sequence, which leaves it a left and a right subtree of each
  /// height. Those that it starts take turns with a third. No join writes a slot that it reads.
  TK_DEVICE int slot(const ScratchLayout& layout, int start, int subtree_stop) const {
    if (layout.share_slots == 0) return subtree_stop - 1;
    const int height = 32 - __clz(subtree_stop - start - 1);
    return 3 * height + (first == 0 ? 2 : start >> height & 1);
  }
};

/// How the shares of a line hold the pieces of one sequence. A piece goes where its first tile is.
struct PieceRuns {
  int base;  ///< The sequence's first tile on the line.
  int share_tiles, piece_tiles, pieces;

  TK_DEVICE int share_of(int piece) const {
    return uint32_t(base + piece * piece_tiles) / share_tiles;
  }
  TK_DEVICE int first_of(int share) const {
    return ceil_div<uint32_t>(max(share * share_tiles - base, 0), piece_tiles);
  }
  TK_DEVICE PieceRun run_of(int share) const {
    const int stop = min(first_of(share + 1), pieces);
    return {first_of(share), stop, stop == pieces};
  }

  /// The slot of the subtree that a worker left from `piece` on, or -1 if none starts there.
  TK_DEVICE int slot_at(const ScratchLayout& layout, int sequence, int piece) const {
    if (piece >= pieces) return -1;
    const int share = share_of(piece);
    const PieceRun run = run_of(share);
    if (run.joins_at(piece)) return -1;
    return PieceRun::first_slot(layout, sequence, share) +
           run.slot(layout, piece, run.subtree_stop(piece));
  }
};

}  // namespace tvm_kernels::cuda
