// The Hopper kernel's first warpgroup, which fills the stages. One warp loads boxes and another
// copies scales. The other two gather x, or may take every second step from the first two.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/dependency.cuh>

#include "matmul/hopper_plan.cuh"

namespace tvm_kernels::cuda {

template <class Shape>
class HopperProducer {
 public:
  static constexpr int kGatherThreads = 2 * kWarpSize;

  TK_DEVICE HopperProducer(const MatmulParams& p, const HopperPlan& plan, int warp)
      : p_(p),
        plan_(plan),
        tiling_(plan.tiling),
        works_(p, plan.tiling),
        warp_(warp),
        stage_(plan.layout, warp / 2 & ways() - 1) {}

  TK_DEVICE static int arrivals(const MatmulParams& p, const HopperPlan& plan) {
    return 1 + (plan.layout.scale_bytes ? kWarpSize : 0) + (p.routing.x_rows ? kGatherThreads : 0);
  }

  TK_DEVICE void run() {
    if (warp_ / 2 >= ways()) return gather();
    warp_ % 2 ? copy_scales() : load_boxes();
  }

 private:
  /// They keep memory busy while the kernel before ends. More would delay the first loads.
  static constexpr int kPrefetchedSteps = 3;
  /// With all stages asked for at once, some blocks wait long for their first. Those that must
  /// unpack them cannot catch up.
  static constexpr bool kIsPaced = Shape::kIsUnpacked && Shape::kWarpgroups == 4;

  /// One pair of warps cannot keep up with the small steps of 4-bit codes.
  TK_DEVICE int ways() const {
    return Shape::kIs4Bit && Shape::kWarpgroups == 4 && !p_.routing.x_rows ? 2 : 1;
  }

  /// The weights, and x unless it is gathered.
  TK_DEVICE void load_boxes() {
    const bool loads_x = !p_.routing.x_rows;
    if (const Work first = works_.guess_first(); loads_x && elect_lane()) {
#pragma unroll 1
      for (int i = warp_ / 2; i < min(kPrefetchedSteps, works_.steps); i += ways())
        prefetch_box(plan_.weights[0], corner(first, works_.first_step + i, 0)),
            prefetch_box(plan_.weights[1], corner(first, works_.first_step + i, 1));
    }
    const uint64 policy = eviction_policy(plan_.reads_weights_once);
    wait_for_previous_kernel();

    const int bytes = 2 * tiling_.half_rows * Shape::kRowBytes +
                      loads_x * Shape::Tokens::kPanels * tiling_.box_tokens * 128;
    works_.each([&](const Work& work) {
      each_stage([&](int step) {
        if (kIsPaced && plan_.steps_in_flight < plan_.layout.stages)
          stage_.await_full(plan_.steps_in_flight);
        if (!elect_lane()) return;
        Barrier& full = stage_.full();
        full.arrive_expecting(bytes);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32 target = stage_.weights(half * tiling_.half_pitch).panel(0);
          if (!Shape::kIsWide || !tiling_.is_paired) {
            load_box(target, plan_.weights[half], corner(work, step, half), full, policy);
          } else if (half == blockIdx.x % 2) {
            broadcast_box(target, plan_.weights[half], corner(work, step, half), full, 0b11,
                          policy);
          }
        }
#pragma unroll
        for (int panel = 0; loads_x && panel < Shape::Tokens::kPanels; ++panel) {
          const int input = step * Shape::kInputs + panel * Shape::Tokens::kPanelColumns;
          load_box<2>(stage_.x().panel(panel), plan_.x, {input, work.first_token}, full);
        }
      });
    });
    release_next_kernel();
    // The other block's consumers still arrive here.
    for (int i = 0; Shape::kIsWide && tiling_.is_paired && i < plan_.layout.stages; ++i)
      stage_.await_empty(), stage_.advance();
  }

  TK_DEVICE void copy_scales() {
    if constexpr (Shape::kGroups > 0) {
      if (plan_.layout.scale_bytes == 0) return;
      wait_for_previous_kernel();
      works_.each([&](const Work& work) {
        if constexpr (Shape::kIs4Bit) {
          copy_vectors(work);
        } else {
          copy_floats(work);
        }
      });
      commit_copies(), wait_for_copies();
    }
  }

  /// The rows of x that an expert's slots name.
  TK_DEVICE void gather() {
    if (!p_.routing.x_rows) return;
    wait_for_previous_kernel();
    using T = typename Shape::T;
    const int first = threadIdx.x % kGatherThreads / 8, column = threadIdx.x % 8 * 16 / sizeof(T);
    works_.each([&](const Work& work) {
      // In vectors from the start of x.
      Array<int, Shape::kTokens / 8> rows;
#pragma unroll
      for (int i = 0; i < rows.kSize; ++i) {
        const int slot = first + 8 * i;
        rows[i] = slot < work.tokens
                      ? p_.routing.x_rows[work.first_token + slot] * int(p_.x.row_stride / 16)
                      : -1;
      }
      copy_to_each_stage([&](int step) {
        const int input = step * Shape::kInputs + column;
        const char* source = p_.x.data + input * sizeof(T);
        const uint32 target = stage_.x().address(first, column);
#pragma unroll
        for (int panel = 0; panel < Shape::Tokens::kPanels; ++panel) {
          const bool is_inside = input + panel * Shape::Tokens::kPanelColumns < int(p_.inputs);
#pragma unroll
          for (int i = 0; i < rows.kSize; ++i) {
            copy_async_or_clear<16>(target + 1024 * i + panel * Shape::Tokens::kPanelBytes,
                                    source + 16 * int64_t(kept(rows[i])) + 128 * panel,
                                    is_inside && rows[i] >= 0);
          }
        }
      });
    });
    commit_copies(), wait_for_copies();
  }

