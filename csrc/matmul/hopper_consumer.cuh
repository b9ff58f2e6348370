// The Hopper kernel's warpgroups that multiply. While one unpacks codes or scales its sums, another
// has the tensor cores.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "matmul/hopper_board.cuh"
#include "matmul/hopper_boxes.cuh"
#include "matmul/hopper_codes.cuh"

namespace tvm_kernels::cuda {

template <class Shape>
using HopperResults = std::conditional_t<Shape::kIsWide, BoxResults<Shape>, BoardResults<Shape>>;

template <class Shape>
class HopperConsumer {
 public:
  TK_DEVICE HopperConsumer(const MatmulParams& p, const HopperPlan& plan, int warpgroup)
      : p_(p),
        plan_(plan),
        warpgroup_(warpgroup),
        first_row_(is_folded() ? 0 : warpgroup % 2 * 64),
        stage_(plan.layout, way()),
        reader_(p, first_row_ + warp_row()) {}

  TK_DEVICE void run() {
    const Works works(p_, plan_.tiling);
    const int steps = kept(works.steps);
    const bool is_past_tile =
        Shape::kWarpsMultiply &&
        __any_sync(kAllLanes, warp_row() % plan_.tiling.half_pitch >= plan_.tiling.half_rows);
    if (warpgroup_ == 1) pass_turn();
    wait_for_previous_kernel();
    int round = 0;
    works.each([&](const Work& work) {
      const HopperResults<Shape> results(p_, plan_, work, warpgroup_, round++);
      Slabs sums{};
      if (is_past_tile || (Shape::kTokensAreRows && warpgroup_ == 1 && work.tokens <= 64)) {
        each_stage(steps, [&](int) { release(stage_.empty()); });
      } else if constexpr (Shape::kWarpsMultiply) {
        // An expert seldom fills its tile.
        Shape::kTokens > 8 && work.tokens <= 8 ? multiply_in_warp<8>(sums, steps)
                                               : multiply_in_warp<Shape::kTokens>(sums, steps);
      } else {
        multiply(sums, steps);
      }
      results.write(sums, 64 * warpgroup_ + warp_row());
    });
    if (warpgroup_ == 0) await_turn();  // The last one that was passed.
    HopperResults<Shape>::end();
  }

 private:
  using T = typename Shape::T;
  using Sums = Tile<1, Shape::kTokens / 8>;
  using Slabs = Array<Sums, Shape::kSlabs>;
  using Reader = StageReader<Shape>;
  static constexpr int kChunks = Reader::kChunks;
  static constexpr int kGroupChunks = Shape::kGroup ? Shape::kGroup / kChunkInputs : kChunks;
  /// A stage's products start before those of the last have ended.
  static constexpr bool kRunsAhead =
      !Shape::kIsUnpacked && Shape::kGroup == 0 && Shape::kWarpgroups == 2;

  TK_DEVICE bool is_folded() const { return !Shape::kIsWide && plan_.tiling.is_folded; }
  TK_DEVICE int ways() const { return Shape::kIsWide ? 1 : plan_.ways; }
  TK_DEVICE int way() const {
    return Shape::kIsWide ? 0 : is_folded() ? warpgroup_ : warpgroup_ / 2;
  }
  /// Warps that multiply alone may take any rows. Where a tile has not all, that spreads the idle
  /// ones.
  TK_DEVICE int warp_row() const {
    return (threadIdx.x / kWarpSize + Shape::kWarpsMultiply * warpgroup_) % 4 * 16;
  }

  // Left alone, two warpgroups would multiply together, and then both leave the tensor cores idle.
  TK_DEVICE bool takes_turns() const {
    return Shape::kIsUnpacked && Shape::kWarpgroups == 2 && !is_folded();
  }
  TK_DEVICE void await_turn() const {
    if (takes_turns()) sync_warps(3 + warpgroup_, 8);
  }
  TK_DEVICE void pass_turn() const {
    if (takes_turns()) arrive_at_warps(4 - warpgroup_, 8);
  }

