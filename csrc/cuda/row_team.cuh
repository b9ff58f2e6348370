// The threads that share a row, and their reductions.
//
// A row's sum has one order, whatever the team's size, so that the launch shape can follow the row
// count and the dtypes without changing a bit:
//   1. four neighbouring elements are a leaf;
//   2. the 64 leaves of a segment (256 elements) are added as a tree, neighbours first;
//   3. segment s is added to slot s mod 32, in rising order;
//   4. the 32 slots are added as a tree, neighbours first.
// Missing elements are zeros, which change no sum.
#pragma once

#include <tvm_kernels/device/cluster.cuh>
#include <tvm_kernels/device/reduce.cuh>

#include <algorithm>
#include <bit>

#include "core/rows.h"
#include "cuda/runtime.h"

namespace tvm_kernels::cuda {

using namespace device;

constexpr int kSegment = 256;
constexpr int kMaxBlockThreads = 1024;
constexpr int kMaxCluster = 8;  // The most that every device with clusters allows.

/// Steps 1 and 2 for the squares of one thread's vector.
template <int N>
TK_DEVICE float sum_of_squares(const Array<float, N>& values) {
  Array<float, N / 4> leaves{};
#pragma unroll
  for (int i = 0; i < N; ++i) leaves[i / 4] = fmaf(values[i], values[i], leaves[i / 4]);
  return fold(leaves, Sum{});
}

TK_DEVICE float inverse_rms(float sum_of_squares, float inverse_width, float eps) {
  return rsqrtf(fmaf(sum_of_squares, inverse_width, eps));
}

/// One step of `warp_sum` for N values. A lane hands half of them to its neighbour, while it has
/// several, which takes far fewer shuffles.
template <int kStep, int N>
TK_DEVICE auto spread_sums(const Array<float, N>& values) {
  if constexpr (N == 1) {
    return values + __shfl_xor_sync(kAllLanes, values[0], kStep);
  } else {
    const bool is_odd = threadIdx.x & kStep;
    Array<float, N / 2> kept;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float even = values[i], odd = values[i + 1];
      kept[i / 2] = (is_odd ? odd : even) + __shfl_xor_sync(kAllLanes, is_odd ? even : odd, kStep);
    }
    return kept;
  }
}

/// The warp's sum of element `lane % N`, in the order of `warp_sum`.
template <int kStep = 1, int N>
TK_DEVICE float spread_warp_sums(const Array<float, N>& values) {
  if constexpr (kStep == kWarpSize) {
    return values[0];
  } else {
    return spread_warp_sums<2 * kStep>(spread_sums<kStep>(values));
  }
}

/// How a launch shares out rows. threadIdx.x runs along a row and threadIdx.y over rows. A team is
/// a power of two of lanes in a warp, or a whole block, or a whole cluster.
struct RowPlan {
  int vectors;  ///< Per thread: 1, 2 or 4.
  int threads;  ///< Per row and block.
  int rows_per_block;
  int cluster_log2;
  int prefetching_blocks;
  int rows_ahead;     ///< How far ahead of its own row a team fetches one into L2, or 0.
  int stages_offset;  ///< Of staged_rows.cuh, in shared memory: after what the sums need.

  TK_INLINE int cluster() const { return 1 << cluster_log2; }
  TK_INLINE int warps_per_row() const { return unsigned(threads) / kWarpSize << cluster_log2; }

  LaunchShape shape(int64_t rows) const {
    // Two buffers for sums and one for a maximum, in whole chunks, as stages may follow.
    const int shared_floats =
        threads > kWarpSize ? round_up(warps_per_row() * (2 * vectors + 1), 4) : 0;
    return {ceil_div<int64_t>(rows, rows_per_block) << cluster_log2, threads, rows_per_block,
            cluster(), shared_floats * int(sizeof(float))};
  }
};

/// How far ahead to fetch rows of `bytes` into L2. It keeps memory busy while blocks reduce,
/// whatever their occupancy. Much more, and rows would be evicted before their turn.
inline int rows_ahead(int64_t bytes, const Device& device) {
  constexpr int kBytesPerMultiprocessor = 32 * 1024;
  return kBytesPerMultiprocessor * device.multiprocessors / bytes;
}

/// Shares a row of `row_vectors` among a cluster's threads that hold `vectors` each.
inline RowPlan plan_team(int64_t row_vectors, int vectors, int cluster_log2, const Device& device) {
  constexpr int kSharedBlockThreads = 128;  // Of a block that narrow rows share.
  const int needed = ceil_div<int64_t>(std::max<int64_t>(row_vectors, 1), vectors << cluster_log2);
  const int threads =
      needed <= kWarpSize ? std::bit_ceil<unsigned>(needed) : round_up(needed, kWarpSize);
  const int rows_per_block = threads <= kWarpSize ? kSharedBlockThreads / threads : 1;
  return {vectors, threads, rows_per_block, cluster_log2,
          device.prefetching_blocks(threads * rows_per_block)};
}

