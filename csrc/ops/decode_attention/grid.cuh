// Chooses the teams of the tensor-core kernel, from the shapes alone: the lengths are on the
// device.
#pragma once

#include <bit>
#include <optional>

#include "cuda/runtime.h"
#include "ops/decode_attention/tensor_core.cuh"

namespace tvm_kernels::cuda {

inline int floor_log2(int value) { return std::bit_width(unsigned(value)) - 1; }
inline int ceil_log2(int value) { return std::bit_width(unsigned(std::max(value, 1) - 1)); }

/// What follows from the heads.
struct RingShape {
  int head_size, value_size;  ///< Padded.
  int tile_tokens, row_tiles, rows, warps, bytes;
  int units_per_head, units;
  bool is_group;

  RingShape(const AttentionParams& p, bool is_group) : is_group(is_group) {
    head_size = padded_head_size(p), value_size = value_size_of(head_size);
    const int row_bytes = padded_row_bytes(head_size * p.kv.element_size);
    tile_tokens = cuda::tile_tokens(row_bytes, is_group);
    // Rows go to warps that share a ring, 8 to each, or 16 where that keeps them to one ring.
    const bool is_latent = is_latent_size(head_size);
    row_tiles = is_latent || (p.rows > 16 && head_size <= 256) ? 2 : 1;
    const int head_warps = ceil_div(p.rows, 8 * row_tiles);
    units_per_head = is_latent ? head_warps : ceil_div(head_warps, kMaxRingWarps);
    units = p.kv.heads * units_per_head;
    warps = std::bit_ceil<unsigned>(ceil_div(head_warps, units_per_head));
    rows = warps * row_tiles * 8;
    if (is_latent) warps = kMaxRingWarps;
    const int staged_bytes = rows * staged_row_floats(value_size) * sizeof(float);
    const int stage_bytes = (is_latent ? 1 : 2) * tile_tokens * row_bytes;
    const int other_bytes = is_group ? kGroupBytes : is_latent ? kScoreSumBytes : 0;
    bytes = std::max(stages_of(head_size, is_group) * stage_bytes + other_bytes,
                     round_up(staged_bytes, 128));
  }

  int most_in(int shared_bytes) const { return std::min(shared_bytes / bytes, kMaxWarps / warps); }
};

struct Grid {
  SchedulePlan schedule;
  TeamPlan team;
  int blocks, rings;
  int inbox_bytes = 0;
};

constexpr int kWholeTiles = 4;

/// A team for each unit of each sequence needs no search for its work, and no second launch. It
/// cannot balance a batch, so it is for tables so narrow that no ring gets more than kWholeTiles.
inline std::optional<Grid> plan_whole_sequences(const AttentionParams& p, const RingShape& ring,
                                                const Device& device) {
  if (p.batch_invariant || ring.is_group) return {};
  const int64_t teams = int64_t(p.batch) * ring.units;
  const int tiles = ceil_div(p.capacity, ring.tile_tokens);
  for (int blocks_log2 = Device::kMaxClusterLog2; blocks_log2 >= 0; --blocks_log2) {
    const int inbox = inbox_bytes(ring.rows * ring.value_size / 8, 1 << blocks_log2);
    const int most_rings = ring.most_in(device.shared_bytes_per_block - inbox);
    if (most_rings < 1 || teams > device.clusters[blocks_log2]) continue;
    // Blocks of half the size leave room for the next kernel to start.
    const int rings_log2 = std::clamp(floor_log2(most_rings) - 1, 0, ceil_log2(tiles));
    if (blocks_log2 > 0 && blocks_log2 + rings_log2 > ceil_log2(tiles)) continue;
    if (tiles > kWholeTiles << (rings_log2 + blocks_log2)) break;
    return Grid{.schedule = {.shares = Divisor::of(p.batch),
                             .tile_log2 = floor_log2(ring.tile_tokens),
                             .cut = Cut::kNever,
                             .guesses = FewLengths::suit(p)},
                .team = {rings_log2, blocks_log2, ring.bytes},
                .blocks = int(teams << blocks_log2),
                .rings = 1 << rings_log2,
                .inbox_bytes = inbox};
  }
  return {};
}

/// Teams that fill the device once.
inline Grid plan_shares(const AttentionParams& p, const RingShape& ring, const Device& device) {
  const int most_rings = std::max(ring.most_in(device.shared_bytes_per_block), 1);
  const auto teams_of = [&](int log2) { return device.multiprocessors * (most_rings >> log2); };
  // A team stands still between pieces, so it should have about one, or two if its block has
  // another team to keep memory busy. None should be tiny.
  const auto suits = [&](int log2) {
    const int teams = teams_of(log2), pieces = std::min(most_rings >> log2, 2);
    return int64_t(p.batch) * ring.units <= pieces * teams && teams % ring.units <= teams / 8 &&
           p.capacity >= 2 * ring.tile_tokens << log2;
  };
  int rings_log2 = ring.is_group ? 0 : floor_log2(most_rings);  // A group is a team of its own.
  if (p.batch_invariant) {
    // A team's size changes the bits, so it cannot follow the batch. Smaller teams would leave more
    // partial results, and a larger one would have its multiprocessor idle between pieces.
    rings_log2 = std::min(rings_log2, 2);
  } else {
    while (rings_log2 > 0 && !suits(rings_log2)) --rings_log2;
  }
  const int shares = align_shares(std::max(teams_of(rings_log2) / ring.units, 1), p.batch);
  SchedulePlan schedule = SchedulePlan::of(p, shares, ring.tile_tokens, rings_log2);
  if (ring.is_group) schedule.narrow_gaps(p);
  const int teams = schedule.shares.value * ring.units;
  const int per_block = std::min(ceil_div(teams, device.multiprocessors), most_rings >> rings_log2);
  return {.schedule = schedule,
          .team = {rings_log2, 0, ring.bytes},
          .blocks = std::max(ceil_div(teams, per_block), std::min(teams, device.multiprocessors)),
          .rings = per_block << rings_log2};
}

inline Grid plan_grid(const AttentionParams& p, const RingShape& ring, const Device& device) {
  const std::optional<Grid> whole = plan_whole_sequences(p, ring, device);
  return whole ? *whole : plan_shares(p, ring, device);
}

}  // namespace tvm_kernels::cuda
