// What the warpgroups of the kernel for sm_90a pass to each other.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/barrier.cuh>
#include <tvm_kernels/device/wgmma.cuh>

#include "attention/whole_warp.cuh"
#include "ops/decode_attention/hopper_launch.cuh"
#include "ops/decode_attention/operands.cuh"
#include "ops/decode_attention/sizes.h"

namespace tvm_kernels::cuda {

/// A tile's probabilities for a warp's 16 rows, and their softmax's state after that tile.
struct Weights {
  FragmentA fragments[HopperDecodePlan::kKeys / 16][kWarpSize];
  Array<float, 2> sums[kWarpSize], references[kWarpSize / 4];
};

/// A worker is a warpgroup that loads, and one or two that attend. The products have factors of
/// type Operand: q's, or float16 for an 8-bit cache.
template <class Operand, int kHeadSize>
struct HopperDecodeShape {
  using T = Operand;
  using Matrix = SharedTile<T, HopperDecodePlan::kKeys, kHeadSize>;
  static constexpr int kValueSize = value_size_of(kHeadSize);
  static constexpr int kAttenders = kValueSize > 256 ? 2 : 1;
  static constexpr int kWorkers = HopperDecodePlan::workers_per_block(kHeadSize);
  static constexpr int kWarps = 4 * (1 + kAttenders) * kWorkers;
  /// K and V each have a ring, unless they are one.
  static constexpr int kRings = is_latent_size(kHeadSize) ? 1 : 2;
  static constexpr int kStages = (224 * 1024 / kWorkers / sizeof(Matrix) - 1) / kRings;
  static constexpr int kPieces = kStages + 1;

  struct Matrices {
    Matrix queries, stages[kRings][kStages];
  };
  struct Signals {
    Pipeline<kStages> rings[kRings];
    Pipeline<kPieces> posted;
    Piece pieces[kPieces];           ///< One with no tile ends them.
    uint8 met_bad_page[kStages][4];  ///< By each warp of the loader, in the piece so far.
    // Between the same warps of two attenders.
    Barrier has_weights[4];
    std::conditional_t<kAttenders == 2, Weights, char> weights[4];

    /// Each thread of the loader arrives for its stores, and for its copies unless it widens them.
    TK_DEVICE void init(bool widens) {
      const int arrivals = (widens ? 1 : 2) * kWarpgroupSize;
#pragma unroll
      for (int i = 0; i < kRings; ++i)
        rings[i].init(arrivals, i == kRings - 1 ? 4 * kAttenders : 4);
      posted.init(1, kWarpgroupSize * kAttenders);
      for (Barrier& barrier : has_weights) barrier.init(kWarpSize);
    }
  };
  struct Shared {
    Matrices matrices[kWorkers];
    Signals signals[kWorkers];
  };
};

/// Where a warp stands in the grid, and its worker's memory.
template <class Shape>
struct HopperWarp {
  const AttentionParams& p;
  const HopperDecodePlan& plan;
  typename Shape::Shared& shared;
  int worker;  ///< In the block.
  int group;   ///< In the worker, whose last warpgroup loads.
  int index;   ///< In the warpgroup.
  int share, head;
  int first_row;  ///< Of the 16 query rows that go with `index`.

  TK_DEVICE HopperWarp(const AttentionParams& p, const HopperDecodePlan& plan,
                       typename Shape::Shared& shared)
      : p(p), plan(plan), shared(shared) {
    const uint32 warp = uniform(threadIdx.y);
    index = warp % 4, worker = warp / 4 % Shape::kWorkers, group = warp / 4 / Shape::kWorkers;
    // The first workers, which alone have work when sequences are short, lie in different blocks.
    const int number = worker * gridDim.x + blockIdx.x;
    share = plan.units.divide(number);
    const int unit = number - share * plan.units.value;
    head = plan.units_per_head.divide(unit);
    first_row = (unit - head * plan.units_per_head.value) * plan.kRows + 16 * index;
  }

