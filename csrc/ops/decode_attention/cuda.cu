// Chooses a kernel and a grid that fills the device once, whatever the lengths will be.
#include <bit>

#include "cuda/runtime.h"
#include "ops/decode_attention/float32.cuh"
#include "ops/decode_attention/tensor_core.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = AttentionParams;

SchedulePlan plan_schedule(const Params& p, int resident_blocks, int share_blocks, int tile_tokens) {
  // Sequences of a tile or two are not worth a second launch.
  const bool is_short = p.capacity <= 2 * tile_tokens;
  SchedulePlan plan{.least_share = TUNE("least", 1),
                    .share_blocks = Divisor::of(share_blocks),
                    .by_length = p.batch_invariant || is_short};
  plan.merges = !plan.by_length || p.layout.max_pieces > 1;
  const int64_t most_tiles = int64_t(p.batch) * std::max(ceil_div(p.capacity, tile_tokens), 1);
  plan.shares = std::clamp<int64_t>(
      resident_blocks / share_blocks, 1,
      std::min<int64_t>(ceil_div<int64_t>(most_tiles, plan.least_share), p.layout.max_shares));
  return plan;
}

void launch_merge(const Params& p, const SchedulePlan& plan, const Launcher& launcher) {
  if (!plan.merges) return;
  const int row_vectors = p.kv.head_size / 8;
  const int lanes_log2 = plan.by_length ? Schedule<16>::lanes_log2(p.layout) : 0;
  const int blocks = ceil_div<int64_t>(p.layout.slot_rows * row_vectors << lanes_log2, kMergeThreads);
  const int64_t jobs = plan.by_length ? p.batch : plan.shares;
  launcher.launch(
      merge_kernel, {jobs * blocks, kMergeThreads}, [] { return "merge"; }, p, Divisor::of(blocks),
      Divisor::of(row_vectors), Divisor::of(p.rows));
}

void run_float32(const Params& p, const Launcher& launcher) {
  constexpr int kBlocksPerMultiprocessor = 4;
  const int share_blocks = ceil_div<int64_t>(p.layout.slot_rows, kFloat32Warps);
  const SchedulePlan plan = plan_schedule(
      p, launcher.device().multiprocessors * kBlocksPerMultiprocessor, share_blocks, kFloat32Tokens);
  launcher.launch(
      float32_kernel, {int64_t(plan.shares) * share_blocks, kWarpSize, kFloat32Warps},
      [] { return "float32"; }, p, plan);
  launch_merge(p, plan, launcher);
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

  // Rows go to one warp while its registers hold them, then to several that share a ring.
  const int row_tiles = p.rows > 8 && head_size <= 256 ? 2 : 1;
  const int head_warps = ceil_div(p.rows, 8 * row_tiles);
  const int units_per_head = ceil_div(head_warps, kMaxBlockWarps);
  const int ring_warps = ceil_div(head_warps, units_per_head);
  const int units = p.kv.heads * units_per_head;

  // As many rings as have three stages each.
  const int budget = device.shared_bytes_per_multiprocessor * TUNE("smem", 100) / 100;
  const int staging_bytes = ring_warps * staging_floats(head_size, row_tiles) * sizeof(float);
  const int most_warps = TUNE("warps", kMaxBlockWarps * resident_blocks(head_size, row_tiles));
  constexpr int kReservedBytes = 1024;  // Per block.
  const int least_bytes = std::max(TUNE("stages", 3) * stage_bytes, staging_bytes) + kReservedBytes;
  const int rings = std::max(std::min(budget / least_bytes, most_warps / ring_warps), 1);
  // Neighbouring heads in one block keep in step, and so read whole pages together.
  int block_rings = std::min(TUNE("rings", kMaxBlockWarps), kMaxBlockWarps / ring_warps);
  while (units % block_rings != 0 || rings % block_rings != 0) --block_rings;

  TensorCorePlan plan{
      .schedule = plan_schedule(p, device.multiprocessors * rings / block_rings,
                                units / block_rings, tile_tokens(row_bytes)),
      .units_per_head = Divisor::of(units_per_head),
      .stages = std::clamp((budget / rings - kReservedBytes) / stage_bytes, 2, TUNE("most", kMaxStages)),
      .is_aligned = p.kv.k.is_aligned(16) && p.kv.v.is_aligned(16) &&
                    p.kv.head_size * p.kv.element_size % 16 == 0};
  plan.ring_bytes = std::max(plan.stages * stage_bytes, round_up(staging_bytes, 128));
  const LaunchShape shape{.blocks = int64_t(plan.schedule.shares) * (units / block_rings),
                          .threads_x = kWarpSize,
                          .threads_y = ring_warps,
                          .shared_bytes = plan.ring_bytes * block_rings,
                          .threads_z = block_rings};
  const auto variant = [&] {
    return concat("tensor_core<", name_of(p.kv.dtype), ", ", head_size, ", ", 8 * row_tiles,
                  " rows>, ", plan.stages, plan.is_aligned ? " stages" : " unaligned stages");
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
