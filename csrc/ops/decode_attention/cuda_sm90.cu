// The kernel for sm_90a, for latent caches and other calls with many query rows to a KV head. A
// worker multiplies 64 rows by tiles of 64 keys, so a tile is read, and widened, once for them all.
#include "attention/merge.cuh"
#include "ops/decode_attention/hopper_attender.cuh"
#include "ops/decode_attention/hopper_loader.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = AttentionParams;
using Plan = HopperDecodePlan;

template <class Shape>
__global__ void __launch_bounds__(Shape::kWarps* kWarpSize, 1)
    hopper_decode_kernel(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char shared_tiles[];
  const HopperWarp<Shape> warp(p, plan, *reinterpret_cast<typename Shape::Shared*>(shared_tiles));
  prefetch_indices(p);
  if (warp.group == 0 && warp.index == 0 && threadIdx.x == 0)
    warp.signals().init(p.kv.element_size == 1);
  __syncthreads();
  // With more than two warpgroups, the loaders give registers to the attenders.
  constexpr bool kIsCrowded = Shape::kWarps > 8;
  if (warp.group < Shape::kAttenders) {
    if constexpr (kIsCrowded) raise_registers<Shape::kWorkers == 2 ? 168 : 224>();
    wait_for_previous_kernel();
    release_next_kernel();
    HopperAttender<Shape>(warp).run();
  } else {
    if constexpr (kIsCrowded) lower_registers<Shape::kWorkers == 2 ? 88 : 56>();
    if constexpr (kSame<typename Shape::T, float16>) {
      if (p.kv.element_size == 1) return HopperLoader<Shape, 1>(warp).run();
    }
    HopperLoader<Shape, 2>(warp).run();
  }
}

template <class T, int kHeadSize>
void launch(const Params& p, const Plan& plan, const Launcher& launcher) {
  using Shape = HopperDecodeShape<T, kHeadSize>;
  const auto variant = [&] {
    return concat("wgmma<", name_of(p.kv.dtype), ", ", kHeadSize, ">",
                  plan.copy_bytes == 16  ? ""
                  : plan.copy_bytes == 8 ? ", 8-byte copies"
                                         : ", unaligned copies");
  };
  const int workers = plan.schedule.shares.value * plan.units.value;
  launcher.launch(hopper_decode_kernel<Shape>,
                  {.blocks = std::max(ceil_div(workers, Shape::kWorkers),
                                      std::min(workers, launcher.device().multiprocessors)),
                   .threads_x = kWarpSize,
                   .threads_y = Shape::kWarps,
                   .shared_bytes = sizeof(typename Shape::Shared)},
                  variant, p, plan);
}

template <class T>
void launch(const Params& p, const Plan& plan, const Launcher& launcher) {
  switch (padded_head_size(p)) {
    case 64:
      return launch<T, 64>(p, plan, launcher);
    case 128:
      return launch<T, 128>(p, plan, launcher);
    case 256:
      return launch<T, 256>(p, plan, launcher);
    case 512:
      return launch<T, 512>(p, plan, launcher);
    default:
      return launch<T, kMaxLatentSize>(p, plan, launcher);
  }
}

}  // namespace

Plan plan_hopper(const Params& p, const Device& device) {
  const int units_per_head = ceil_div(p.rows, Plan::kRows), units = p.kv.heads * units_per_head;
  const int shares = align_shares(
      std::max(device.multiprocessors * Plan::workers_per_block(padded_head_size(p)) / units, 1),
      p.batch);
  SchedulePlan schedule = SchedulePlan::of(p, shares, Plan::kKeys, 0);
  schedule.narrow_gaps(p);
  return {.schedule = schedule,
          .units = Divisor::of(units),
          .units_per_head = Divisor::of(units_per_head),
          .run_log2 = run_log2_of(p),
          .copy_bytes = copy_bytes_of(p.kv),
          .query_bytes = p.q.is_aligned(16) ? 16 : 2};
}

void run_hopper(const Params& p, const Launcher& launcher) {
  const Plan plan = plan_hopper(p, launcher.device());
  p.kv.dtype == DType::kBFloat16 ? launch<bfloat16>(p, plan, launcher)
                                 : launch<float16>(p, plan, launcher);
  launch_merge(p, plan.schedule, launcher, Room::kNone);
}

}  // namespace tvm_kernels::cuda
