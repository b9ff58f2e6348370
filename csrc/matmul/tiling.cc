#include "matmul/tiling.h"

#include <algorithm>

namespace tvm_kernels::cuda {
namespace {

/// The rows of weights that a product reads: a gated one has two for an output.
int64_t rows_of(const MatmulParams& p) { return p.is_gated ? 2 * p.outputs : p.outputs; }

/// The most blocks that can divide each tile's steps, while all tiles run at once.
int split_log2(int64_t tiles, int steps, const Device& device) {
  constexpr int kLeastSteps = 4;
  int log2 = Device::kMaxClusterLog2;
  while (log2 > 0 && (tiles > device.clusters[log2] || steps >> log2 < kLeastSteps)) --log2;
  return log2;
}

/// With a split of at most `most_split_log2`.
Tiling narrow_tiling(const MatmulParams& p, const Device& device, int steps, int tile_tokens,
                     int most_split_log2) {
  // The scales of 4-bit codes are copied 16 at a time.
  const int granule = p.weights[0].format >= WeightFormat::kInt4 ? 16 : 8;
  Tiling t{.tile_tokens = tile_tokens, .steps = steps};
  t.token_tiles = p.routing ? p.routing.most_tiles : ceil_div<int64_t>(p.tokens, tile_tokens);
  t.box_tokens = p.routing ? std::min<int64_t>(tile_tokens, p.tokens)
                           : ceil_div<int64_t>(p.tokens, t.token_tiles);
  const int64_t tiles = t.token_tiles * ceil_div<int64_t>(rows_of(p), 128);
  t.split_log2 = std::min(most_split_log2, split_log2(tiles, steps, device));
  // Lower tiles, as many as fill the same rounds.
  const int64_t output_tiles =
      round_up<int64_t>(tiles, device.clusters[t.split_log2]) / t.token_tiles;
  t.half_rows = round_up<int64_t>(ceil_div(rows_of(p), 2 * output_tiles), granule);
  // In later rounds four ways join in another order. A token may lie in any round of experts, or in
  // two tiles that overlap.
  const int64_t works = t.token_tiles * ceil_div<int64_t>(rows_of(p), 2 * t.half_rows);
  t.is_folded =
      t.half_rows <= 32 && ((tile_tokens == 128 && !p.routing) || works <= device.multiprocessors);
  t.half_pitch = t.is_folded ? 32 : 64;
  return t;
}

Tiling wide_tiling(const MatmulParams& p, int steps, int half_rows) {
  Tiling t{.is_wide = true,
           .tile_tokens = 128,
           .box_tokens = int(std::min<int64_t>(p.tokens, 128)),
           .half_rows = half_rows,
           .half_pitch = half_rows,
           .steps = steps};
  t.token_tiles = p.routing ? p.routing.most_tiles : ceil_div<int64_t>(p.tokens, t.tile_tokens);
  // An odd tile gets a needless partner, which only many are worth.
  t.is_paired = !p.routing && (t.token_tiles % 2 == 0 || t.token_tiles > 32);
  if (t.is_paired) t.token_tiles = round_up(t.token_tiles, 2);
  return t;
}

/// Fills in the rest. Returns about how long the tensor cores take, in a unit of no meaning.
int64_t share_out(Tiling& t, const MatmulParams& p, const Device& device) {
  t.output_tiles = Divisor::of(ceil_div<int64_t>(rows_of(p), 2 * t.half_rows));
  const int works = t.token_tiles * t.output_tiles.value;
  const int at_once = t.is_paired ? 2 * device.clusters[1] : device.clusters[t.split_log2];
  t.blocks = std::min(works, at_once) << t.split_log2;
  t.last_band = Divisor::of((t.token_tiles - 1) % Tiling::kBand + 1);
  // The numbers are fitted to an H200's times. A smaller tile loads more for each product, and a
  // narrow one has fewer stages if it stays for another round.
  const int rounds = ceil_div(works, at_once);
  const int step = t.tile_tokens * t.half_pitch / 128 + 16 + 8 * (t.tile_tokens < 128) +
                   8 * (!t.is_wide && rounds > 1);
  // A step of codes has twice as much of a 16-bit x. Writing results takes as long as 3 plain ones.
  const bool is_unpacked = p.weights[0].format != WeightFormat::kPlain && p.x.step == 2;
  const int64_t steps = (ceil_div(t.steps, 1 << t.split_log2) << is_unpacked) + 3;
  const int exchange = t.split_log2 > 0 ? t.box_tokens * t.half_pitch / 8 : 0;
  return rounds * steps * step + exchange;
}

}  // namespace

Tiling Tiling::of(const MatmulParams& p, const Device& device, int step_inputs,
                  WideTiles wide_tiles) {
  const int steps = ceil_div<int64_t>(p.inputs, step_inputs);
  const int64_t tokens = p.routing ? p.routing.tile_slots : p.tokens;
  const int tile_tokens = std::bit_ceil<uint64_t>(std::clamp<int64_t>(tokens, 8, 128));
  Tiling best =
      narrow_tiling(p, device, steps, tile_tokens, p.routing ? 0 : Device::kMaxClusterLog2);
  int64_t least_time = share_out(best, p, device);
  // Without routing, so few tokens all get the same order of sums.
  if (tile_tokens <= kInvariantTokens) return best;

  const auto consider = [&](Tiling other) {
    if (const int64_t time = share_out(other, p, device); time < least_time)
      best = other, least_time = time;
  };
  // Smaller tiles can fill the GPU with less of a split, or none.
  for (int split = p.routing ? -1 : best.split_log2; split >= 0; --split) {
    for (const int size : {128, 64}) consider(narrow_tiling(p, device, steps, size, split));
  }
  if (wide_tiles == WideTiles::kNone) return best;
  for (const int half_rows : kWideHalfRows) {
    consider(wide_tiling(p, steps, half_rows));
    if (wide_tiles == WideTiles::kFull || p.routing) break;
  }
  return best;
}

}  // namespace tvm_kernels::cuda
