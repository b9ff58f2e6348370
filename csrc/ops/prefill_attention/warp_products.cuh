// A warp's two products of attention: with `mma.sync` for 16-bit types, and by hand for float32.
#pragma once

#include <tvm_kernels/device/shared_tile.cuh>
#include <tvm_kernels/device/tile.cuh>

namespace tvm_kernels::cuda {

using namespace device;

/// `sums += a * transpose(b)`, for the rows of `a` from `first_row`, a multiple of 16.
template <int M, int N, class T, int kRows, int kTerms>
TK_DEVICE void add_row_products(Tile<M, N>& sums, const SharedTile<T, kRows, kTerms>& a,
                                int first_row, const SharedTile<T, 8 * N, kTerms>& b) {
  const int lane = lane_index();
  if constexpr (kSame<T, float>) {
#pragma unroll 2
    for (int k = 0; k < kTerms; k += 4) {
      Array<Array<float, 4>, 2 * M> left;
#pragma unroll
      for (int i = 0; i < 2 * M; ++i)
        left[i] = load_shared<float, 4>(a.address(first_row + sums.row(i), k));
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) {
        const auto right = load_shared<float, 4>(b.address(sums.column(j), k));
#pragma unroll
        for (int i = 0; i < 8 * M; ++i)
          sums.at(i / 4, j) = fmaf(left[i / 4][i % 4], right[i % 4], sums.at(i / 4, j));
      }
    }
  } else {
    const uint32 a_start = a.address(first_row + lane % 16, lane / 16 * 8);
    const uint32 b_start = b.address(lane / 16 * 8 + lane % 8, lane & 8);
#pragma unroll
    for (int k = 0; k < kTerms; k += 16) {
      Array<FragmentA, M> left;
#pragma unroll
      for (int m = 0; m < M; ++m) left[m] = load_matrices<4>(a.moved(a_start, 16 * m, k));
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        const auto right =
            bit_cast<Array<FragmentB, 2>>(load_matrices<4>(b.moved(b_start, 8 * n, k)));
#pragma unroll
        for (int i = 0; i < 2 * M; ++i)
          mma<T>(sums.fragments[i / 2][n + i % 2], left[i / 2], right[i % 2]);
      }
    }
  }
}

/// `sums += a * b`, with `a` rounded to T.
template <int M, int N, int K, class T>
TK_DEVICE void add_products(Tile<M, N>& sums, const Tile<M, K>& a,
                            const SharedTile<T, 8 * K, 8 * N>& b) {
  const int lane = lane_index();
  if constexpr (kSame<T, float>) {
    // Each lane of a quad has some of its rows' terms, and lends them in turn.
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
      for (int k = 0; k < 2 * K; ++k) {
        Array<float, 2 * M> left;
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) left[i] = __shfl_sync(kAllLanes, a.at(i, k), owner, 4);
        const uint32 start = b.address(8 * (k / 2) + 2 * owner + k % 2, sums.column(0));
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const auto right = load_shared<float, 2>(b.moved(start, 0, 8 * n));
#pragma unroll
          for (int i = 0; i < 4 * M; ++i) {
            float& sum = sums.at(i / 2, 2 * n + i % 2);
            sum = fmaf(left[i / 2], right[i % 2], sum);
          }
        }
      }
    }
  } else {
    Array<Array<FragmentA, K / 2>, M> left;
#pragma unroll
    for (int m = 0; m < M; ++m) left[m] = as_left_factor<T>(a, m);
    const uint32 start = b.address(lane % 16, lane / 16 * 8);
#pragma unroll
    for (int k = 0; k < K / 2; ++k) {
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        const auto right =
            bit_cast<Array<FragmentB, 2>>(load_matrices<4, true>(b.moved(start, 16 * k, 8 * n)));
#pragma unroll
        for (int i = 0; i < 2 * M; ++i)
          mma<T>(sums.fragments[i / 2][n + i % 2], left[i / 2][k], right[i % 2]);
      }
    }
  }
}

}  // namespace tvm_kernels::cuda
