// The inverse RMS of several rows, whose vectors a block holds in any arrangement. The sums have
// the order of row_team.cuh.
#pragma once

#include <tvm_kernels/device/shared.cuh>

#include "cuda/row_team.cuh"

namespace tvm_kernels::cuda {

/// A plan of shared memory: for each row its result, and the sum of each vector's squares.
struct BlockNorms {
  int rows, vectors;
  int lanes;  ///< That add up a row, each a segment at a time.
  int results_offset, parts_offset, row_bytes;
  float inverse_width;

  /// For rows of `width`, in vectors of `elements`, in the memory from `offset`.
  static BlockNorms of(int rows, int width, int elements, int offset) {
    const int vectors = width / elements;
    return {.rows = rows,
            .vectors = vectors,
            .lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(width, kSegment)), kWarpSize),
            .results_offset = offset,
            .parts_offset = offset + round_up(rows * kBytes, kQuadBytes),
            .row_bytes = round_up(place(vectors - 1) + kBytes, kQuadBytes) | kQuadBytes,
            .inverse_width = float(1.0 / width)};
  }
  int end() const { return parts_offset + rows * row_bytes; }

  /// `base` is the address of the block's shared memory.
  TK_DEVICE void set(uint32 base, int row, int vector, float squares) const {
    store_shared(base + parts_offset + row * row_bytes + place(vector), Array<float, 1>{{squares}});
  }
  TK_DEVICE float get(uint32 base, int row) const {
    return load_shared<float, 1>(base + results_offset + row * kBytes)[0];
  }

  /// All threads call this, between `set` and `get`. Vectors have kSize elements.
  template <int kSize>
  TK_DEVICE void reduce(uint32 base, float eps) const {
    constexpr int kPerSegment = kSegment / kSize;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; (i & -kWarpSize) < rows * lanes; i += blockDim.x) {
      const int row = min(i >> (31 - __clz(lanes)), rows - 1);
      float sum = 0;
#pragma unroll 1
      for (int first = (i & (lanes - 1)) * kPerSegment; first < vectors;
           first += lanes * kPerSegment)
        sum += tree<kPerSegment>(base + parts_offset + row * row_bytes + place(first),
                                 vectors - first);
      if (lanes > 1) sum = warp_sum(sum, lanes);
      const Array<float, 1> result{{inverse_rms(sum, inverse_width, eps)}};
      if (i == row * lanes) store_shared(base + results_offset + row * kBytes, result);
    }
    __syncthreads();
  }

 private:
  static constexpr int kBytes = sizeof(float), kQuadBytes = 4 * kBytes;

  // The gaps, and an odd count of quads in a row, spread the lanes over the banks.
  TK_INLINE static int place(unsigned vector) { return vector * kBytes + vector / 64 * kQuadBytes; }

  // Of N parts, or those that are `left`.
  template <int N>
  TK_DEVICE static float tree(uint32 parts, int left) {
    if constexpr (N == 4) {
      Array<float, N> quad = load_shared<float, N>(parts);
#pragma unroll
      for (int i = 1; i < N; ++i) quad[i] = i < left ? quad[i] : 0;
      return fold(quad, Sum{});
    } else {
      const float early = tree<N / 2>(parts, left);
      return left > N / 2 ? early + tree<N / 2>(parts + N / 2 * kBytes, left - N / 2) : early;
    }
  }
};

}  // namespace tvm_kernels::cuda
