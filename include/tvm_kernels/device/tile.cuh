// A warp's float accumulator of 16x8 fragments, with masks and reductions along either axis.
#pragma once

#include "cast.cuh"
#include "mma.cuh"
#include "reduce.cuh"

namespace tvm_kernels::device {

/// 16 * M rows by 8 * N columns. `Tile<M, N> tile{}` is zero.
template <int M, int N>
struct Tile {
  /// A value for each row that a lane has a part of, the same across its quad: see `row`.
  using PerRow = Array<float, 2 * M>;
  /// A value for each column that a lane has a part of: see `column`.
  using PerColumn = Array<float, 2 * N>;

  Array<Array<FragmentC, N>, M> fragments;

  TK_DEVICE static int row(int i) { return 8 * i + lane_index() / 4; }
  TK_DEVICE static int column(int j) { return 8 * (j / 2) + 2 * (lane_index() % 4) + j % 2; }

  /// The element in `row(i)` and `column(j)`.
  TK_DEVICE float& at(int i, int j) { return fragments[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  TK_DEVICE float at(int i, int j) const { return fragments[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  /// `f(at(i, j), i, j)` for each of this lane's elements.
  template <class F>
  TK_DEVICE void each(F f) {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) f(at(i, j), i, j);
    }
  }
};

/// Rows 16 * m on of a tile, rounded to the 16-bit type T, as the left factor of a further product.
template <class T, int M, int N>
TK_DEVICE Array<FragmentA, N / 2> as_left_factor(const Tile<M, N>& tile, int m = 0) {
  return bit_cast<Array<FragmentA, N / 2>>(map(tile.fragments[m], [](const FragmentC& fragment) {
    return bit_cast<Array<uint32, 2>>(cast<T>(fragment));
  }));
}

/// Sets the columns outside [begin, end) to `value`, by default minus infinity.
template <int M, int N>
TK_DEVICE void mask_columns(Tile<M, N>& tile, int begin, int end, float value = Max::identity()) {
  tile.each([&](float& element, int, int j) {
    if (tile.column(j) < begin || tile.column(j) >= end) element = value;
  });
}

template <int M, int N, class Op>
TK_DEVICE Array<float, 2 * M> reduce_rows(Tile<M, N> tile, Op op) {
  Array<float, 2 * M> rows;
  tile.each([&](float element, int i, int j) { rows[i] = j ? op(rows[i], element) : element; });
  return warp_reduce(rows, op, 4);
}

/// Completes a reduction of per-column values over the eight lanes that share each column.
template <int N, class Op>
TK_DEVICE Array<float, N> reduce_across_quads(Array<float, N> columns, Op op) {
#pragma unroll
  for (int step = 4; step < kWarpSize; step *= 2) {
    columns = map(columns, [&](float v) { return op(v, __shfl_xor_sync(kAllLanes, v, step)); });
  }
  return columns;
}

template <int M, int N, class Op>
TK_DEVICE Array<float, 2 * N> reduce_columns(Tile<M, N> tile, Op op) {
  Array<float, 2 * N> columns;
  tile.each([&](float v, int i, int j) { columns[j] = i ? op(columns[j], v) : v; });
  return reduce_across_quads(columns, op);
}

template <int M, int N>
TK_DEVICE Array<float, 2 * M> row_max(const Tile<M, N>& tile) {
  return reduce_rows(tile, Max{});
}

template <int M, int N>
TK_DEVICE Array<float, 2 * M> row_sum(const Tile<M, N>& tile) {
  return reduce_rows(tile, Sum{});
}

template <int M, int N>
TK_DEVICE Array<float, 2 * N> column_max(const Tile<M, N>& tile) {
  return reduce_columns(tile, Max{});
}

template <int M, int N>
TK_DEVICE Array<float, 2 * N> column_sum(const Tile<M, N>& tile) {
  return reduce_columns(tile, Sum{});
}

/// The row sums of 16 * M rows by 32 * K columns of float8_e4m3, by a product with ones.
template <int M, int K>
TK_DEVICE Array<float, 2 * M> float8_row_sum(const Array<Array<FragmentA, K>, M>& packed) {
  Array<float, 2 * M> rows;
#pragma unroll
  for (int m = 0; m < M; ++m) {
    FragmentC sums{};
#pragma unroll
    for (int k = 0; k < K; ++k) {
#if __CUDA_ARCH__ >= 890
      mma<float8_e4m3>(sums, packed[m][k], filled<FragmentB>(0x38383838));
#else
      const auto wide = map(packed[m][k], [](uint32 v) { return widen_operands<float8_e4m3>(v); });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const FragmentA a = map(wide, [&](const Array<uint32, 2>& pairs) { return pairs[half]; });
        mma<float16>(sums, a, filled<FragmentB>(0x3c003c00));
      }
#endif
    }
    rows[2 * m] = sums[0], rows[2 * m + 1] = sums[2];
  }
  return rows;
}

/// From a Tile's PerRow to one row per lane: element i of a lane is row 32 * i + lane. Lanes past
/// the last row get zero.
template <int N>
TK_DEVICE Array<float, (N + 3) / 4> quads_to_lanes(const Array<float, N>& rows) {
  Array<float, (N + 3) / 4> spread{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float value = __shfl_sync(kAllLanes, rows[i], lane_index() % 8 * 4);
    if (lane_index() / 8 == i % 4) spread[i / 4] = value;
  }
  return spread;
}

/// The way back, for the PerRow of N values.
template <int N>
TK_DEVICE Array<float, N> lanes_to_quads(const Array<float, (N + 3) / 4>& spread) {
  Array<float, N> rows;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    rows[i] = __shfl_sync(kAllLanes, spread[i / 4], i % 4 * 8 + lane_index() / 4);
  }
  return rows;
}

}  // namespace tvm_kernels::device
