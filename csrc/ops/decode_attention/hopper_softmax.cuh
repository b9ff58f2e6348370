// The running softmax of a warp's 16 query rows, in the kernel for sm_90a.
#pragma once

#include "attention/results.cuh"
#include "ops/decode_attention/hopper_shared.cuh"

namespace tvm_kernels::cuda {

/// Those of a warp's 16 rows. Lane 4 * r + i has that of row r + 8 * i.
struct RowTargets : RowTarget {
  TK_DEVICE static int lane_of(int row) { return row % 8 * 4 + row / 8; }
  TK_DEVICE char* address_of(int row) const {
    return reinterpret_cast<char*>(__shfl_sync(kAllLanes, uint64(address), lane_of(row)));
  }
};

template <class Shape>
class HopperSoftmax {
 public:
  using Scores = Tile<1, HopperDecodePlan::kKeys / 8>;
  using PerRow = Scores::PerRow;
  using Fragments = Array<FragmentA, HopperDecodePlan::kKeys / 16>;

  /// `units` are what one step of each row's scores is worth.
  TK_DEVICE HopperSoftmax(const HopperWarp<Shape>& warp, const Sequence& sequence,
                          const PerRow& units)
      : w_(warp), s_(sequence), factor_(units * warp.p.logit_factor(warp.head)) {
    const AttentionParams::Span seen = w_.p.seen_by_all(s_);
    seen_by_all_ = {uniform(seen.begin), uniform(seen.end)};
  }

  /// Gives 2^(logit - reference) for a tile. Returns what must multiply the sums of earlier values.
  TK_DEVICE PerRow weigh(Scores& scores, int first_key, bool is_first, Fragments& weights) {
    const SoftCap& cap = w_.p.softcap;
    const bool needs_mask = !seen_by_all_.holds(first_key, HopperDecodePlan::kKeys);
    PerRow sums, correction = filled<PerRow>(1);
    // Most tiles have weights that stay small under the references so far.
    const bool is_usual = !is_first && !needs_mask && !cap &&
                          __all_sync(kAllLanes, exponentiate(scores, factor_, weights, sums));
    if (__builtin_expect(!is_usual, 0)) {
      scores.each([&](float& score, int i, int) { score *= factor_[i]; });
      if (cap) scores.each([&](float& score, int, int) { score = cap.apply(score); });
      if (needs_mask) mask(scores, first_key);
      correction = raise_references(scores);
      exponentiate(scores, filled<PerRow>(1), weights, sums);
    }
    sum_ += sums;
    return correction;
  }

  TK_DEVICE void pass_on(Weights& weights) const {
    weights.sums[threadIdx.x] = sum_;
    if (threadIdx.x % 4 == 0) weights.references[threadIdx.x / 4] = reference_;
  }

  /// In place of `weigh`, for a tile that the other attender weighed.
  TK_DEVICE PerRow take_over(const Weights& weights) {
    const PerRow fall = reference_ - weights.references[threadIdx.x / 4];
    sum_ = weights.sums[threadIdx.x], reference_ = weights.references[threadIdx.x / 4];
    return map(fall, [](float v) { return fast_exp2(v); });
  }

  /// The first attender also stores the lse.
  TK_DEVICE RowTargets finish(const Piece& piece, bool is_invalid) const {
    const auto own = [](const PerRow& values) { return threadIdx.x % 2 ? values[1] : values[0]; };
    const int row = w_.first_row + threadIdx.x % 2 * 8 + threadIdx.x / 4;
    const float total = own(warp_sum(sum_, 4));
    return {RowTarget::of(w_.p, piece, w_.head, row, {total, own(reference_), is_invalid},
                          w_.group == 0 && threadIdx.x % 4 < 2)};
  }

 private:
  static constexpr float kTop = kTopWeightLog2<typename Shape::T>;

  TK_DEVICE void mask(Scores& scores, int first_key) const {
    const AttentionParams& p = w_.p;
    const Sequence& s = s_;
    const int first = first_key + Scores::column(0);
    const auto offset = [](int j) { return 8 * (j / 2) + j % 2; };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int draft = p.draft_of(w_.first_row + Scores::row(i));
      if (draft >= s.drafts) continue;  // Its result is dropped.
      const int window_start = p.window_start(s, draft);
      const int begin = max(s.start, window_start) - first;
      const int end = s.prefix() + (p.draft_mask ? 0 : draft + 1) - first;
      uint32 seen_drafts = 0;
#pragma unroll 1
      for (int j = 15; p.draft_mask && j >= 0 && offset(j) >= end; --j)
        seen_drafts |= p.sees(s, draft, window_start, first + offset(j)) << j;
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        const bool is_seen = (offset(j) >= begin && offset(j) < end) || seen_drafts >> j & 1;
        scores.at(i, j) = is_seen ? scores.at(i, j) : -INFINITY;
      }
    }
  }

  // Returns whether none of this lane's weights is too large.
  TK_DEVICE bool exponentiate(Scores scores, const PerRow& factors, Fragments& weights,
                              PerRow& sums) const {
    scores.each([&](float& score, int i, int j) {
      score = fast_exp2(fmaf(score, factors[i], -reference_[i]));
      sums[i] = j ? sums[i] + score : score;
    });
    weights = as_left_factor<typename Shape::T>(scores);
    return sums[0] + sums[1] <= float(1 << int(kTop));
  }

  TK_DEVICE PerRow raise_references(const Scores& logits) {
    const PerRow tops = row_max(logits);
    PerRow correction;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float raised = fmaxf(reference_[i], tops[i] - (kTop - 8));
      correction[i] = fast_exp2(reference_[i] - raised);
      reference_[i] = raised;
    }
    sum_ *= correction;
    return correction;
  }

  const HopperWarp<Shape>& w_;
  const Sequence& s_;
  const PerRow factor_;
  AttentionParams::Span seen_by_all_;
  PerRow reference_ = filled<PerRow>(-FLT_MAX), sum_{};  // The sum is over this lane's keys.
};

}  // namespace tvm_kernels::cuda
