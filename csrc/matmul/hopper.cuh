// The kernel for sm_90a. A block stays for many works. Its first warpgroup loads them, and the
// others multiply.
#pragma once

#include "matmul/hopper_consumer.cuh"
#include "matmul/hopper_producer.cuh"

namespace tvm_kernels::cuda {

/// What is not copied stays as it is here: zeros of 8, or scales of 1.
template <class Shape>
TK_DEVICE void fill_scales(const MatmulParams& p, const HopperPlan& plan) {
  if (Shape::kIsInt4 ? bool(p.weights[0].zeros)
                     : !Shape::kGroups || Shape::kTokensAreRows || plan.copies_weight_scales)
    return;
  const int bytes = max(plan.layout.stages * plan.layout.scale_bytes, Shape::kScaleBytes);
  for (int i = 4 * threadIdx.x; i < bytes; i += 4 * Shape::kThreads)
    in_shared<uint32>(plan.layout.scales_at + i) = Shape::kIsInt4 ? 0x08080808 : __float_as_uint(1);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    hopper_matmul(const __grid_constant__ MatmulParams p, const __grid_constant__ HopperPlan plan) {
  using Producer = HopperProducer<Shape>;
  const Tiling& tiling = plan.tiling;
  // The shuffle tells the compiler that a warp stays together.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  // A warp sets up barriers one by one, and slowly, so each takes a stage.
  if (auto& barriers = in_shared<HopperBarriers>(0); warp < plan.layout.stages && elect_lane()) {
    if (warp == 0)
      prefetch_map(plan.weights[0]), prefetch_map(plan.weights[1]), prefetch_map(plan.x);
    barriers.full[warp].init(Producer::arrivals(p, plan));
    barriers.empty[warp].init((tiling.is_folded ? 4 : 8) *
                              (Shape::kReleasingLanes + tiling.is_paired));
  }
  if constexpr (!Shape::kIsWide) {
    if (tiling.split_log2 > 0 && warp == Shape::kThreads / kWarpSize - 1) {
      const int tokens = Works(p, tiling).guess_first().tokens;
      if (lane_index() == 0) BoardResults<Shape>::open(tiling, tokens);
    }
  }
  fill_scales<Shape>(p, plan);
  if (Shape::kIsWide && tiling.is_paired) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  if (tiling.split_log2 > 0) cluster_arrive();
  if (warp < 4) {
    lower_registers<Shape::kProducerRegisters>();
    Producer(p, plan, warp).run();
  } else {
    raise_registers<Shape::kConsumerRegisters>();
    HopperConsumer<Shape>(p, plan, warp / 4 - 1).run();
  }
}

}  // namespace tvm_kernels::cuda