  /// The scales and zeros of 4-bit codes are aligned, and have one to an output.
  TK_DEVICE void copy_vectors(const Work& work) {
    // A lane has one vector of a group, and several groups share a copy where they fit.
    constexpr int kAtOnce = 16 * kWarpSize / Shape::kGroupBytes;
    constexpr int kGroupLanes = kWarpSize / kAtOnce;
    const int offset = 16 * (lane_index() % kGroupLanes), own = lane_index() / kGroupLanes;
    const bool is_zero = Shape::kIsInt4 && offset >= Shape::kZerosAt;
    const int size = is_zero ? 1 : Shape::kScaleSize;
    const int row = is_zero ? offset - Shape::kZerosAt : offset / Shape::kScaleSize;
    const int half = row >= tiling_.half_pitch, within = row - half * tiling_.half_pitch;
    const Weight& weight = p_.weights[p_.is_gated && half];
    const Matrices& array = is_zero ? weight.zeros : weight.scales;
    const int output = work.output(p_, tiling_, half, within);
    const bool exists = array && within < tiling_.half_rows && output < p_.outputs;
    const int bytes = min(int(p_.outputs) - output, 16 / size) * size;
    const char* source = array.address(work.expert, 0, output);
    const int group_stride = array.row_stride;
    copy_to_each_stage([&](int step) {
#pragma unroll
      for (int i = 0; exists && i < Shape::kGroups; i += kAtOnce) {
        const int g = i + own;
        const int group =
            min(step * Shape::kInputs + g * kChunkInputs >> plan_.group_log2, plan_.last_group);
        copy_async<16>(stage_.scales() + g * Shape::kGroupBytes + offset,
                       source + int64_t(group) * group_stride, bytes);
      }
    });
  }

  /// Those of 8-bit codes may be a block's, and those of x have any strides.
  TK_DEVICE void copy_floats(const Work& work) {
    // A half of a wide tile is one block.
    constexpr int kPerHalf = Shape::kIsWide ? 1 : 2, kOfWeights = 2 * kPerHalf;
    constexpr int kCopies =
        kOfWeights + (Shape::kHasXScales ? ceil_div(Shape::kTokens, kWarpSize) : 0);
    Array<const char*, kCopies> sources;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i < kOfWeights) {
        const Weight& weight = p_.weights[p_.is_gated && i >= kPerHalf];
        const int row = i % kPerHalf * kWarpSize + lane_index(),
                  output = work.output(p_, tiling_, i / kPerHalf, row);
        const bool exists = plan_.copies_weight_scales &&
                            row < (Shape::kIsWide ? 1 : tiling_.half_rows) && output < p_.outputs;
        sources[i] = exists ? weight.scales.address(work.expert, works_.first_step,
                                                    weight.scale_column(output))
                            : nullptr;
      } else {
        const int token = (i - kOfWeights) * kWarpSize + lane_index();
        sources[i] = p_.x_has_groups && token < work.tokens
                         ? p_.x_scale.address(0, work.first_token + token, works_.first_step)
                         : nullptr;
      }
    }
    copy_to_each_stage([&](int step) {
      const uint32 target = stage_.scales() + 4 * lane_index();
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int offset = i < kOfWeights
                               ? 4 * (i / kPerHalf * (Shape::kIsWide ? 1 : tiling_.half_pitch) +
                                      i % kPerHalf * kWarpSize)
                               : Shape::kXScalesAt + 4 * (i - kOfWeights) * kWarpSize;
        const int64_t stride = i < kOfWeights
                                   ? p_.weights[p_.is_gated && i >= kPerHalf].scales.row_stride
                                   : p_.x_scale.step;
        const char* source = sources[i] + uint32(step - works_.first_step) * stride;
        if (sources[i]) copy_async<4>(target + offset, source);
      }
    });
  }

  /// `fill(step)` for each step of a work, once its stage is empty.
  template <class F>
  TK_DEVICE void each_stage(F fill) {
    stage_.each(works_.steps, ways(), [&](int i) {
      stage_.await_empty();
      fill(works_.first_step + i);
      __syncwarp();
    });
  }

  /// The same, where each thread starts its part with `copy_async`.
  template <class F>
  TK_DEVICE void copy_to_each_stage(F copy) {
    each_stage([&](int step) {
      copy(step);
      stage_.full().arrive_after_copies();
    });
  }

  TK_DEVICE Array<int, 3> corner(const Work& work, int step, int half) const {
    const int per_step = Shape::kIs4Bit ? Shape::kRowBytes : Shape::kInputs;
    return {{step * per_step, work.output(p_, tiling_, half, 0), work.expert}};
  }

  const MatmulParams& p_;
  const HopperPlan& plan_;
  const Tiling& tiling_;
  const Works works_;
  const int warp_;
  Stage<Shape> stage_;
};

}  // namespace tvm_kernels::cuda
