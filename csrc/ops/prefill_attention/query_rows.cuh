// What a warp does with its rows of a work between the two products, and after the last. Both GPU
// kernels hold them as Tiles. A row's bits depend on no other row.
#pragma once

#include <tvm_kernels/device/math.cuh>
#include <tvm_kernels/device/tile.cuh>

#include "cuda/row_access.cuh"
#include "ops/prefill_attention/work.cuh"

namespace tvm_kernels::cuda {

/// Whether logits are more than scores times a positive number.
inline bool has_special_logits(const PrefillParams& p) {
  return p.mask || p.softcap || p.k_scales.array || !(p.scale * p.k_scales.number >= 1e-30f) ||
         p.scale * p.k_scales.number > 1e30f;
}

/// The token, in its tile, and the query head of a tile's row.
struct RowPlace {
  int token, head;

  TK_DEVICE RowPlace(const Tiling& tiling, const Work& work, int row)
      : token(tiling.heads.divide(row)), head(work.head + row - token * tiling.heads.value) {}

  TK_DEVICE Row in(const TokenRows& array, const Work& work) const {
    return array.at(work.sequence.index, work.sequence.first_query + work.query + token, head);
  }
};

/// Within a few units in the last place, without a branch.
TK_DEVICE float fast_tanh(float x) {
  const float square = x * x;
  const float series =
      fmaf(fmaf(fmaf(square, -0.0517f, 0.13328f), square, -0.333333f) * square, x, x);
  const float ratio = fmaf(-2, fast_reciprocal(fast_exp2(2 * kLog2E * x) + 1), 1);
  return square < 0.04f ? series : ratio;
}

/// The softmax of 16 * M rows from `first_row` of a work, as its tiles of keys come.
template <int M>
class QueryRows {
 public:
  using PerRow = Array<float, 2 * M>;

  /// Of the keys so far, in the units of a tile's elements.
  struct Totals {
    PerRow top = filled<PerRow>(-INFINITY);  ///< At most a little below the largest.
    PerRow sum{};                            ///< Over this lane's columns.
  };

  TK_DEVICE QueryRows(const PrefillParams& p, const Tiling& tiling, int first_row, bool is_special)
      : p_(p), tiling_(tiling), first_row_(first_row), is_special_(is_special) {}

  /// Turns scores into the weights of the values. If it returns true, the sums of earlier values
  /// must be multiplied by `correction`.
  template <int N>
  TK_DEVICE bool weigh(Tile<M, N>& tile, const Work& work, int first_key, Totals& totals,
                       PerRow& correction) const {
    if (is_special_) make_logits(tile, work, first_key);
    if (first_key < work.seen_by_all.begin || first_key + 8 * N > work.seen_by_all.end)
      hide_unseen(tile, work, first_key);

    // A weight may reach 2^8, which saves nearly all corrections.
    const float factor = unit() * kLog2E;
    const PerRow tops = row_max(tile);
    PerRow offsets;
    bool is_corrected = false, has_huge = false;
    each_row([&](int i) {
      const float fall = (totals.top[i] - tops[i]) * factor;
      const bool grows = fall < -8;
      is_corrected |= grows;
      correction[i] = grows ? fast_exp2(fall) : 1;
      totals.top[i] = grows ? tops[i] : totals.top[i];
      offsets[i] = totals.top[i] == -INFINITY ? 0 : -totals.top[i] * factor;
      has_huge |= is_huge(offsets[i]);
    });
    if (__any_sync(kAllLanes, has_huge)) {
      tile.each([&](float& v, int i, int) { v -= is_huge(offsets[i]) ? totals.top[i] : 0; });
      offsets = map(offsets, [](float offset) { return is_huge(offset) ? 0 : offset; });
    }
    totals.sum *= correction;
    tile.each(
        [&](float& v, int i, int) { totals.sum[i] += v = fast_exp2(fmaf(v, factor, offsets[i])); });
    return __any_sync(kAllLanes, is_corrected);
  }

  /// Stores the results of the columns from `first_column`, and the lse with the first of them.
  /// With kIsAligned, a row's start is aligned to 16 bytes and its elements are contiguous.
  template <class T, bool kIsAligned, int N>
  TK_DEVICE void store(const Tile<M, N>& sums, const Work& work, const Totals& totals,
                       int first_column = 0) const {
    const PerRow total = warp_sum(totals.sum, 4);
    const int quad_lane = lane_index() % 4;
    each_row([&](int i) {
      const RowPlace place(tiling_, work, first_row_ + sums.row(i));
      const bool is_live = place.token < work.tokens;
      float share = 0, lse = -INFINITY;
      if (total[i] != 0) {
        share = fast_reciprocal(total[i]) * p_.v_scales.of(work.kv_head);
        lse = fmaf(__log2f(total[i]), kLn2, totals.top[i] * unit());
        if (p_.sinks) {
          const WithSink joined(
              lse, load_float(p_.sinks.address(place.head), p_.sinks.dtype),
              [](float x) { return fast_exp2(x); }, [](float x) { return fast_reciprocal(x); });
          share *= joined.keys_share, lse = joined.lse;
        }
      }
      if (!work.is_valid) share = lse = NAN;
      if (p_.lse && is_live && quad_lane == 0 && first_column == 0)
        store_float(place.in(p_.lse, work), 0, lse);

      const Row row = place.in(p_.out, work);
      const int width = is_live ? p_.value_size - first_column : 0;
      if constexpr (kIsAligned) {
#pragma unroll
        for (int block = 0; block < N; block += 4) {
          Raw pairs;
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            const Array<float, 2> pair{
                {sums.at(i, 2 * (block + k)), sums.at(i, 2 * (block + k) + 1)}};
            pairs[k] = bit_cast<uint32>(cast<T>(pair * share));
          }
          pairs = transpose_in_quad(pairs);
          const int column = 8 * (block + quad_lane);
          if (column < width) Packed<T>::put(row, first_column + column, pairs);
        }
      } else {
#pragma unroll
        for (int j = 0; j < 2 * N; ++j) {
          if (sums.column(j) < width)
            *reinterpret_cast<T*>(row.address(first_column + sums.column(j))) =
                cast<T>(sums.at(i, j) * share);
        }
      }
    });
  }

