// What a warp does with its rows of a work between the two products, and after the last. Both GPU
// kernels hold them as Tiles. A row's bits depend on no other row.
#pragma once

#include "ops/prefill_attention/logits.cuh"

namespace tvm_kernels::cuda {

TK_DEVICE void join_sink(RowResult& result, const PrefillParams& p, int head) {
  if (p.sinks) result.join_sink(load_float(p.sinks.address(head), p.sinks.dtype));
}

/// The softmax of 16 * M rows from `first_row` of a work, as its tiles of keys come.
template <int M>
class QueryRows {
 public:
  using PerRow = Array<float, 2 * M>;

  /// Of the keys so far, in the units of a tile's elements.
  struct Totals {
    PerRow top = filled<PerRow>(-INFINITY);  ///< At most a little below the largest.
    /// What `weigh_by_trial` adds to scaled logits. NaN where a top is absent or huge.
    PerRow offset;
    PerRow sum{};  ///< Over this lane's columns.
  };

  TK_DEVICE QueryRows(const PrefillParams& p, const Tiling& tiling, const LogitPlan& logits,
                      int first_row)
      : p_(p), tiling_(tiling), logits_(logits), first_row_(first_row) {}

  /// Turns logits into the weights of the values, and corrects the `sums` of earlier ones, if
  /// there are any. A row's top rises only where a weight would pass 2^slack, which saves nearly
  /// all corrections.
  template <int N, int K>
  TK_DEVICE void weigh(Tile<M, N>& tile, Totals& totals, Tile<M, K>& sums, bool has_sums = true,
                       const PerRow& slack = filled<PerRow>(8)) const {
    const float factor = logits_.unit * kLog2E;
    PerRow tops, offsets = totals.top * -factor;
    tile.each([&](float v, int i, int j) { tops[i] = j ? Max{}(tops[i], v) : v; });
    const auto fall = [&](int i) { return (totals.top[i] - tops[i]) * factor; };
    bool is_settled = has_sums;
    each_row<M>([&](int i) { is_settled &= !(fall(i) < -slack[i]) & !is_huge(offsets[i]); });
    if (!__all_sync(kAllLanes, is_settled)) {
      tops = warp_max(tops, 4);
      PerRow correction;
      bool has_huge = false;
      each_row<M>([&](int i) {
        const bool grows = fall(i) < -slack[i];
        correction[i] = grows ? fast_exp2(fall(i)) : 1;
        totals.top[i] = grows ? tops[i] : totals.top[i];
        offsets[i] = totals.top[i] == -INFINITY ? 0 : totals.top[i] * -factor;
        has_huge |= is_huge(offsets[i]);
      });
      if (__builtin_expect(__any_sync(kAllLanes, has_huge), 0)) {
        tile.each([&](float& v, int i, int) { v -= is_huge(offsets[i]) ? totals.top[i] : 0; });
        offsets = map(offsets, [](float offset) { return is_huge(offset) ? 0 : offset; });
      }
      if (has_sums) scale_rows(sums, correction);
      totals.sum *= correction;
    }
    totals.sum += exponentiate(tile, offsets);
  }

  /// The same, as a left factor, for a kernel with the registers to keep the logits meanwhile. It
  /// first tries the tops so far, and looks for a maximum only where the weights come out large.
  template <class T, int N, int K>
  TK_DEVICE Array<FragmentA, N / 2> weigh_by_trial(Tile<M, N>& tile, Totals& totals,
                                                   Tile<M, K>& sums, bool has_sums) const {
    const auto is_small = [](float sum) { return sum <= 4096; };  // Well within float16.
    PerRow added = filled<PerRow>(NAN);
    if (has_sums) {
      Tile<M, N> trial = tile;
      added = exponentiate(trial, totals.offset);
      const auto weights = as_left_factor<T>(trial);
      if (__builtin_expect(__all_sync(kAllLanes, is_small(fold(added, Max{}))), 1)) {
        totals.sum += added;
        return weights;
      }
      added = warp_max(added, 4);
    }
    weigh(tile, totals, sums, has_sums,
          map(added, [&](float sum) { return is_small(sum) ? INFINITY : 0; }));
    totals.offset =
        map(totals.top * -(logits_.unit * kLog2E), [](float v) { return is_huge(v) ? NAN : v; });
    return as_left_factor<T>(tile);
  }

