// What the Hopper kernel's producers and consumers share.
#pragma once

#include <tvm_kernels/device/cluster.cuh>
#include <tvm_kernels/device/global.cuh>
#include <tvm_kernels/device/tma.cuh>
#include <tvm_kernels/device/wgmma.cuh>

#include "matmul/formats.cuh"
#include "matmul/tiling.h"

namespace tvm_kernels::cuda {

/// The products of `kGroupInputs` inputs are summed apart, and then scaled and added in float32.
/// With 0, all are summed together.
template <class X, WeightFormat kWeightFormat, int kGroupInputs>
struct HopperFormat {
  using T = X;
  static constexpr WeightFormat kFormat = kWeightFormat;
  static constexpr int kGroup = kGroupInputs;
  static constexpr bool kIsUnpacked = kFormat != WeightFormat::kPlain;
  static constexpr bool kIsInt4 = kFormat == WeightFormat::kInt4;
  static constexpr bool kIs4Bit = kIsInt4 || kFormat == WeightFormat::kMxfp4;
  static constexpr bool kHasXScales = sizeof(T) == 1 && kGroup != 0;

  /// Of a step, which is what one stage of shared memory holds.
  static constexpr int kInputs = kIsUnpacked || sizeof(T) == 1 ? 128 : 64;
  static constexpr int kRowBytes = kIs4Bit ? 64 : 128;
  static constexpr int kGroups = kGroup ? kInputs / kGroup : kIs4Bit ? kInputs / kChunkInputs : 0;
  static constexpr int kScaleSize = kIsInt4 ? 2 : kIs4Bit ? 1 : 4;

  /// Two slabs of sums, a group's sums and the unpacked codes would not fit the registers.
  static constexpr bool kMayBeWide = !(kIsUnpacked && kGroup);
  static constexpr bool kMayBeLower = !kIsUnpacked && kGroup == 0;
  /// Lanes that may have read scales release their stage themselves, which racecheck can follow.
  static constexpr int kReleasingLanes = kIsUnpacked || kGroup ? kWarpSize : 1;
};

/// Each warpgroup has kSlabCount slabs. The weights are the rows of a product and the tokens its
/// columns, so that few tokens waste little, and codes are unpacked in the left factor's registers.
template <class Format, int kSlabCount, int kTileTokens>
struct HopperTile : Format {
  using typename Format::T;
  static constexpr int kSlabs = kSlabCount, kRows = 128 * kSlabs, kTokens = kTileTokens;
  static constexpr bool kIsWide = kSlabs * kTokens > 128;
  /// But a product of 256 columns reads the least shared memory, and only plain weights can be
  /// those.
  static constexpr bool kTokensAreRows = kIsWide && !Format::kIsUnpacked;
  /// With few tokens, a step is mostly waits, which more warps hide.
  static constexpr int kWarpgroups = kTokens <= 64 ? 4 : 2;
  /// With so few, `mma.sync` takes codes faster than `wgmma`, and gives the same bits.
  static constexpr bool kWarpsMultiply = Format::kIsUnpacked && kTokens <= 16;
  /// A lane then takes four neighbouring inputs of an MMA's 16, as `ldmatrix` deals out bytes.
  /// Their order within one MMA changes no bit.
  static constexpr bool kTakesQuads = kWarpsMultiply && !Format::kIs4Bit;
  static constexpr int kThreads = (1 + kWarpgroups) * kWarpgroupSize;
  /// Gathering x takes more, and only a 16-bit one is gathered.
  static constexpr int kProducerRegisters = kWarpgroups == 4 ? 64 : sizeof(T) == 2 ? 56 : 40;
  static constexpr int kConsumerRegisters = kWarpgroups == 4 ? 104 : (504 - kProducerRegisters) / 2;

  using Tokens = SharedTile<T, kTokens, Format::kInputs>;

  /// The token in one of an MMA's 8 columns. Quads of neighbouring tokens would share banks.
  TK_DEVICE static int token_of(int column) {
    return kTakesQuads ? column % 4 * 2 + column / 4 : column;
  }

  // A stage's scales: those of each group, then its zeros, then those of x.
  static constexpr int kZerosAt = (kTokensAreRows ? 2 : kRows) * Format::kScaleSize;
  static constexpr int kGroupBytes = kZerosAt + (Format::kIsInt4 ? kRows : 0);
  static constexpr int kXScalesAt = Format::kGroups * kGroupBytes;
  static constexpr int kScaleBytes = kXScalesAt + Format::kHasXScales * 4 * kTokens;
};

constexpr int kBoxSide = 64, kMostStages = 16;

/// The start of shared memory. A stage is full or empty as in a Pipeline.
struct HopperBarriers {
  Barrier full[kMostStages], empty[kMostStages];
  Mailbox mailbox;
};

/// Where the rest lies, in bytes. A stage is its tokens and then its weights.
struct SharedLayout {
  int stages, stages_at, stage_bytes;
  int scales_at, scale_bytes;  ///< The second is 0 where no scale is copied.
  int results_at, factors_at, inbox_at;
  int bytes;
};

struct HopperPlan {
  TensorMap x;           ///< Of (input, token).
  TensorMap weights[2];  ///< Of (input, output, expert), for each half.
  TensorMap y;           ///< Of (output, token).
  Tiling tiling;
  SharedLayout layout;
  int group_log2, last_group;  ///< Of the weights' scales.
  int ways;                    ///< So many teams of warpgroups take the stages in turns.
  int steps_in_flight;         ///< An even number.
  bool copies_weight_scales, scales_outputs, has_factors, y_is_aligned, sends_boxes;
  /// They then leave L2 first, and a model's code, activations and tables stay.
  bool reads_weights_once;
  /// Both halves of a wide tile's results wait in shared memory at once, at the cost of a stage.
  bool keeps_both_halves;
};

template <class T>
TK_DEVICE T& in_shared(int offset) {
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes + offset);
}

