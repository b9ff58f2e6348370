// The kernel for aligned heads. A head is a row of chunks, and a thread holds the same vector of
// both halves of one chunk. A half is as long as the distance between partners, or for interleaved
// pairs one vector. A team takes its heads in a few turns, which share the set-up and the
// slot, and mostly the angles and weights too. For a norm across heads it has all of a token's, in
// one turn.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/row_team.cuh"
#include "ops/rope/steps.cuh"

namespace tvm_kernels::cuda {

/// Bytes from one of a thread's heads to another.
struct Distance {
  int64_t x, cos, sin;
};

struct ResidentStream {
  int first_block;
  int teams;
  int team_heads;  ///< Side by side.
  int turns;
  Divisor teams_per_token, head_threads, half_vectors;
  float inverse_width;
  Distance turn, ahead;
  int64_t target_turn;
};

struct ResidentPlan {
  ResidentStream streams[RopeParams::kMaxStreams];
  int prefetching_blocks;
  int tokens_ahead;  ///< As `rows_ahead` of a RowPlan.
};

/// Wider rows would leave the summation order of row_team.cuh.
constexpr int kMaxNormWidth = kWarpSize * kSegment;

/// kNormed is false if no stream has a norm. Large calls are bound by the count of instructions as
/// much as by memory, so every address is found once, and only loads and stores are conditional.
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
    head_ = (team - token * plan.teams_per_token.value) * plan.turns + beside;
    x_ = access.address(stream.x.head(at_, head_), column_);
    const auto [cos, sin] = p.angles(at_, head_, 0);
    cos_ = cos.data + unit * kSize * int(cos.step), sin_ = sin.data + unit * kSize * int(cos.step);
  }

  /// What this thread reads first, or its counterpart in a token further on.
  TK_DEVICE void prefetch(const Distance& distance) const {
    const bool has_angles = rotates_ && !p_.positions;
    Distance to = distance;
#pragma unroll 1
    for (int turn = 0; turn < plan_.turns; ++turn) {
      if (holds_[0]) prefetch_l2(x_ + to.x);
      if (holds_[1]) prefetch_l2(access.address(x_at(to.x), gap_));
      to.x += plan_.turn.x;
      if (!has_angles || (plan_.turn.cos == 0 && (turn > 0 || head_ > 0))) continue;
      prefetch_l2(cos_ + to.cos), prefetch_l2(sin_ + to.sin);
      to.cos += plan_.turn.cos, to.sin += plan_.turn.sin;
    }
  }

  TK_DEVICE void prefetch_operands() const {
    if (!holds_[0]) return;
    if (is_normed() && at_.at[0] == 0) {
      prefetch_l2(weights().data);
      if (holds_[1]) prefetch_l2(weights().address(gap_));
    }
    if (head_ > 0) return;
    if (p_.positions) prefetch_l2(p_.positions[at_].data);
    if (p_.slots) prefetch_l2(p_.slots[at_].data);
  }

  TK_DEVICE void run(int tokens_ahead) {
    Array<Raw, 2> raw = fetch(x_at(0), true), next = fetch(x_at(plan_.turn.x), plan_.turns > 1);
    const bool appends = stream_.target != HeadStream::kArray;
    const int64_t position = read_position();
    const int64_t slot = holds_[0] && appends ? read_index(p_.slots[at_], 0) : 0;
    prefetch_ahead(tokens_ahead);
    __syncwarp();
    const Array<Floats, 2> weight = load_weights();
    const bool is_lost = go_to_position(position);
    Angles<Access> angles = load_angles();
    // These bits are NaN in every dtype.
    if (__builtin_expect(is_lost, 0)) fill(raw, ~0u), fill(next, ~0u);
    Row target = appends ? p_.cache_row(stream_, slot, head_) : p_.out.head(at_, head_);
    const bool is_stored = holds_[0] && (!appends || p_.has_slot(slot));
    const int fetches = is_lost ? 0 : plan_.turns - 1;

#pragma unroll 1
    for (int turn = 1;; ++turn) {
      Array<Floats, 2> v = widen(raw, stream_.x.dtype);
      raw = next;
      x_ += plan_.turn.x;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        if (turn < fetches && holds_[k]) next[k] = access.fetch(x_at(plan_.turn.x), k * gap_);
      }
      if (is_normed()) {
        float sum = sum_in_warp(v);
        if (stream_.norm_heads > 1) sum = sum_warps(sum);
        const float inv_rms = inverse_rms(sum, plan_.inverse_width, p_.eps);
        v = normalize(p_, access, v, inv_rms, weight, stream_.x.dtype);
      }
      if (rotates_) angles.rotate(p_, v, stream_.x.dtype);
      if (is_stored) {
        store(p_, stream_, head_, v, [&](int k, auto put) {
          if (holds_[k]) put(access, target, column_ + k * gap_);
        });
      }
      if (turn == plan_.turns) return;
      target.data += plan_.target_turn;
      go_to_next_turn(angles);
    }
  }

 protected:
  static constexpr int kSize = Access::kSize;
  using Floats = typename Access::Floats;

  TK_DEVICE bool is_normed() const { return kNormed && stream_.norm_weight; }
  TK_DEVICE Row x_at(int64_t offset) const {
    return {x_ + offset, stream_.x.step, stream_.x.dtype};
  }
  TK_DEVICE Row weights() const {
    const Row all = stream_.weights_of(head_);
    return {all.data + column_ * int(all.step), all.step, all.dtype};
  }

  TK_DEVICE void prefetch_ahead(int tokens) const {
    if (tokens == 0 || at_.at[0] + tokens >= p_.tokens.extent[0]) return;
    prefetch(plan_.ahead);
    if (!p_.positions || !rotates_ || head_ > 0) return;
    Row later = p_.positions[at_];
    later.data += tokens * p_.positions.stride[0];
    if (const int64_t position = read_index(later, 0); p_.has_position(position)) {
      prefetch_l2(cos_ + position * p_.cos_position_stride);
      prefetch_l2(sin_ + position * p_.sin_position_stride);
    }
  }
  TK_DEVICE int64_t read_position() const {
    return holds_[0] && p_.positions ? read_index(p_.positions[at_], 0) : 0;
  }
  /// Returns whether the token is lost.
  TK_DEVICE bool go_to_position(int64_t position) {
    if (p_.positions) {
      cos_ += position * p_.cos_position_stride, sin_ += position * p_.sin_position_stride;
    }
    const bool is_lost = p_.is_lost(stream_, position);
    rotates_ &= !is_lost;
    return is_lost;
  }
  TK_DEVICE void go_to_next_turn(Angles<Access>& angles) {
    head_ += plan_.team_heads;
    if (plan_.turn.cos | plan_.turn.sin) {
      cos_ += plan_.turn.cos, sin_ += plan_.turn.sin;
      angles = load_angles();
    }
  }

  TK_DEVICE Array<Raw, 2> fetch(const Row& row, bool wanted) const {
    return {
        {access.fetch(row, 0, wanted && holds_[0]), access.fetch(row, gap_, wanted && holds_[1])}};
  }
  TK_DEVICE Array<Floats, 2> widen(const Array<Raw, 2>& raw, DType dtype) const {
    return map(raw, [&](const Raw& bits) { return access.widen(bits, dtype); });
  }
  TK_DEVICE Array<Floats, 2> load_weights() const {
    if (!is_normed()) return {};
    const Row row = weights();
    if (access.can_fetch(row)) return widen(fetch(row, true), row.dtype);
    const Row wide{row.data, row.step, DType::kFloat32};
    return {{holds_[0] ? access.load(wide, 0) : Floats{},
             holds_[1] ? access.load(wide, gap_) : Floats{}}};
  }
  TK_DEVICE Angles<Access> load_angles() const {
    const Row cos{cos_, p_.cos.step, p_.cos.dtype}, sin{sin_, cos.step, cos.dtype};
    return {access, {cos, sin}, 0, rotates_};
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
    if (lane < plan_.turns) sums[lane * warps + threadIdx.x / kWarpSize] = own;
    __syncthreads();
    return warp_sum(lane < plan_.turns * warps ? sums[lane] : 0.0f);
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
  const int index = stream_of_block(p, plan.streams);
  HeadPart<Access, kNormed> part(p, p.streams[index], plan.streams[index]);
  if (blockIdx.x < plan.prefetching_blocks) part.prefetch({}), part.prefetch_operands();
  wait_for_previous_kernel();
  release_next_kernel();
  part.run(plan.tokens_ahead);
}

}  // namespace tvm_kernels::cuda
