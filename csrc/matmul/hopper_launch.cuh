// Chooses the Hopper kernel's format and tile, and describes the arrays to it.
#pragma once

#include "cuda/tensor_map.h"
#include "matmul/hopper.cuh"
#include "matmul/kernels.h"

namespace tvm_kernels::cuda {

template <class Format>
WideTiles wide_tiles(const MatmulParams& p) {
  if (!Format::kMayBeWide || !has_tensor_map(p.y, float_size(p.y.dtype)) || p.outputs % 8 != 0)
    return WideTiles::kNone;
  if (p.weights[0].group_size == 0 || Format::kIsUnpacked)
    return Format::kMayBeLower ? WideTiles::kAny : WideTiles::kFull;
  // Where the tokens are the rows, all outputs of a half share a group's scale.
  const bool has_blocks = p.weights[0].has_blocks && p.weights[p.is_gated].has_blocks;
  return has_blocks ? WideTiles::kFull : WideTiles::kNone;
}

template <class Format>
void encode_maps(HopperPlan& plan, const MatmulParams& p) {
  const auto encode = [](TensorMap& map, const Matrices& array, int size, int64_t width,
                         std::initializer_list<BoxAxis> outer, int box_bytes = 128) {
    const auto bits = encode_tensor_map(array.data, size, width, outer, box_bytes);
    if (!bits)
      value_error("the driver's TMA refuses the strides of x, a weight or the result. Copy it");
    map = std::bit_cast<TensorMap>(*bits);
  };
  constexpr int kXSize = sizeof(typename Format::T), kCodeSize = Format::kIsUnpacked ? 1 : kXSize;
  const int64_t width = Format::kIs4Bit ? round_up<int64_t>(p.inputs, kChunkInputs) / 2 : p.inputs;
  for (int half = 0; half <= p.is_gated; ++half) {
    const Matrices& codes = p.weights[half].codes;
    encode(
        plan.weights[half], codes, kCodeSize, width,
        {{p.outputs, codes.row_stride, plan.tiling.half_rows}, {p.experts, codes.expert_stride, 1}},
        Format::kRowBytes);
  }
  if (!p.is_gated) plan.weights[1] = plan.weights[0];
  encode(plan.x, p.x, kXSize, p.inputs, {{p.tokens, p.x.row_stride, plan.tiling.box_tokens}});
  if (plan.sends_boxes) encode(plan.y, p.y, 2, p.outputs, {{p.tokens, p.y.row_stride, kBoxSide}});
}

template <class Format>
HopperPlan plan_hopper(const MatmulParams& p, const Device& device) {
  const int group_size = p.weights[0].group_size, y_size = float_size(p.y.dtype);
  HopperPlan plan{.tiling = Tiling::of(p, device, Format::kInputs, wide_tiles<Format>(p))};
  const Tiling& t = plan.tiling;
  plan.group_log2 = group_size ? std::countr_zero(unsigned(group_size)) : 0;
  plan.last_group = group_size ? (p.inputs - 1) / group_size : 0;
  plan.copies_weight_scales = Format::kIs4Bit || group_size != 0;
  plan.scales_outputs = !plan.copies_weight_scales && p.weights[0].scales;
  plan.has_factors = plan.scales_outputs || p.biases[0] || p.biases[1] ||
                     (p.x_scale && !p.x_has_groups) || p.x_scale_number != 1;
  plan.y_is_aligned = holds_vectors(p.y, y_size, 4 * y_size);
  // TMA clips a box at the end of y, but not at that of a lower tile or of an expert's slots.
  plan.sends_boxes = t.half_rows == 128 && !p.routing && y_size == 2;
  plan.reads_weights_once =
      p.routing ? !t.is_wide && p.tokens <= p.experts * t.tile_tokens : t.token_tiles <= 2;
  constexpr int kBytesInFlight = 64 * 1024;
  plan.steps_in_flight = kBytesInFlight / (2 * t.half_rows * Format::kRowBytes) & -2;
  // Few token tiles wait for memory, and need the stage more.
  plan.keeps_both_halves =
      t.is_wide && !Format::kIsUnpacked && !p.is_gated && !p.routing && t.token_tiles >= 8;
  return plan;
}

/// With as many stages as there is room for. A warp sets up each.
template <class Shape>
SharedLayout lay_out(const MatmulParams& p, const HopperPlan& plan, int room) {
  const Tiling& t = plan.tiling;
  SharedLayout l{
      .stages = std::min(kMostStages, Shape::kThreads / kWarpSize),
      .stage_bytes = int(sizeof(typename Shape::Tokens)) + 2 * t.half_pitch * Shape::kRowBytes,
      .scale_bytes = plan.copies_weight_scales || p.x_has_groups ? Shape::kScaleBytes : 0};
  l.scales_at = l.inbox_at = l.factors_at = round_up<int>(sizeof(HopperBarriers), 16);
  if constexpr (!Shape::kIsWide) {
    l.inbox_at += 2 * sizeof(typename BoardResults<Shape>::Factors);
    l.scales_at = l.inbox_at + (t.split_log2 ? 4 * 2 * t.half_pitch * Shape::kTokens : 0);
  }
  const int results = round_up<int>(sizeof(typename HopperResults<Shape>::Shared), 1024)
                      << plan.keeps_both_halves;
  // After its only work, a block no longer needs its stages.
  const bool results_reuse_stages = !Shape::kIsWide && t.has_one_round();
  for (;; l.stages -= plan.ways) {
    l.results_at =
        round_up(l.scales_at + std::max(l.stages * l.scale_bytes, Shape::kScaleBytes), 1024);
    l.stages_at = l.results_at + (results_reuse_stages ? 0 : results);
    l.bytes = std::max(l.stages_at + l.stages * l.stage_bytes, l.results_at + results);
    if (l.bytes <= room) return l;
  }
}

template <class T, WeightFormat kFormat, int kGroup>
void launch_hopper(const MatmulParams& p, const Launcher& launcher) {
  using Format = HopperFormat<T, kFormat, kGroup>;
  HopperPlan plan = plan_hopper<Format>(p, launcher.device());
  encode_maps<Format>(plan, p);
  const Tiling& tiling = plan.tiling;
  const auto launch = [&]<class Shape>(Shape) {
    plan.ways = Shape::kWarpgroups / (tiling.is_folded ? 1 : 2);
    plan.layout = lay_out<Shape>(p, plan, launcher.device().shared_bytes_per_block);
    const auto variant = [&] {
      constexpr const char* kNames[] = {"plain", "float8", "int8", "int4", "mxfp4"};
      return concat("wgmma<", name_of(p.x.dtype), " by ", kNames[int(kFormat)],
                    kGroup ? concat(" in groups of ", kGroup) : "", ", ", Shape::kRows, "x",
                    Shape::kTokens, ">, ", 2 * tiling.half_rows, " rows a tile");
    };
    launcher.launch(hopper_matmul<Shape>,
                    {.blocks = tiling.blocks,
                     .threads_x = Shape::kThreads,
                     .cluster = tiling.cluster(),
                     .shared_bytes = plan.layout.bytes},
                    variant, p, plan);
  };
  if constexpr (Format::kIsUnpacked) {
    if (tiling.tile_tokens == 8) return launch(HopperTile<Format, 1, 8>{});
  }
  if constexpr (Format::kMayBeWide) {
    if (tiling.is_wide) return launch(HopperTile<Format, 2, 128>{});
  }
  if (tiling.tile_tokens <= 16) return launch(HopperTile<Format, 1, 16>{});
  if (tiling.tile_tokens == 32) return launch(HopperTile<Format, 1, 32>{});
  if (tiling.tile_tokens == 64) return launch(HopperTile<Format, 1, 64>{});
  launch(HopperTile<Format, 1, 128>{});
}

template <class T>
void run_hopper(const MatmulParams& p, const Launcher& launcher) {
  using enum WeightFormat;
  const int group_size = p.weights[0].group_size;
  const bool has_small_groups = group_size % 128 != 0;
  switch (p.weights[0].format) {
    case kPlain:
      return launch_hopper<T, kPlain, 0>(p, launcher);
    case kFloat8:
      return group_size == 0 ? launch_hopper<T, kFloat8, 0>(p, launcher)
                             : launch_hopper<T, kFloat8, 128>(p, launcher);
    case kInt8:
      return launch_hopper<T, kInt8, 0>(p, launcher);
    case kInt4:
      return has_small_groups ? launch_hopper<T, kInt4, 32>(p, launcher)
                              : launch_hopper<T, kInt4, 128>(p, launcher);
    default:
      // In bfloat16, the codes take their scales exactly.
      return launch_hopper<T, kMxfp4, kSame<T, bfloat16> ? 0 : 32>(p, launcher);
  }
}

}  // namespace tvm_kernels::cuda
