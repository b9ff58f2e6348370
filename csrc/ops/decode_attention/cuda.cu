// Chooses a kernel and a grid that fills the device once, whatever the lengths will be.
#include <bit>

#include "cuda/runtime.h"
#include "ops/decode_attention/float32.cuh"
#include "ops/decode_attention/tensor_core.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = AttentionParams;

SchedulePlan plan_schedule(const Params& p, int shares, int tile_tokens) {
  // Sequences of a tile or two are not worth a second launch.
  const bool is_short = p.capacity <= 2 * tile_tokens;
  constexpr int kLeastShareTokens = 32;  // Fewer would cost more to merge than to read.
  SchedulePlan plan{.least_share = ceil_div(kLeastShareTokens, tile_tokens),
                    .tile_log2 = std::countr_zero(unsigned(tile_tokens)),
                    .by_length = p.batch_invariant || is_short};
  plan.merges = !plan.by_length || p.layout.max_pieces > 1;
  const int64_t most_tiles = int64_t(p.batch) * std::max(ceil_div(p.capacity, tile_tokens), 1);
  plan.shares = Divisor::of(std::clamp<int64_t>(
      shares, 1,
      std::min<int64_t>(ceil_div<int64_t>(most_tiles, plan.least_share), p.layout.max_shares)));
  return plan;
}

void launch_merge(const Params& p, const SchedulePlan& schedule, const Launcher& launcher) {
  if (!schedule.merges) return;
  const int row_vectors = p.kv.head_size / 8;
  const int lanes_log2 = schedule.by_length ? fixed_lanes_log2(p.layout) : 0;
  const int64_t jobs = schedule.by_length ? p.batch : schedule.shares.value;
  // Few enough blocks to be resident beside the kernels before and after.
  const int64_t most = launcher.device().multiprocessors * (p.batch < 8 ? 2 : 4);
  const int blocks = std::clamp<int64_t>(
      most / jobs, 1,
      ceil_div<int64_t>(p.layout.slot_rows * row_vectors << lanes_log2, kMergeThreads));
  const MergePlan plan{schedule, Divisor::of(blocks), Divisor::of(row_vectors),
                       Divisor::of(p.rows)};
  launcher.launch(merge_kernel, {jobs * blocks, kMergeThreads}, [] { return "merge"; }, p, plan);
}

void run_float32(const Params& p, const Launcher& launcher) {
  constexpr int kBlocksPerMultiprocessor = 4;
  const int share_blocks = ceil_div<int64_t>(p.layout.slot_rows, kFloat32Warps);
  const SchedulePlan plan =
      plan_schedule(p, launcher.device().multiprocessors * kBlocksPerMultiprocessor / share_blocks,
                    kFloat32Tokens);
  launcher.launch(
      float32_kernel, {int64_t(plan.shares.value) * share_blocks, kWarpSize, kFloat32Warps},
      [] { return "float32"; }, p, plan, share_blocks);
  launch_merge(p, plan, launcher);
}

RingPlan plan_ring(const Params& p) {
  const Cache4d &k = p.kv.k, &v = p.kv.v;
  // Without a page table a sequence is one page, in which any run will do.
  RingPlan plan{.run_log2 = std::countr_zero(16u | (p.page_table ? p.kv.page_size.value : 0))};
  plan.is_aligned =
      k.is_aligned(16) && v.is_aligned(16) && p.kv.head_size * p.kv.element_size % 16 == 0;
  plan.is_regular = plan.is_aligned && k.page_stride == v.page_stride &&
                    k.token_stride == v.token_stride && k.head_stride == v.head_stride &&
                    std::abs(k.token_stride) << plan.run_log2 < INT32_MAX / 2;
  return plan;
}

TensorCoreKernel select_kernel(DType dtype, int head_size, int row_tiles) {
  switch (dtype) {
    case DType::kFloat16:
      return select_tensor_core_kernel<float16>(head_size, row_tiles);
    case DType::kBFloat16:
      return select_tensor_core_kernel<bfloat16>(head_size, row_tiles);
    case DType::kInt8:
      return select_tensor_core_kernel<int8>(head_size, row_tiles);
    default:
      return select_tensor_core_kernel<float8_e4m3>(head_size, row_tiles);
  }
}

void run_tensor_core(const Params& p, const Launcher& launcher) {
  const Device& device = launcher.device();
  const int head_size = std::max(64u, std::bit_ceil(unsigned(p.kv.head_size)));
  const int row_bytes = head_size * p.kv.element_size;
  const int stage_bytes = 2 * tile_tokens(row_bytes) * row_bytes;

  // Rows go to warps that share a ring, 8 to each, or 16 where that keeps them to one ring.
  const int row_tiles = p.rows > 16 && head_size <= 256 ? 2 : 1;
  const int head_warps = ceil_div(p.rows, 8 * row_tiles);
  const int units_per_head = ceil_div(head_warps, kMaxRingWarps);
  const int ring_warps = std::bit_ceil<unsigned>(ceil_div(head_warps, units_per_head));
  const int units = p.kv.heads * units_per_head;

  const int staging_bytes =
      round_up<int>(ring_warps * staging_floats(head_size, row_tiles) * sizeof(float), 128);
  const int ring_bytes = std::max(kStages * stage_bytes, staging_bytes);
  // Five lone warps keep memory busy with fewer pieces to merge. Widening 8-bit values takes more.
  const bool is_light =
      p.kv.element_size == 2 || int64_t(p.batch) * units < device.multiprocessors / 2;
  const int warps = is_light && ring_warps == 1 && !p.batch_invariant ? 5 : kMaxWarps;
  const int most_rings =
      std::clamp(device.shared_bytes_per_block / ring_bytes, 1, std::max(warps / ring_warps, 1));
  const SchedulePlan schedule =
      plan_schedule(p, device.multiprocessors * most_rings / units, tile_tokens(row_bytes));
  const int workers = schedule.shares.value * units;
  const int rings = std::min(ceil_div(workers, device.multiprocessors), most_rings);

  const TensorCorePlan plan{.schedule = schedule,
                            .ring = plan_ring(p),
                            .units = Divisor::of(units),
                            .units_per_head = Divisor::of(units_per_head),
                            .ring_bytes = ring_bytes,
                            .has_aligned_queries = p.q.is_aligned(4)};
  const LaunchShape shape{
      .blocks = std::max(ceil_div(workers, rings), std::min(workers, device.multiprocessors)),
      .threads_x = kWarpSize,
      .threads_y = ring_warps,
      .shared_bytes = plan.ring_bytes * rings,
      .threads_z = rings};
  const auto variant = [&] {
    return concat("tensor_core<", name_of(p.kv.dtype), ", ", head_size, ", ", 8 * row_tiles,
                  " rows>, ",
                  plan.ring.is_regular   ? "regular"
                  : plan.ring.is_aligned ? "irregular"
                                         : "unaligned",
                  " copies");
  };
  launcher.launch(select_kernel(p.kv.dtype, head_size, row_tiles), shape, variant, p, plan);
  launch_merge(p, plan.schedule, launcher);
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  p.q.dtype == DType::kFloat32 ? run_float32(p, launcher) : run_tensor_core(p, launcher);
}

}  // namespace tvm_kernels::cuda
