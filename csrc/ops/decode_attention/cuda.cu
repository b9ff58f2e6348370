// Chooses the kernels and launches them.
#include <bit>

#include "attention/merge.cuh"
#include "cuda/runtime.h"
#include "ops/decode_attention/float32.cuh"
#include "ops/decode_attention/grid.cuh"
#include "ops/decode_attention/hopper_launch.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = AttentionParams;

int float32_share_blocks(const Params& p) {
  return ceil_div<int64_t>(p.layout.slot_rows, kFloat32Warps);
}

SchedulePlan plan_float32(const Params& p, const Device& device) {
  constexpr int kBlocksPerMultiprocessor = 4;
  const int blocks = device.multiprocessors * kBlocksPerMultiprocessor;
  return SchedulePlan::of(p, blocks / float32_share_blocks(p), kFloat32Tokens, 0);
}

void run_float32(const Params& p, const Launcher& launcher) {
  const int share_blocks = float32_share_blocks(p);
  const SchedulePlan plan = plan_float32(p, launcher.device());
  const bool is_latent = is_latent_size(p.kv.head_size);
  launcher.launch(
      is_latent ? float32_kernel<true> : float32_kernel<false>,
      {int64_t(plan.shares.value) * share_blocks, kWarpSize, kFloat32Warps},
      [&] { return is_latent ? "float32<latent>" : "float32"; }, p, plan, share_blocks);
  launch_merge(p, plan, launcher);
}

RingPlan plan_ring(const Params& p) {
  const Cache4d &k = p.kv.k, &v = p.kv.v;
  RingPlan plan{.run_log2 = run_log2_of(p),
                .copy_bytes = copy_bytes_of(p.kv),
                .row_bytes = p.kv.head_size * p.kv.element_size,
                .to_values = v.data - k.data};
  const bool is_regular = plan.copy_bytes >= 8 * p.kv.element_size &&
                          k.page_stride == v.page_stride && k.token_stride == v.token_stride &&
                          k.head_stride == v.head_stride &&
                          std::abs(k.token_stride) << plan.run_log2 < INT32_MAX / 2;
  plan.copies = !is_regular                     ? Copies::kAny
                : plan.copy_bytes == 8          ? Copies::kHalves
                : plan.run_log2 == kLongRunLog2 ? Copies::kByRun
                                                : Copies::kByToken;
  return plan;
}

const char* name_of_copies(const RingPlan& plan) {
  switch (plan.copies) {
    case Copies::kByRun:
      return "regular copies";
    case Copies::kByToken:
      return "regular copies by token";
    case Copies::kHalves:
      return "8-byte copies";
    default:
      return plan.copy_bytes == 16  ? "irregular copies"
             : plan.copy_bytes == 8 ? "irregular 8-byte copies"
                                    : "unaligned copies";
  }
}

TensorCoreKernel select_kernel(DType dtype, const RingShape& ring) {
  const int head_size = ring.head_size, row_tiles = ring.row_tiles;
  if constexpr (kHasSm90Code) {
    if (ring.is_group) return select_group_kernel();
  }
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

void run_tensor_core(const Params& p, const RingShape& ring, const Launcher& launcher) {
  const Grid grid = plan_grid(p, ring, launcher.device());
  const bool guesses = launcher.device().has_dependent_launch();
  const int first_tiles = grid.schedule.cut == Cut::kNever ? kWholeTiles : 1;
  const TensorCorePlan plan{.schedule = grid.schedule,
                            .ring = plan_ring(p),
                            .team = grid.team,
                            .units = Divisor::of(ring.units),
                            .units_per_head = Divisor::of(ring.units_per_head),
                            .guessed_keys = guesses ? first_tiles * ring.tile_tokens : 0,
                            .has_aligned_queries = p.q.is_aligned(ring.is_group ? 16 : 4)};
  const LaunchShape shape{.blocks = grid.blocks,
                          .threads_x = kWarpSize,
                          .threads_y = ring.warps,
                          .cluster = 1 << grid.team.blocks_log2,
                          .shared_bytes = ring.bytes * grid.rings + grid.inbox_bytes,
                          .threads_z = grid.rings};
  const auto variant = [&] {
    return concat(ring.is_group ? "group<" : "tensor_core<", name_of(p.kv.dtype), ", ",
                  ring.head_size, ", ", 8 * ring.row_tiles, " rows>, ", name_of_copies(plan.ring),
                  ", teams of ", shape.cluster << grid.team.rings_log2);
  };
  launcher.launch(select_kernel(p.kv.dtype, ring), shape, variant, p, plan);
  launch_merge(p, plan.schedule, launcher);
}

enum class Kernel { kFloat32, kRings, kGroups, kWorkers };

// The layout has no say, as it may not change the bits.
Kernel choose_kernel(const Params& p, const Device& device) {
  if (p.q.dtype == DType::kFloat32 || p.value_size() > kMaxHeadSize) return Kernel::kFloat32;
  if (!device.has_wgmma() || p.batch_invariant || p.packed_rows) return Kernel::kRings;
  if (is_latent_size(padded_head_size(p))) {
    if (p.rows > 16 || p.kv.element_size == 2) return Kernel::kWorkers;
    // Groups would leave a few sequences in twice as many parts as teams of rings do.
    return p.batch >= 4 ? Kernel::kGroups : Kernel::kRings;
  }
  // With more rows, several warps of a ring would each read and widen every tile.
  return p.rows > 32 ? Kernel::kWorkers : Kernel::kRings;
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const Kernel kernel = choose_kernel(p, launcher.device());
  if (kernel == Kernel::kFloat32) return run_float32(p, launcher);
  if constexpr (kHasSm90Code) {
    if (kernel == Kernel::kWorkers) return run_hopper(p, launcher);
  }
  run_tensor_core(p, RingShape(p, kernel == Kernel::kGroups), launcher);
}

template <>
bool uses_scratch(const Params& p, const Device& device) {
  const Kernel kernel = choose_kernel(p, device);
  if (kernel == Kernel::kFloat32) return plan_float32(p, device).merges;
  if constexpr (kHasSm90Code) {
    if (kernel == Kernel::kWorkers) return plan_hopper(p, device).schedule.merges;
  }
  return plan_grid(p, RingShape(p, kernel == Kernel::kGroups), device).schedule.merges;
}

}  // namespace tvm_kernels::cuda