  /// Stores the results of the columns from `first_column`, and the lse with the first of them.
  /// With kIsAligned, a row's start is aligned to 16 bytes and its elements are contiguous.
  template <class T, bool kIsAligned, int N>
  TK_DEVICE void store(const Tile<M, N>& sums, const Work& work, const Totals& totals,
                       int first_column = 0) const {
    const PerRow total = warp_sum(totals.sum, 4);
    const float of_nothing = work.is_valid ? 0 : NAN;
    PerRow factors = map(total, [&](float sum) {
      return sum == 0 ? of_nothing : fast_reciprocal(sum) * work.value_scale;
    });
    const auto place_of = [&](int i) { return RowPlace(tiling_, work, first_row_ + sums.row(i)); };
    const auto width_of = [&](int i) {
      return place_of(i).token < work.tokens ? p_.value_size - first_column : 0;
    };
    const auto lse_of = [&](int i) {
      return total[i] == 0 ? of_nothing - INFINITY
                           : fmaf(__log2f(total[i]), kLn2, totals.top[i] * logits_.unit);
    };
    const int quad_lane = lane_index() % 4;
    const auto stores_lse = [&](int i) {
      return width_of(i) > 0 && quad_lane == 0 && first_column == 0;
    };

    if (__builtin_expect(work.first_partial >= 0, 0)) {
      each_row<M>([&](int i) {
        const RowPlace place = place_of(i);
        float* row = p_.partial_row(work.first_partial + (work.query + place.token) * p_.q_heads +
                                    place.head);
        if (stores_lse(i)) row[p_.value_size] = lse_of(i);
        store_floats(sums, i, factors[i], row + first_column, width_of(i));
      });
      return;
    }
    if (p_.lse || p_.sinks) {
      each_row<M>([&](int i) {
        RowResult result{factors[i], lse_of(i)};
        join_sink(result, p_, place_of(i).head);
        factors[i] = result.factor;
        if (p_.lse && stores_lse(i)) store_float(place_of(i).in(p_.lse, work), 0, result.lse);
      });
    }
    each_row<M>([&](int i) {
      const RowPlace place = place_of(i);
      const int width = width_of(i);
      const Row row{work.out + uint32(place.token) * p_.out.token_stride +
                        uint32(place.head - work.head) * p_.out.head_stride,
                    p_.out.step};
      if constexpr (kIsAligned) {
        uint32* own = reinterpret_cast<uint32*>(row.data) + first_column / 2 + 4 * quad_lane;
#pragma unroll
        for (int block = 0; block < N; block += 4) {
          Raw pairs;
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            const Array<float, 2> pair{
                {sums.at(i, 2 * (block + k)), sums.at(i, 2 * (block + k) + 1)}};
            pairs[k] = bit_cast<uint32>(cast<T>(pair * factors[i]));
          }
          pairs = transpose_in_quad(pairs);
          if (8 * (block + quad_lane) < width) device::store(own + 4 * block, pairs);
        }
      } else {
#pragma unroll
        for (int j = 0; j < 2 * N; ++j) {
          if (sums.column(j) < width)
            *reinterpret_cast<T*>(row.address(first_column + sums.column(j))) =
                cast<T>(sums.at(i, j) * factors[i]);
        }
      }
    });
  }

 private:
  // The rounding of such an offset would show in the weights.
  TK_DEVICE static bool is_huge(float offset) { return fabsf(offset) > 1024; }

  // Returns this lane's sums.
  template <int N>
  TK_DEVICE PerRow exponentiate(Tile<M, N>& tile, const PerRow& offsets) const {
    const float factor = logits_.unit * kLog2E;
    PerRow sums;
    tile.each([&](float& v, int i, int j) {
      v = fast_exp2(fmaf(v, factor, offsets[i]));
      sums[i] = j ? sums[i] + v : v;
    });
    return sums;
  }

  template <int N>
  TK_DEVICE static void store_floats(const Tile<M, N>& sums, int i, float factor, float* row,
                                     int width) {
    float* own = row + sums.column(0);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const auto pair = Array<float, 2>{{sums.at(i, 2 * n), sums.at(i, 2 * n + 1)}} * factor;
      if (8 * n < width) device::store(own + 8 * n, pair);
    }
  }

  const PrefillParams& p_;
  const Tiling& tiling_;
  const LogitPlan& logits_;
  const int first_row_;
};

}  // namespace tvm_kernels::cuda