/// What may follow a team's first sum, in this order.
struct LaterRounds {
  bool sums;  ///< One or two.
  bool max;
};

/// A team that holds its whole row in registers, as kVectors vectors of kSize elements per thread.
/// A warp holds one run of columns. With kWholeWarps a team has those, so offsets are
/// constants. It can take one sum, and then the later rounds that it was made for.
template <int kSize, int kVectors, bool kWholeWarps>
class ResidentTeam {
 public:
  TK_DEVICE ResidentTeam(const RowPlan& plan, int rows, int width, LaterRounds later)
      : plan_(plan),
        rank_(blockIdx.x & (plan.cluster() - 1)),
        row_((blockIdx.x >> plan.cluster_log2) * blockDim.y + threadIdx.y),
        width_(row_ < rows ? width : 0) {
#if __CUDA_ARCH__ >= 900
    if (plan.cluster_log2 == 0) return;
    if (threadIdx.x == 0) {
      const int bytes = plan.warps_per_row() * sizeof(float);
      mailbox(0).open(bytes * kVectors);
      if (later.sums) mailbox(1).open(bytes * kVectors), mailbox(2).open(bytes * kVectors);
      if (later.max) mailbox(kMaxRound).open(bytes);
    }
    __syncwarp();
    cluster_arrive();
#endif
  }

  TK_DEVICE int row() const { return row_; }
  TK_DEVICE bool prefetches() const { return blockIdx.x < plan_.prefetching_blocks; }
  TK_DEVICE int column(int k) const {
    return (warp() * kVectors * kWarpSize + k * lanes() + lane()) * kSize;
  }
  TK_DEVICE bool holds(int k) const { return column(k) < width_; }
  TK_DEVICE bool leads() const { return column(0) == 0 && width_ > 0; }

  /// The columns that this block holds of the row.
  TK_DEVICE int block_first() const { return rank_ * blockDim.x * kVectors * kSize; }
  TK_DEVICE int block_width() const {
    return ::max(min(width_ - block_first(), int(blockDim.x * kVectors * kSize)), 0);
  }
  /// A barrier for the team's threads in this block.
  TK_DEVICE static void sync() { blockDim.x > kWarpSize ? __syncthreads() : __syncwarp(); }

  /// `f(k, column)` for each of this thread's vectors that lies in the row.
  template <class F>
  TK_DEVICE void each(F f) const {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      if (holds(k)) f(k, column(k));
    }
  }

  /// `f(column, holds)` for all of them, as an array.
  template <class F>
  TK_DEVICE auto map_vectors(F f) const {
    Array<decltype(f(0, true)), kVectors> results;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) results[k] = f(column(k), holds(k));
    return results;
  }

  /// The row's sum, from one partial sum per vector.
  TK_DEVICE float sum(const Array<float, kVectors>& partial, int round = 0) const {
    if (blockDim.x <= kWarpSize) return fold(warp_sum(partial, lanes()), Sum{});
#if __CUDA_ARCH__ >= 900
    if (plan_.cluster_log2 > 0 && round == 0) cluster_wait();
#endif
    const float* parts = exchange<kVectors>(round, spread_warp_sums(partial));
    constexpr int kPartsPerSegment = kSegment / (kWarpSize * kSize);
    const int count = plan_.warps_per_row() * kVectors;
    const auto part = [&](int i) { return i < count ? parts[i] : 0; };
    const auto segment = [&](int i) {
      return kPartsPerSegment == 2 ? part(2 * i) + part(2 * i + 1) : part(i);
    };
    float slot = segment(lane());
#pragma unroll 1
    for (int first = kWarpSize; first * kPartsPerSegment < count; first += kWarpSize)
      slot += segment(first + lane());
    return warp_sum(slot);
  }

  /// The row's maximum of magnitudes.
  TK_DEVICE float max(float partial) const {
    if (blockDim.x <= kWarpSize) return warp_max(partial, lanes());
    const int count = plan_.warps_per_row();
    const float* parts = exchange<1>(kMaxRound, warp_max_magnitude(partial));
    float largest = lane() < count ? parts[lane()] : 0;
#pragma unroll 1
    for (int i = lane() + kWarpSize; i < count; i += kWarpSize) largest = Max{}(largest, parts[i]);
    return warp_max_magnitude(largest);
  }

 private:
  static constexpr int kMaxRound = 3;

  TK_DEVICE int warp() const { return (rank_ * blockDim.x + threadIdx.x) / kWarpSize; }
  TK_DEVICE static int lane() { return threadIdx.x % kWarpSize; }
  TK_DEVICE static int lanes() { return kWholeWarps ? kWarpSize : min(blockDim.x, kWarpSize); }

