// How the Hopper kernel cuts a product into tiles, and shares them out.
//
// A tile's weights are two halves: neighbouring outputs, or the same outputs of gate and up. A step
// is as many inputs as one stage of shared memory holds, and a slab is the 64 rows of one `wgmma`.
#pragma once

#include "core/divisor.h"
#include "cuda/runtime.h"
#include "matmul/params.h"

namespace tvm_kernels::cuda {

/// The rows that a half of a wide tile can have. Fewer than all may fill the last round better.
constexpr int kWideHalfRows[] = {128, 112, 96};
/// Which of them a product may use.
enum class WideTiles { kNone, kFull, kAny };

struct Tiling {
  /// The works that run together are a band of token tiles by a few tiles of weights, for L2's
  /// sake.
  static constexpr int kBand = 16;

  bool is_wide;     ///< A tile has four slabs, and not two.
  bool is_folded;   ///< Both halves fit one slab.
  bool is_paired;   ///< Two blocks of a cluster have the same weights, and each loads a half.
  int tile_tokens;  ///< A power of two from 8 to 128.
  int box_tokens;   ///< So many of them are loaded.
  int half_rows;    ///< Fewer than there is room for, where that gives more blocks a share.
  int half_pitch;   ///< The rows of a stage from one half to the next.
  int token_tiles;  ///< With routing, a bound.
  Divisor output_tiles;
  int steps;
  int split_log2;  ///< The blocks of a cluster divide one tile's steps, and each has one work.
  int blocks;
  Divisor last_band;  ///< How many token tiles it has.

  int cluster() const { return is_paired ? 2 : 1 << split_log2; }
  bool has_one_round() const { return token_tiles * output_tiles.value << split_log2 <= blocks; }

  static Tiling of(const MatmulParams& p, const Device& device, int step_inputs,
                   WideTiles wide_tiles);
};

}  // namespace tvm_kernels::cuda
