// The results of a wide tile. Each warpgroup finishes its own in registers, and TMA stores them
// while the next products run. The tensor cores wait meanwhile, so the usual path has few
// instructions.
#pragma once

#include "matmul/hopper_factors.cuh"

namespace tvm_kernels::cuda {

template <class Shape>
class BoxResults {
 public:
  using Box = SharedTile<uint16, kBoxSide, kBoxSide>;
  /// For each warpgroup, the two boxes of one half.
  using Shared = Box[2][2];

  TK_DEVICE BoxResults(const MatmulParams& p, const HopperPlan& plan, const Work& work,
                       int warpgroup, int)
      : p_(p), plan_(plan), work_(work), warpgroup_(warpgroup) {
    y_row_ =
        y_row(p, work,
              min(box_token(lane_index() / 16) + warp_row() + lane_index() % 16, work.tokens - 1));
    if (!plan.has_factors) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      outputs_[half] = OutputFactors::of(p, plan, work, half, thread());
    x_scale_ = x_scale_of(p, work, thread());
    __syncwarp();
  }

  TK_DEVICE void write(Array<Tile<1, 16>, 2>& sums, int) const {
    each(sums, [](float& sum, int, int, int) { sum = value_of<Shape>(sum); });
    await_boxes();
    if (plan_.has_factors) apply_factors(sums);
    if (p_.is_gated) {
      using Flat = Array<float, 64>;
      sums[0] = bit_cast<Tile<1, 16>>(
          gated(p_.activation, bit_cast<Flat>(sums[0]), bit_cast<Flat>(sums[1])));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && p_.is_gated) break;
      if (p_.y.dtype == DType::kFloat32) {
        store_floats(sums[half], half);
        continue;
      }
      const auto matrices = p_.y.dtype == DType::kFloat16 ? as_left_factor<float16>(sums[half])
                                                          : as_left_factor<bfloat16>(sums[half]);
      if (half == 1 && !plan_.keeps_both_halves) await_boxes();
      fill_boxes(matrices, half);
      if (plan_.sends_boxes) {
        send_boxes(half);
        continue;
      }
#pragma unroll
      for (int box = 0; box < 2; ++box)
        scatter<uint16>(half, box, [&](int token, int output) {
          return boxes(half)[box].address(token, output);
        });
    }
    __syncwarp();
  }

  /// Shared memory must outlast the stores.
  TK_DEVICE static void end() {
    if (leads()) wait_for_box_stores();
  }

 private:
  using Half = Tile<1, 16>;
  static constexpr bool kTokensAreRows = Shape::kTokensAreRows;

  struct Factors {
    Array<float, 2> outputs[2][128];  ///< A scale and a bias.
    float x_scales[128];
  };

  TK_DEVICE static int thread() { return threadIdx.x % kWarpgroupSize; }
  TK_DEVICE static int warp_row() { return thread() / kWarpSize * 16; }
  TK_DEVICE static bool leads() {
    return __shfl_sync(kAllLanes, warp_row(), 0) == 0 && elect_lane();
  }
  TK_DEVICE void sync() const { sync_warps(1 + warpgroup_, 4); }
  TK_DEVICE Box* boxes(int half) const {
    return in_shared<Shared>(plan_.layout.results_at +
                             (half & plan_.keeps_both_halves) * sizeof(Shared))[warpgroup_];
  }
  TK_DEVICE int first_output(int half) const { return work_.output(p_, plan_.tiling, half, 0); }
  TK_DEVICE int end_output(int half) const {
    return min(first_output(half) + plan_.tiling.half_rows, int(p_.outputs));
  }

  // Where a lane's element lies in its half of the tile.
  TK_DEVICE int row(int i) const { return 64 * warpgroup_ + warp_row() + Half::row(i); }
  TK_DEVICE int token(int i, int j) const { return kTokensAreRows ? row(i) : Half::column(j); }
  TK_DEVICE int output(int i, int j) const { return kTokensAreRows ? Half::column(j) : row(i); }
  // And where a box begins.
  TK_DEVICE int box_token(int box) const { return kBoxSide * (kTokensAreRows ? warpgroup_ : box); }
  TK_DEVICE int box_output(int box) const { return kBoxSide * (kTokensAreRows ? box : warpgroup_); }