 private:
  template <class F>
  TK_DEVICE static void each_row(F f) {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) f(i);
  }

  // The natural logit of a tile's element of 1.
  TK_DEVICE float unit() const { return is_special_ ? 1 : p_.scale * p_.k_scales.number; }

  // The rounding of such an offset would show in the weights.
  TK_DEVICE static bool is_huge(float offset) { return fabsf(offset) > 1024; }

  // Word k of lane q of a quad becomes word q of lane k.
  TK_DEVICE static Raw transpose_in_quad(Raw words) {
#pragma unroll
    for (int step = 1; step < 4; step *= 2) {
      const bool is_upper = lane_index() & step;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (k & step) continue;
        const uint32 got = __shfl_xor_sync(kAllLanes, is_upper ? words[k] : words[k + step], step);
        words[k] = is_upper ? got : words[k], words[k + step] = is_upper ? words[k + step] : got;
      }
    }
    return words;
  }

  template <int N>
  TK_DEVICE void hide_unseen(Tile<M, N>& tile, const Work& work, int first_key) const {
    Array<int, 2 * M> begins, ends;  // From this lane's first column.
    each_row([&](int i) {
      const int token = tiling_.heads.divide(first_row_ + tile.row(i));
      const KeySpan seen = p_.seen_by(work.sequence, work.query + token);
      begins[i] = seen.begin - first_key - tile.column(0);
      ends[i] = seen.end - first_key - tile.column(0);
    });
    const auto offset = [](int j) { return 8 * (j / 2) + j % 2; };
    tile.each([&](float& v, int i, int j) { v = offset(j) < ends[i] ? v : -INFINITY; });
    if (first_key >= work.seen_by_all.begin) return;
    tile.each([&](float& v, int i, int j) { v = offset(j) >= begins[i] ? v : -INFINITY; });
  }

  // In natural units, which hold any finite mask.
  template <int N>
  TK_DEVICE void make_logits(Tile<M, N>& tile, const Work& work, int first_key) const {
    const float scale = p_.scale * p_.k_scales.of(work.kv_head);
    tile.each([&](float& v, int, int) { v *= scale; });
    if (p_.softcap) {
      tile.each([&](float& v, int, int) {
        v = p_.softcap.apply(v, [](float x) { return fast_tanh(x); }) * kLn2;
      });
    }
    if (!p_.mask) return;
    const auto add_mask = [&]<class E>(Tag<E>) {
      const auto term_of = [](E entry) {
        return kSame<E, uint8> ? (entry != E{} ? 0 : -INFINITY) : float(entry);
      };
      // A mask of keys alone mostly leaves a tile as it is.
      if ((p_.mask.token_stride | p_.mask.head_stride) == 0) {
        const Row row = p_.mask.at(work.sequence.index, 0, 0);
        bool matters = false;
#pragma unroll
        for (int i = 0; i < 8 * N; i += kWarpSize) {
          const int key = first_key + i + lane_index();
          if (key < work.sequence.keys)
            matters |= term_of(*reinterpret_cast<const E*>(row.address(key))) != 0;
        }
        if (!__any_sync(kAllLanes, matters)) return;
      }
      each_row([&](int i) {
        const RowPlace place(tiling_, work, first_row_ + tile.row(i));
        const int first = first_key + tile.column(0);
        const int count = place.token < work.tokens ? work.sequence.keys - first : 0;
        const char* row = place.in(p_.mask, work).address(first);
#pragma unroll
        for (int j = 0; j < 2 * N; ++j) {
          const int at = 8 * (j / 2) + j % 2;
          const E entry = at < count ? *reinterpret_cast<const E*>(row + at * p_.mask.step) : E{};
          const float term = term_of(entry);
          tile.at(i, j) = term == -INFINITY ? term : tile.at(i, j) + term;
        }
      });
    };
    p_.mask.dtype == DType::kBool ? add_mask(Tag<uint8>{})
                                  : with_float_type(p_.mask.dtype, add_mask);
  }

  const PrefillParams& p_;
  const Tiling& tiling_;
  const int first_row_;
  const bool is_special_;
};

template <int M, int N>
TK_DEVICE void scale_rows(Tile<M, N>& tile, const Array<float, 2 * M>& factors) {
  tile.each([&](float& v, int i, int) { v *= factors[i]; });
}

}  // namespace tvm_kernels::cuda