  TK_DEVICE void release(Barrier& empty) const {
    const bool is_paired = Shape::kIsWide && plan_.tiling.is_paired;
    __syncwarp();
    if constexpr (Shape::kReleasingLanes > 1) {
      empty.arrive();
      if (is_paired && lane_index() == 0) empty.arrive_in_block(blockIdx.x % 2 ^ 1);
    } else if (is_paired) {
      if (lane_index() < 2) empty.arrive_in_block(lane_index());
    } else if (lane_index() == 0) {
      empty.arrive();
    }
  }

  /// `use(step)` for each of this warpgroup's stages of a work, once it is full.
  template <class F>
  TK_DEVICE void each_stage(int steps, F use) {
    stage_.each(steps, ways(), [&](int step) { stage_.await_full(), use(step); });
  }

  /// `wgmma` reads what other threads have copied only after a fence.
  TK_DEVICE void see_gathered() const {
    if (p_.routing.x_rows) publish_shared();
  }

  TK_DEVICE void multiply(Slabs& sums, int steps) {
    if constexpr (!kRunsAhead) {
      each_stage(steps, [&](int) {
        see_gathered();
#pragma unroll
        for (int slab = 0; slab < Shape::kSlabs; ++slab) {
          if constexpr (Shape::kIsUnpacked) {
            unpack_and_multiply(sums, slab);
          } else {
            multiply_in_place(sums, slab);
          }
        }
        release(stage_.empty());
      });
    } else if constexpr (Shape::kTokensAreRows) {
      pin(sums[0]), pin(sums[1]);  // Or each width would clear them again.
      with_half_rows([&](auto rows) {
        auto& both = reinterpret_cast<Tile<1, rows / 4>&>(sums);
        run_ahead(steps, both, [&] {
          multiply_rows(both, stage_.x(), first_row_, stage_.template weights<2 * rows>(0), true);
        });
      });
      wait_for_products(sums[0], sums[1]);
      with_half_rows([&](auto rows) { part_halves<rows>(sums); });
    } else {
      run_ahead(steps, sums[0],
                [&] { multiply_rows(sums[0], stage_.weights(first_row_), 0, stage_.x(), true); });
    }
  }

  /// The width of a `wgmma` is a constant.
  template <int kIndex = 0, class F>
  TK_DEVICE void with_half_rows(F f) const {
    constexpr int kRows = kWideHalfRows[kIndex];
    if constexpr (kIndex + 1 < std::size(kWideHalfRows)) {
      if (plan_.tiling.half_rows != kRows) return with_half_rows<kIndex + 1>(f);
    }
    f(std::integral_constant<int, kRows>{});
  }

  /// Moves the second half of one product's sums to its own slab.
  template <int kHalfRows>
  TK_DEVICE void part_halves(Slabs& sums) {
    auto& both = reinterpret_cast<Tile<1, 32>&>(sums).fragments[0];
#pragma unroll
    for (int i = kHalfRows / 8 - 1; i >= 0; --i) both[16 + i] = both[kHalfRows / 8 + i];
  }

  template <class Target, class F>
  TK_DEVICE void run_ahead(int steps, Target& target, F start_products) {
    bool has_started = false;
    each_stage(steps, [&](int) {
      see_gathered();
      begin_products(), start_products(), commit_products(), wait_for_products<1>();
      if (has_started) release(stage_.empty(ways()));
      has_started = true;
    });
    wait_for_products(target);
    if (has_started) release(stage_.empty(ways()));
  }

  TK_DEVICE void multiply_in_place(Slabs& sums, int slab) {
    Sums part;
    Sums& target = Shape::kGroup ? part : sums[slab];
    begin_products();
    if constexpr (Shape::kTokensAreRows) {
      multiply_rows(target, stage_.x(), first_row_, stage_.template weights<128>(128 * slab),
                    false);
    } else {
      multiply_rows(target, stage_.weights(first_row_), 0, stage_.x(), Shape::kGroup == 0);
    }
    commit_products();
    end_group(sums, slab, 0, target);
  }