  template <class F>
  TK_DEVICE static void each(Array<Half, 2>& sums, F f) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sums[half].each([&](float& sum, int i, int j) { f(sum, half, i, j); });
  }

  TK_DEVICE void await_boxes() const {
    end();
    sync();
  }

  /// They pass through the boxes.
  TK_DEVICE void apply_factors(Array<Half, 2>& sums) const {
    Factors& factors = *reinterpret_cast<Factors*>(boxes(0));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      factors.outputs[half][thread()] = outputs_[half].widened(p_, plan_, half);
    factors.x_scales[thread()] = x_scale_;
    sync();
    each(sums, [&](float& sum, int half, int i, int j) {
      const Array<float, 2> own = factors.outputs[half][output(i, j)];
      sum = fmaf(sum * own[0], factors.x_scales[token(i, j)], own[1]);
    });
    sync();
  }

  TK_DEVICE void fill_boxes(const Array<FragmentA, 8>& matrices, int half) const {
    const int lane = lane_index();
    const uint32 first =
        kTokensAreRows
            ? boxes(half)->address(warp_row() + lane % 16, lane / 16 * 8)
            : boxes(half)->address(lane / 16 * 8 + lane % 8, warp_row() + lane / 8 % 2 * 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32 within =
          kTokensAreRows ? Box::moved(first, 0, i % 4 * 16) : Box::moved(first, i % 4 * 16, 0);
      store_matrices<!kTokensAreRows>(within + i / 4 * sizeof(Box), matrices[i]);
    }
    publish_shared();
    sync();
  }

  TK_DEVICE void send_boxes(int half) const {
    if (!leads()) return;
#pragma unroll
    for (int box = 0; box < 2; ++box)
      store_box<2>(plan_.y,
                   {first_output(half) + box_output(box), work_.first_token + box_token(box)},
                   boxes(half)[box].panel(0));
  }

  /// A warp stores whole lines of its 16 tokens. `place` gives an element's shared address.
  template <class Y, class F>
  TK_DEVICE void scatter(int half, int box, F place) const {
    constexpr int kWidth = 16 / sizeof(Y), kRowLanes = kBoxSide / kWidth;
    const int column = lane_index() % kRowLanes * kWidth,
              output = first_output(half) + box_output(box) + column;
    const int tokens = output < end_output(half) ? work_.tokens - box_token(box) - warp_row() : 0;
#pragma unroll
    for (int first = 0; first < 16; first += kWarpSize / kRowLanes) {
      const int token = first + lane_index() / kRowLanes;
      const int row = __shfl_sync(kAllLanes, y_row_, 16 * box + token);
      const auto values = load_shared<Y, kWidth>(place(warp_row() + token, column));
      if (token < tokens) store(reinterpret_cast<Y*>(p_.y.address(0, row, 0)) + output, values);
    }
  }

  /// One box of floats takes the room of two others.
  TK_DEVICE void store_floats(const Half& values, int half) const {
    const auto place = [&, first = boxes(0)->panel(0)](int token, int output) {
      return first + 256 * token + (4 * output ^ (token ^ token / 4 % 2) % 4 * 32);
    };
    // A warp whose rows are tokens reads only what it wrote.
    const auto sync_users = [&] { kTokensAreRows ? __syncwarp() : sync(); };
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      sync_users();
#pragma unroll
      for (int n = 0; n < 32; n += kTokensAreRows ? 2 : 1) {
        const int i = n / 16, j = 16 * box + n % 16;
        const int row = warp_row() + Half::row(i), column = Half::column(n % 16);
        if constexpr (kTokensAreRows) {
          store_shared(place(row, column), Array<float, 2>{{values.at(i, j), values.at(i, j + 1)}});
        } else {
          store_shared(place(column, row), Array<float, 1>{{values.at(i, j)}});
        }
      }
      sync_users();
      scatter<float>(half, box, place);
    }
  }

  const MatmulParams& p_;
  const HopperPlan& plan_;
  const Work& work_;
  const int warpgroup_;
  OutputFactors outputs_[2];
  float x_scale_;
  int y_row_;  ///< Each lane has that of one of its warp's 16 tokens in one box.
};

}  // namespace tvm_kernels::cuda
