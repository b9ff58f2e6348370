// The kernel for small calls with aligned heads, which it starts on soonest. A head is a row of
// chunks, and a thread holds the same vector of both halves of one chunk. A half is as long as the
// distance between partners, or for interleaved pairs one vector. For a norm across heads, a team
// has all of a token's.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/row_team.cuh"
#include "ops/rope/steps.cuh"

namespace tvm_kernels::cuda {

struct ResidentStream {
  int first_block;
  int teams;
  int team_heads;  ///< Side by side.
  Divisor teams_per_token, head_threads, half_vectors;
  float inverse_width;
};

struct ResidentPlan {
  ResidentStream streams[RopeParams::kMaxStreams];
  int prefetching_blocks;
  bool releases_early;
};

/// Wider rows would leave the summation order of row_team.cuh.
constexpr int kMaxNormWidth = kWarpSize * kSegment;

/// kNormed is false if no stream has a norm.
template <class Access, bool kNormed>
class HeadPart {
 public:
  TK_DEVICE HeadPart(const RopeParams& p, const HeadStream& stream, const ResidentStream& plan)
      : p_(p), stream_(stream), plan_(plan) {
    const int team = (blockIdx.x - plan.first_block) * blockDim.y + threadIdx.y;
    const int token = plan.teams_per_token.divide(team);
    const int beside = plan.head_threads.divide(threadIdx.x);
    const int unit = threadIdx.x - beside * plan.head_threads.value;
    gap_ = plan.half_vectors.value * kSize;
    column_ = unit * kSize + plan.half_vectors.divide(unit) * gap_;
    holds_[0] = team < plan.teams && beside < plan.team_heads && column_ < int(p.tokens.width);
    holds_[1] = holds_[0] && column_ + gap_ < int(p.tokens.width);
    rotates_ = holds_[0] && unit * kSize < stream.pairs;
    at_ = p.tokens.locate_compact(token);
    head_ = team - token * plan.teams_per_token.value + beside;
    x_ = access.address(stream.x.head(at_, head_), column_);
    const auto [cos, sin] = p.angles(at_, head_, 0);
    cos_ = cos.data + unit * kSize * int(cos.step), sin_ = sin.data + unit * kSize * int(cos.step);
  }

  TK_DEVICE void prefetch() const {
    if (!holds_[0]) return;
    prefetch_l2(x_);
    if (holds_[1]) prefetch_l2(access.address(x(), gap_));
    if (rotates_ && !p_.positions && (head_ == 0 || p_.cos.head_stride != 0))
      prefetch_l2(cos_), prefetch_l2(sin_);
    if (is_normed() && at_.at[0] == 0) {
      prefetch_l2(weights().data);
      if (holds_[1]) prefetch_l2(weights().address(gap_));
    }
    if (head_ > 0) return;
    if (p_.positions) prefetch_l2(p_.positions[at_].data);
    if (p_.slots) prefetch_l2(p_.slots[at_].data);
  }

  TK_DEVICE void run() const {
    Array<Raw, 2> raw = fetch(x(), true);
    const bool appends = stream_.target != HeadStream::kArray;
    const int64_t position = holds_[0] && p_.positions ? read_index(p_.positions[at_], 0) : 0;
    const int64_t slot = holds_[0] && appends ? read_index(p_.slots[at_], 0) : 0;
    __syncwarp();
    const Weights weights = fetch_weights();
    const bool is_lost = p_.is_lost(stream_, position), rotates = rotates_ && !is_lost;
    const Angles<Access> angles = load_angles(position, rotates);
    // These bits are NaN in every dtype.
    if (__builtin_expect(is_lost, 0)) fill(raw, ~0u);
    const Row target = appends ? p_.cache_row(stream_, slot, head_) : p_.out.head(at_, head_);

    Array<Floats, 2> v = widen(raw, stream_.x.dtype);
    if (is_normed()) {
      float sum = sum_in_warp(v);
      if (stream_.norm_heads > 1) sum = sum_warps(sum);
      const float inv_rms = inverse_rms(sum, plan_.inverse_width, p_.eps);
      v = normalize(p_, access, v, inv_rms, widen(weights), stream_.x.dtype);
    }
    if (rotates) angles.rotate(p_, v, stream_.x.dtype);
    if (!holds_[0] || (appends && !p_.has_slot(slot))) return;
    store(p_, stream_, head_, v, [&](int k, auto put) {
      if (holds_[k]) put(access, target, column_ + k * gap_);
    });
  }

