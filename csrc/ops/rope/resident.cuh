// The kernel for aligned heads. A head is a row of chunks, and a thread holds the same vector of
// both halves of one chunk. A half is as long as the distance between partners, or for interleaved
// pairs one vector. A team takes its heads in one or two turns, which share the set-up and the
// slot, and mostly the angles and weights too. For a norm across heads it has all of a token's.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/row_team.cuh"
#include "ops/rope/steps.cuh"

namespace tvm_kernels::cuda {

struct ResidentStream {
  int first_block;
  int teams;
  int team_heads;  ///< Side by side.
  int turns;
  Divisor teams_per_token, head_threads, half_vectors;
  float inverse_width;
};

struct ResidentPlan {
  ResidentStream streams[RopeParams::kMaxStreams];
  int prefetching_blocks;
  int tokens_ahead;  ///< As `rows_ahead` of a RowPlan.
};

/// The heads of all turns are loaded at once. More would cost registers, and lengthen the grid's
/// tail.
constexpr int kMaxTurns = 2;

/// Wider rows would leave the summation order of row_team.cuh.
constexpr int kMaxNormWidth = kWarpSize * kSegment;

/// kNormed is false if no stream has a norm.
template <class Access, bool kNormed>
class HeadPart {
 public:
  TK_DEVICE HeadPart(const RopeParams& p, const HeadStream& stream, const ResidentStream& plan)
      : p_(p), stream_(stream), plan_(plan) {
    const int team = (blockIdx.x - plan.first_block) * blockDim.y + threadIdx.y;
    const int token = plan.teams_per_token.divide(team),
              beside = plan.head_threads.divide(threadIdx.x);
    const int unit = threadIdx.x - beside * plan.head_threads.value, half = plan.half_vectors.value;
    const int first = (unit + plan.half_vectors.divide(unit) * half) * kSize;
    is_live_ = team < plan.teams && beside < plan.team_heads && first < p.tokens.width;
    at_ = p.tokens.locate_compact(token);
    head_ = (team - token * plan.teams_per_token.value) * plan.turns + beside;
    pair_ = unit * kSize;
    columns_ = {{first, first + half * kSize}};
    x_ = stream.x.head(at_, head_);
  }

  /// What this thread's counterpart reads in the token that lies `tokens` ahead.
  TK_DEVICE void prefetch(int tokens) const {
    if (!is_live_ || (tokens > 0 && at_.at[0] + tokens >= p_.tokens.extent[0])) return;
    const bool has_angles = rotates() && !p_.positions && (head_ == 0 || p_.cos.head_stride);
#pragma unroll 1
    for (int turn = 0; turn < plan_.turns; ++turn) {
      const Row x{x_.data + tokens * stream_.x.stride[0] + turn * turn_stride(), x_.step};
      each([&](int, int column) { prefetch_l2(access.address(x, column)); });
      if (!has_angles) continue;
      const auto [cos, sin] = p_.angles(at_, head_ + turn * plan_.team_heads, 0);
      prefetch_l2(cos.address(pair_) + tokens * p_.cos.stride[0]);
      prefetch_l2(sin.address(pair_) + tokens * p_.sin.stride[0]);
    }
  }

  TK_DEVICE void prefetch_operands() const {
    if (!is_live_) return;
    if (is_normed() && at_.at[0] == 0)
      each([&](int, int column) { prefetch_l2(weights().address(column)); });
    if (head_ > 0) return;
    if (p_.positions) prefetch_l2(p_.positions[at_].data);
    if (p_.slots) prefetch_l2(p_.slots[at_].data);
  }

  TK_DEVICE void run(int tokens_ahead) {
    Array<Raw, 2> raw = fetch(0);
    const Array<Raw, 2> second = fetch(1);
    const bool appends = stream_.target != HeadStream::kArray,
               is_across = kNormed && stream_.norm_heads > 1;
    const int64_t position = is_live_ && p_.positions ? read_index(p_.positions[at_], 0) : 0;
    const int64_t slot = is_live_ && appends ? read_index(p_.slots[at_], 0) : 0;
    const bool is_lost = p_.positions && stream_.pairs > 0 && !p_.has_position(position);
    const bool is_stored = !appends || p_.has_slot(slot);
    Array<Operand<Access>, 2> weight = start_weights();
    if (tokens_ahead > 0) prefetch(tokens_ahead);
    const auto load_angles = [&] {
      return Angles<Access>(access, p_.angles(at_, head_, position), pair_,
                            is_live_ && rotates() && !is_lost);
    };
    Angles<Access> angles = load_angles();
    float inv_rms =
        is_across ? inverse_rms(sum_across_heads(raw, second), plan_.inverse_width, p_.eps) : 0;
    Row target = appends ? p_.cache_row(stream_, slot, head_) : p_.out.head(at_, head_);

#pragma unroll 1
    for (int turn = 1;; ++turn) {
      Array<Floats, 2> v = widen(raw);
      raw = second;
      if (is_normed()) {
        if (!is_across) inv_rms = inverse_rms(sum_in_warp(v), plan_.inverse_width, p_.eps);
        each([&](int k, int column) {
          v[k] = normalize(p_, access, v[k], inv_rms, weight[k].get(access, weights(), column),
                           x_.dtype);
        });
      }
      if (rotates()) angles.rotate(p_, v, x_.dtype);
      if (is_lost) fill(v, NAN);
      if (is_stored)
        each([&](int k, int column) { store(p_, stream_, access, target, head_, column, v[k]); });
      if (turn == plan_.turns) return;
      target.data +=
          plan_.team_heads * (appends ? p_.cache_of(stream_).head_stride : p_.out.head_stride);
      head_ += plan_.team_heads;
      if (is_across) weight = start_weights();
      if (p_.cos.head_stride | p_.sin.head_stride) angles = load_angles();
    }
  }