  /// A chunk is unpacked while the one before it is multiplied.
  TK_DEVICE void unpack_and_multiply(Slabs& sums, int slab) {
    const auto codes = reader_.codes(stage_, slab);
    Array<typename Reader::Operands, kChunks> operands;
    const auto unpack = [&](int c) { operands[c] = Reader::unpack(codes[c]), pin(operands[c]); };
    unpack(0);
    Sums part;
    Sums& target = Shape::kGroup ? part : sums[slab];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const bool starts = c % kGroupChunks == 0, ends = (c + 1) % kGroupChunks == 0;
      if (starts) await_turn();
      begin_products(operands[c]);
      multiply_rows(target, operands[c], stage_.x(), c * kChunkInputs, !Shape::kGroup || !starts);
      commit_products();
      if (ends) pass_turn();
      if (c + 1 < kChunks) unpack(c + 1);
      if (ends) end_group(sums, slab, c / kGroupChunks, target);
    }
  }

  template <int kTokens>
  TK_DEVICE void multiply_in_warp(Slabs& sums, int steps) {
    each_stage(steps, [&](int) {
      const auto codes = reader_.codes(stage_, 0);
      Reader::has_small_scales(codes) ? multiply_codes<kTokens, true>(sums, codes)
                                      : multiply_codes<kTokens, false>(sums, codes);
      release(stage_.empty());
    });
  }

  template <int kTokens, bool kHasSmallScales>
  TK_DEVICE void multiply_codes(Slabs& sums, const Array<typename Reader::Codes, kChunks>& codes) {
    Sums part;
    Sums& target = Shape::kGroup ? part : sums[0];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const auto operands = Reader::template unpack<kHasSmallScales>(codes[c]);
      if (c % kGroupChunks == 0) part = {};
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
        const auto x = reader_.x_operands(stage_, 8 * n, c);
        mma<T>(target.fragments[0][n], operands[0], x[0]);
        mma<T>(target.fragments[0][n], operands[1], x[1]);
      }
      if ((c + 1) % kGroupChunks == 0) end_group(sums, 0, c / kGroupChunks, target);
    }
  }

  /// Waits for `part`. If that is a group's sum, it is scaled and added to the slab's.
  TK_DEVICE void end_group(Slabs& sums, int slab, int group, Sums& part) {
    const auto scales = row_scales(slab, group);
    if constexpr (!Shape::kWarpsMultiply) wait_for_products(part);
    if constexpr (Shape::kGroup != 0) {
      const auto add = [&](auto scale_of) {
        part.each([&](float sum, int i, int j) {
          if constexpr (kSame<T, int8>) sum = __float_as_int(sum);
          sums[slab].at(i, j) = fmaf(sum, scale_of(i, j), sums[slab].at(i, j));
        });
      };
      if (Shape::kHasXScales && !Shape::kTokensAreRows && p_.x_has_groups) {
        Array<Array<float, 2>, Shape::kTokens / 8> x_scales;
#pragma unroll
        for (int j = 0; j < x_scales.kSize; ++j)
          x_scales[j] =
              load_shared<float, 2>(stage_.scales() + Shape::kXScalesAt + 4 * Sums::column(2 * j));
        add([&](int i, int j) { return scales[i] * x_scales[j / 2][j % 2]; });
      } else {
        add([&](int i, int) { return scales[i]; });
      }
    }
  }

  TK_DEVICE Array<float, 2> row_scales(int slab, int group) const {
    if constexpr (Shape::kGroup == 0) {
      return {};
    } else if constexpr (Shape::kTokensAreRows) {
      const float block =
          plan_.copies_weight_scales ? load_shared<float, 1>(stage_.scales() + 4 * slab)[0] : 1;
      return p_.x_has_groups ? reader_.x_scales(stage_) * block : Array<float, 2>{{block, block}};
    } else {
      return reader_.weight_scales(stage_, slab, group);
    }
  }

  const MatmulParams& p_;
  const HopperPlan& plan_;
  const int warpgroup_, first_row_;
  Stage<Shape> stage_;
  const Reader reader_;
};

}  // namespace tvm_kernels::cuda