 private:
  static constexpr int kSize = Access::kSize;
  using Floats = typename Access::Floats;
  // Either holds the weights. They are widened late, so that the angles' loads need not wait.
  struct Weights {
    Array<Raw, 2> raw;
    Array<Floats, 2> wide;
  };

  TK_DEVICE bool is_normed() const { return kNormed && stream_.norm_weight; }
  TK_DEVICE Row x() const { return {x_, stream_.x.step, stream_.x.dtype}; }
  TK_DEVICE Row weights() const {
    const Row all = stream_.weights_of(head_);
    return {all.data + column_ * int(all.step), all.step, all.dtype};
  }

  TK_DEVICE Array<Raw, 2> fetch(const Row& row, bool wanted) const {
    return {
        {access.fetch(row, 0, wanted && holds_[0]), access.fetch(row, gap_, wanted && holds_[1])}};
  }
  TK_DEVICE Array<Floats, 2> widen(const Array<Raw, 2>& raw, DType dtype) const {
    return map(raw, [&](const Raw& bits) { return access.widen(bits, dtype); });
  }
  TK_DEVICE Weights fetch_weights() const {
    if (!kNormed) return {};
    const Row row = weights(), wide{row.data, row.step, DType::kFloat32};
    Weights weights{fetch(row, is_normed() && access.can_fetch(row))};
    if (access.can_fetch(row)) return weights;
    if (holds_[0]) weights.wide[0] = access.load(wide, 0);
    if (holds_[1]) weights.wide[1] = access.load(wide, gap_);
    return weights;
  }
  TK_DEVICE Array<Floats, 2> widen(const Weights& weights) const {
    const Row& row = stream_.norm_weight;
    return access.can_fetch(row) ? widen(weights.raw, row.dtype) : weights.wide;
  }
  TK_DEVICE Angles<Access> load_angles(int64_t position, bool wanted) const {
    const Row cos{cos_ + position * p_.cos_position_stride, p_.cos.step, p_.cos.dtype};
    const Row sin{sin_ + position * p_.sin_position_stride, cos.step, cos.dtype};
    return {access, {cos, sin}, 0, wanted};
  }

  // A tree over the vectors in the order of their columns: each half, its chunk, and then chunks.
  TK_DEVICE float sum_in_warp(const Array<Floats, 2>& v) const {
    const int half = plan_.half_vectors.value;
    const Array<float, 2> own{{sum_of_squares(v[0]), sum_of_squares(v[1])}};
    float sum = fold(warp_sum(own, half), Sum{});
#pragma unroll 1
    for (int step = half; step < min(blockDim.x, kWarpSize); step *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, step);
    }
    return sum;
  }

  TK_DEVICE float sum_warps(float own) const {
    if (blockDim.x <= kWarpSize) return own;
    __shared__ float sums[kWarpSize];
    const int warps = blockDim.x / kWarpSize, lane = lane_index();
    if (lane == 0) sums[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    return warp_sum(lane < warps ? sums[lane] : 0.0f);
  }

  const RopeParams& p_;
  const HeadStream& stream_;
  const ResidentStream& plan_;
  const Access access{};
  CompactIndex at_;
  char *x_, *cos_, *sin_;  // At this thread's first vector.
  int head_, column_;
  int gap_;  // Columns from the first vector to the second.
  bool holds_[2], rotates_;
};

template <class Access, bool kNormed>
__global__ void __launch_bounds__(kMaxNormWidth / (2 * Access::kSize))
    resident_kernel(const __grid_constant__ RopeParams p,
                    const __grid_constant__ ResidentPlan plan) {
  if (plan.releases_early) release_next_kernel();
  const int index = stream_of_block(p, plan.streams);
  const HeadPart<Access, kNormed> part(p, p.streams[index], plan.streams[index]);
  if (blockIdx.x < plan.prefetching_blocks) part.prefetch();
  wait_for_previous_kernel();
  release_next_kernel();
  part.run();
}

}  // namespace tvm_kernels::cuda