 private:
  static constexpr int kSize = Access::kSize;
  using Floats = typename Access::Floats;

  TK_DEVICE bool rotates() const { return pair_ < stream_.pairs; }
  TK_DEVICE bool holds(int k) const { return is_live_ && columns_[k] < int(p_.tokens.width); }
  TK_DEVICE Row weights() const { return norm_weights(p_, stream_, head_); }
  TK_DEVICE bool is_normed() const { return kNormed && stream_.norm_weight; }
  TK_DEVICE int64_t turn_stride() const { return plan_.team_heads * stream_.x.head_stride; }

  TK_DEVICE Array<Raw, 2> fetch(int turn) const {
    const Row x{x_.data + turn * turn_stride(), x_.step, x_.dtype};
    const bool is_taken = turn < plan_.turns;
    return {{access.fetch(x, columns_[0], is_taken && holds(0)),
             access.fetch(x, columns_[1], is_taken && holds(1))}};
  }
  TK_DEVICE Array<Floats, 2> widen(const Array<Raw, 2>& raw) const {
    return map(raw, [&](const Raw& bits) { return access.widen(bits, x_.dtype); });
  }
  TK_DEVICE Array<Operand<Access>, 2> start_weights() const {
    if constexpr (!kNormed) return {};
    return {
        {{access, weights(), columns_[0], holds(0)}, {access, weights(), columns_[1], holds(1)}}};
  }

  template <class F>
  TK_DEVICE void each(F f) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (holds(k)) f(k, columns_[k]);
    }
  }

  // A tree over the vectors in the order of their columns: each half, its chunk, and then chunks.
  TK_DEVICE float sum_in_warp(const Array<Floats, 2>& v) const {
    const int half = plan_.half_vectors.value;
    float sum =
        fold(warp_sum(Array<float, 2>{{sum_of_squares(v[0]), sum_of_squares(v[1])}}, half), Sum{});
#pragma unroll 1
    for (int step = half; step < min(blockDim.x, kWarpSize); step *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum;
  }

  TK_DEVICE float sum_across_heads(const Array<Raw, 2>& first, const Array<Raw, 2>& second) const {
    const float first_sum = sum_in_warp(widen(first));
    if (blockDim.x <= kWarpSize) return first_sum;
    const float second_sum = plan_.turns > 1 ? sum_in_warp(widen(second)) : 0;
    __shared__ float sums[kWarpSize];
    const int warps = blockDim.x / kWarpSize;
    if (lane_index() < plan_.turns)
      sums[lane_index() * warps + threadIdx.x / kWarpSize] = lane_index() ? second_sum : first_sum;
    __syncthreads();
    return warp_sum(lane_index() < plan_.turns * warps ? sums[lane_index()] : 0.0f);
  }

  const RopeParams& p_;
  const HeadStream& stream_;
  const ResidentStream& plan_;
  const Access access{};
  CompactIndex at_;
  Row x_;
  int head_, pair_;
  Array<int, 2> columns_;
  bool is_live_;
};

template <class Access, bool kNormed>
__global__ void __launch_bounds__(kMaxNormWidth / (2 * Access::kSize))
    resident_kernel(const __grid_constant__ RopeParams p,
                    const __grid_constant__ ResidentPlan plan) {
  const int index = stream_of_block(p, plan.streams);
  HeadPart<Access, kNormed> part(p, p.streams[index], plan.streams[index]);
  if (blockIdx.x < plan.prefetching_blocks) part.prefetch(0), part.prefetch_operands();
  wait_for_previous_kernel();
  release_next_kernel();
  part.run(plan.tokens_ahead);
}

}  // namespace tvm_kernels::cuda
