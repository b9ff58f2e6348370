// A team for a few very wide rows, which one block would walk too slowly.
#pragma once

#include "cuda/row_team.cuh"

namespace tvm_kernels::cuda {

/// A WalkingTeam of 32 blocks, one for each slot of the sum. They meet between launches: the same
/// kernel is launched for each reduction, and once more to write. Launch i computes reduction i,
/// reads the earlier ones, and skips the rest. The values pass through a row of the output, where
/// each block has a copy in its ith segment, which no other block overwrites.
class SplitTeam {
 public:
  static constexpr int kSize = WalkingTeam::kSize;
  static constexpr int kBlocks = kWarpSize;
  static constexpr int kThreads = kMaxBlockThreads;

  /// `mail` is the output's row. It is contiguous, no input shares it, and it has a segment per
  /// block and reduction.
  TK_DEVICE SplitTeam(int64_t width, const Row& mail, int launch, int reductions)
      : width_(width), mail_(mail), launch_(launch), writes_(launch == reductions) {}

  TK_DEVICE static int64_t row() { return blockIdx.x / kBlocks; }
  TK_DEVICE bool writes() const { return writes_; }
  TK_DEVICE bool leads() const { return slot() == 0 && threadIdx.x == 0; }

  template <class F>
  TK_DEVICE void each(F f) const {
    const int first =
        (threadIdx.x / kWarpSize * kBlocks + slot()) * kSegment + lane_index() * kSize;
    TK_NO_UNROLL
    for (int64_t start = 0; start < width_; start += kStep)
      f(start + first, start + first < width_);
  }

  template <class F>
  TK_DEVICE float sum(F partial) {
    return reduce(partial, Sum{});
  }
  template <class F>
  TK_DEVICE float max(F partial) {
    return reduce(partial, Max{});
  }

 private:
  static constexpr int kWarps = kThreads / kWarpSize, kStep = kThreads * kSize * kBlocks;

  TK_DEVICE static int slot() { return blockIdx.x % kBlocks; }
  TK_DEVICE float* mail(int block, int reduction) const {
    char* segment = mail_.address((reduction * kBlocks + block) * kSegment);
    return reinterpret_cast<float*>(segment + -uintptr_t(segment) % sizeof(float));
  }

  template <class F, class Op>
  TK_DEVICE float reduce(F partial, Op op) {
    const int reduction = reductions_++;
    if (reduction > launch_) return 0;
    if (reduction < launch_) {
      const float result = warp_reduce(mail(slot(), reduction)[lane_index()], op);
      __syncthreads();  // Results will replace it.
      return result;
    }
    // A slot's segments are added in order, once there is a batch of them.
    constexpr int kBatch = 8;
    __shared__ Array<float, kWarps> segments[kBatch];
    float own = 0;
    each([&](int64_t column, bool inside) {
      const int64_t step = uint64_t(column) / kStep;
      const int index = step % kBatch;
      const float segment = warp_reduce(inside ? partial(column) : 0.0f, op);
      if (lane_index() == 0) segments[index][threadIdx.x / kWarpSize] = segment;
      if (index + 1 < kBatch && (step + 1) * kStep < width_) return;
      __syncthreads();
      TK_NO_UNROLL
      for (int i = 0; i <= index && threadIdx.x < kBlocks; ++i) {
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) own = op(own, segments[i][warp]);
      }
      __syncthreads();
    });
    if (threadIdx.x < kBlocks) mail(threadIdx.x, reduction)[slot()] = own;
    return 0;
  }

  int64_t width_;
  Row mail_;
  int launch_, reductions_ = 0;
  bool writes_;
};

}  // namespace tvm_kernels::cuda