  TK_DEVICE typename Shape::Matrices& matrices() const { return shared.matrices[worker]; }
  TK_DEVICE typename Shape::Signals& signals() const { return shared.signals[worker]; }
};

/// A warp's 16 rows of a matrix, as they are copied from elements of kSize bytes. A line of 128
/// bytes lands whole, in the panel of its first channel. With 8 bits it is widened from there.
template <class Matrix, int kSize>
class WarpRows {
 public:
  TK_DEVICE WarpRows(const Matrix& matrix, int warp)
      : address_(matrix.address(row(0), threadIdx.x % kLanesPerRow * 8) + 16 * 128 * warp) {}

  /// Lane i gives row i, or null for zeros. Its `width` elements are `step` bytes apart.
  TK_DEVICE void start_copying(const char* own_row, int width, int64_t step, int copy_bytes) const {
    if (__builtin_expect(copy_bytes < 16, 0)) return copy_slowly(own_row, width, step, copy_bytes);
    const char* sources[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) sources[i] = source_of(own_row, i);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int count = sources[i] ? width - column() : 0;
      const char* source = sources[i] + column() * kSize;
#pragma unroll
      for (int line = 0; line < kLines; ++line)
        stream_async_or_clear(place(i, line), source + 128 * line, kLineColumns * line < count);
    }
  }

  template <class Stored>
  TK_DEVICE void widen() const {
    // A line's second half goes to the next panel. Its lanes store their high chunks first, so that
    // the halves share no bank.
    const bool is_second = threadIdx.x & 4;
    const uint32 chunk = threadIdx.x % 8, moves = (chunk ^ chunk % 4 * 2 ^ is_second) * 16;
#pragma unroll 1
    for (int line = 0; line < kLines; ++line) {
      Array<Array<uint32, 4>, kSteps> chunks;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) chunks[i] = load_shared<uint32, 4>(place(i, line));
      __syncwarp();
      const bool is_inside = Matrix::kPanels % 2 == 0 || 2 * line + is_second < Matrix::kPanels;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const auto& w = chunks[i];
        const auto halves = bit_cast<Array<Array<uint32, 4>, 2>>(
            map(is_second ? Array<uint32, 4>{{w[2], w[3], w[0], w[1]}} : w,
                [](uint32 bytes) { return widen_operands<Stored>(bytes); }));
        const uint32 target = (place(i, line) ^ moves) + is_second * Matrix::kPanelBytes;
        if (is_inside) store_shared(target, halves[0]), store_shared(target ^ 16, halves[1]);
      }
    }
  }

 private:
  static constexpr int kLanesPerRow = 8, kStepRows = kWarpSize / kLanesPerRow;
  static constexpr int kSteps = 16 / kStepRows, kLineColumns = 128 / kSize;
  static constexpr int kLines = ceil_div(Matrix::kColumns, kLineColumns);

  TK_DEVICE static int row(int step) { return step * kStepRows + threadIdx.x / kLanesPerRow; }
  TK_DEVICE static int column() { return threadIdx.x % kLanesPerRow * (16 / kSize); }
  TK_DEVICE static const char* source_of(const char* own_row, int step) {
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, uint64(own_row), row(step)));
  }
  TK_DEVICE uint32 place(int step, int line) const {
    const int rows = step * kStepRows;
    return (address_ ^ rows % 8 * 16) + 128 * rows + line * (2 / kSize) * Matrix::kPanelBytes;
  }

  TK_DEVICE void copy_slowly(const char* own_row, int width, int64_t step, int copy_bytes) const {
    using Element = std::conditional_t<kSize == 1, uint8, uint16>;
#pragma unroll 1
    for (int chunk = 0; chunk < kSteps * kLines; ++chunk) {
      const char* source = source_of(own_row, chunk % kSteps);
      const int first = column() + chunk / kSteps * kLineColumns;
#pragma unroll 1
      for (int i = 0; i < 16 / kSize; i += copy_bytes == 8 ? 8 / kSize : 1) {
        const uint32 to = place(chunk % kSteps, chunk / kSteps) + i * kSize;
        const auto* from = reinterpret_cast<const Element*>(source + (first + i) * step);
        const bool is_inside = source && first + i < width;
        if (copy_bytes == 8) {
          copy_async_or_clear<8>(to, from, is_inside);
        } else {
          store_shared(to, Array<Element, 1>{{is_inside ? *from : Element{}}});
        }
      }
    }
  }

  const uint32 address_;  // Of this lane's first chunk.
};

}  // namespace tvm_kernels::cuda