/// A place in the ring of stages, for one of several ways that take the steps in turns.
template <class Shape>
class Stage {
 public:
  // The shuffle keeps the compiler from deriving the address again in each step.
  TK_DEVICE Stage(const SharedLayout& layout, int way)
      : layout_(layout),
        base_(__shfl_sync(kAllLanes, shared_address(&in_shared<char>(0)), 0)),
        index_(way),
        step_(way) {}

  /// `use(step)` at each of this way's steps of the next work.
  template <class F>
  TK_DEVICE void each(int steps, int ways, F use) {
#pragma unroll 1
    for (; step_ < steps; step_ += ways, advance(ways)) use(step_);
    step_ -= steps;
  }

  TK_DEVICE void advance(int count = 1) {
    index_ += count;
    if (index_ >= layout_.stages) index_ -= layout_.stages, phase_ ^= 1;
  }

  TK_DEVICE Barrier& full() const { return at<HopperBarriers>(base_).full[index_]; }
  /// Of this stage, or of one so many before it.
  TK_DEVICE Barrier& empty(int back = 0) const {
    return at<HopperBarriers>(base_)
        .empty[index_ - back + (back && index_ < back ? layout_.stages : 0)];
  }
  TK_DEVICE void await_full() const { full().wait(phase_); }
  /// For the stage so many before this one.
  TK_DEVICE void await_full(int back) const {
    const bool wraps = index_ < back;
    at<HopperBarriers>(base_).full[index_ - back + (wraps ? layout_.stages : 0)].wait(phase_ ^
                                                                                      wraps);
  }
  TK_DEVICE void await_empty() const { empty().wait(phase_ ^ 1); }

  TK_DEVICE auto& x() const { return at<typename Shape::Tokens>(start()); }
  /// The weights from a row on.
  template <int kRows = 64>
  TK_DEVICE auto& weights(int row) const {
    using T = typename Shape::T;
    return at<SharedTile<T, kRows, 128 / sizeof(T)>>(start() + sizeof(x()) +
                                                     row * Shape::kRowBytes);
  }
  TK_DEVICE uint32 scales() const {
    return kept(base_ + layout_.scales_at + index_ * layout_.scale_bytes);
  }

 private:
  template <class Object>
  TK_DEVICE static Object& at(uint32 address) {
    return *static_cast<Object*>(__cvta_shared_to_generic(address));
  }
  TK_DEVICE uint32 start() const {
    return kept(base_ + layout_.stages_at + index_ * layout_.stage_bytes);
  }

  const SharedLayout& layout_;
  const uint32 base_;
  int index_, step_, phase_ = 0;
};

/// A tile of tokens times a tile of weights.
struct Work {
  int expert, first_token, tokens, first_output;

  TK_DEVICE int output(const MatmulParams& p, const Tiling& tiling, int half, int row) const {
    return first_output + (p.is_gated ? 0 : half * tiling.half_rows) + row;
  }
};

/// This block's works, and its steps of each.
class Works {
 public:
  TK_DEVICE Works(const MatmulParams& p, const Tiling& tiling) : p_(p), tiling_(tiling) {
    const int rank = blockIdx.x & (1 << tiling.split_log2) - 1;
    first_step = tiling.steps * rank >> tiling.split_log2;
    steps = (tiling.steps * (rank + 1) >> tiling.split_log2) - first_step;
  }

  template <class F>
  TK_DEVICE void each(F f) const {
    const int token_tiles =
        p_.routing ? load<1, Cache::kL2Only>(p_.routing.tile_count)[0] : tiling_.token_tiles;
    Listed next = listed(first());
    const int count = __shfl_sync(kAllLanes, token_tiles, 0) * tiling_.output_tiles.value;
    for (int i = first(); i < count;) {
      const Work work = at(i, next);
      i += gridDim.x >> tiling_.split_log2;
      if (i < count) next = listed(i);
      f(work);
    }
  }

  /// Before the previous kernel has ended, the routing may be anything.
  TK_DEVICE Work guess_first() const { return at(first(), listed(first())); }

  int first_step, steps;

 private:
  using Listed = Array<int, 4>;  ///< An ExpertTile, which is loaded a work ahead.

  TK_DEVICE int first() const { return blockIdx.x >> tiling_.split_log2; }
  TK_DEVICE Listed listed(int index) const {
    if (!p_.routing) return {};
    return load<4, Cache::kL2Only>(&p_.routing.tiles[tiling_.output_tiles.divide(index)].expert);
  }

  TK_DEVICE Work at(int index, const Listed& words) const {
    const Tiling& t = tiling_;
    const int tile = t.output_tiles.divide(index),
              width = p_.is_gated ? t.half_rows : 2 * t.half_rows;
    if (p_.routing) {
      const auto same = map(words, [](int word) { return __shfl_sync(kAllLanes, word, 0); });
      return {same[0], same[1], same[2], (index - tile * t.output_tiles.value) * width};
    }
    const int band = tile & -t.kBand, within = index - band * t.output_tiles.value;
    const bool is_last = band + t.last_band.value == t.token_tiles;
    const int column = is_last ? t.last_band.divide(within) : uint32(within) / t.kBand;
    const int row = band + within - column * (is_last ? t.last_band.value : t.kBand);
    // TMA is slow past the end of x, so the last tile overlaps the one before. Both write the same.
    const int tokens = t.box_tokens;
    return {0, min(row * tokens, int(p_.tokens) - tokens), tokens, column * width};
  }

  const MatmulParams& p_;
  const Tiling& tiling_;
};

}  // namespace tvm_kernels::cuda
