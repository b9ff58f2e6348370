// The sum of a row in the order of row_team.cuh, for threads that hold its vectors in any
// arrangement.
#pragma once

#include "cuda/row_team.cuh"

namespace tvm_kernels::cuda {

/// One partial sum for each of a row's `count` vectors of kSize elements, in shared memory.
template <int kSize>
class PartSums {
 public:
  /// The room for one row. Segments, and rows, start on different banks.
  TK_INLINE static int floats(int count) { return (place(count - 1) + 4) & -4 | 4; }
  /// How many lanes `total` needs.
  static int lanes(int count) {
    return std::min<int>(std::bit_ceil<unsigned>(ceil_div(count, kPerSegment)), kWarpSize);
  }

  /// The row `row` of those at `base`, which is aligned to 16 bytes.
  TK_DEVICE PartSums(float* base, int count, int row = 0)
      : parts_(base + row * floats(count)), count_(count) {}

  /// Sets the part of `vector` in this row, and in N - 1 more that are `apart` rows apart.
  template <int N>
  TK_DEVICE void set(int vector, const Array<float, N>& parts, int apart = 0) const {
    const auto put = [&](float* target, const Array<float, N>& values) {
#pragma unroll
      for (int i = 0; i < N; ++i) target[i * apart * floats(count_)] = values[i];
    };
    float* target = parts_ + place(vector);
    put(target, parts);
    if (vector + 1 < count_) return;
    TK_NO_UNROLL
    while (++vector % 4 != 0) put(++target, {});
  }

  /// After a barrier, whole warps call this in runs of `lanes`. Each run gets its row's sum.
  TK_DEVICE float total(int lanes) const {
    float slot = 0;
    TK_NO_UNROLL
    for (int first = (lane_index() & (lanes - 1)) * kPerSegment; first < count_;
         first += lanes * kPerSegment)
      slot += tree<kPerSegment>(parts_ + place(first), count_ - first);
    return warp_sum(slot, lanes);
  }

 private:
  static constexpr int kPerSegment = kSegment / kSize;

  TK_INLINE static int place(int vector) { return vector + unsigned(vector) / kPerSegment * 4; }

  template <int N>
  TK_DEVICE static float tree(const float* parts, int left) {
    if constexpr (N == 4) {
      return fold(*reinterpret_cast<const Array<float, 4>*>(parts), Sum{});
    } else {
      const float early = tree<N / 2>(parts, left);
      return left > N / 2 ? early + tree<N / 2>(parts + N / 2, left - N / 2) : early;
    }
  }

  float* parts_;
  int count_;
};

/// Sums `rows` rows of PartSums at `base` with a block of whole warps, which all call it after
/// their `set`. Then `sums[row]` holds each.
template <int kSize>
TK_DEVICE void sum_rows(float* base, int count, int rows, int lanes, float* sums) {
  __syncthreads();
  TK_NO_UNROLL
  for (int i = threadIdx.x; i < round_up(rows * lanes, kWarpSize); i += blockDim.x) {
    const int row = i >> (__ffs(lanes) - 1);
    const float sum = PartSums<kSize>(base, count, min(row, rows - 1)).total(lanes);
    if (row < rows && (i & (lanes - 1)) == 0) sums[row] = sum;
  }
  __syncthreads();
}

}  // namespace tvm_kernels::cuda