#if __CUDA_ARCH__ >= 900
  TK_DEVICE static Mailbox& mailbox(int round) {
    __shared__ Mailbox mailboxes[kMaxRound + 1];
    return mailboxes[round];
  }
#endif

  // Gives every block of the team all warps' N values, in the order of their columns. A lane has
  // value `lane % N`. Every warp has read a round's values before it sends those of the next, so
  // two buffers serve all sums. The maximum may follow any of them, so it has a third.
  template <int N>
  TK_DEVICE const float* exchange(int round, float value) const {
    extern __shared__ float shared_floats[];
    const int buffer = round == kMaxRound ? 2 : round % 2;
    float* parts = shared_floats + buffer * plan_.warps_per_row() * kVectors;
    float* mine = parts + warp() * N + lane() % N;
#if __CUDA_ARCH__ >= 900
    if (plan_.cluster_log2 > 0) {
      if (lane() / N < plan_.cluster()) mailbox(round).send(lane() / N, mine, value);
      mailbox(round).wait();
      return parts;
    }
#endif
    if (lane() < N) *mine = value;
    __syncthreads();
    return parts;
  }

  const RowPlan plan_;
  int rank_, row_, width_;
};

/// A team that walks a row of any width, in vectors of 8 elements. Its thread count is a power of
/// two.
class WalkingTeam {
 public:
  static constexpr int kSize = 8;

  static LaunchShape shape(int64_t rows, int64_t width) {
    // Half a block of the largest size leaves each thread the registers for strided access.
    const int64_t vectors = std::clamp<int64_t>(ceil_div<int64_t>(width, kSize), 1, kMaxThreads);
    const int threads = std::bit_ceil<unsigned>(vectors);
    const int rows_per_block = threads <= kWarpSize ? 128 / threads : 1;
    return {ceil_div<int64_t>(rows, rows_per_block), threads, rows_per_block};
  }
  static constexpr int kMaxThreads = kMaxBlockThreads / 2;

  TK_DEVICE WalkingTeam(int64_t rows, int64_t width, int block = blockIdx.x)
      : row_(int64_t(block) * blockDim.y + threadIdx.y), width_(width), is_live_(row_ < rows) {}

  TK_DEVICE int64_t row() const { return row_; }
  TK_DEVICE static bool writes() { return true; }  ///< Unlike a SplitTeam, in its one launch.
  TK_DEVICE bool leads() const { return is_live_ && threadIdx.x == 0; }

  /// `f(column, inside)` for this thread's vectors. All threads make the same number of calls, so
  /// `f` may shuffle.
  template <class F>
  TK_DEVICE void each(F f) const {
#pragma unroll 1
    for (int64_t start = 0; start < width_; start += blockDim.x * kSize) {
      const int64_t column = start + threadIdx.x * kSize;
      f(column, is_live_ && column < width_);
    }
  }

  /// The row's sum of `partial(column)`.
  template <class F>
  TK_DEVICE float sum(F partial) const {
    __shared__ float slots[kWarpSize];
    const bool is_block = blockDim.x > kWarpSize;
    if (is_block) {
      __syncthreads();  // An earlier sum may still be read.
      if (threadIdx.x < kWarpSize) slots[threadIdx.x] = 0;
      __syncthreads();
    }
    float segment = 0;
    each([&](int64_t column, bool inside) {
      segment = warp_sum(inside ? partial(column) : 0.0f, blockDim.x);
      // The warp count divides 32, so each slot belongs to one warp.
      if (is_block && lane_index() == 0) slots[column / kSegment % kWarpSize] += segment;
    });
    if (!is_block) return segment;
    __syncthreads();
    return warp_sum(slots[lane_index()]);
  }

  /// The row's maximum of the magnitudes `partial(column)`.
  template <class F>
  TK_DEVICE float max(F partial) const {
    float largest = 0;
    each([&](int64_t column, bool inside) {
      if (inside) largest = Max{}(largest, partial(column));
    });
    return blockDim.x > kWarpSize ? block_max(largest) : warp_max(largest, blockDim.x);
  }

 private:
  int64_t row_, width_;
  bool is_live_;
};

}  // namespace tvm_kernels::cuda
