// The kernel for aligned heads. A head is a row of chunks, and a thread holds the same vector of
// both halves of one chunk. A half is as long as the distance between partners, or for interleaved
// pairs one vector. A team takes all heads of a token at once for a norm across them, and otherwise
// a few in turn, which share their angles, weights and slot.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/row_team.cuh"
#include "ops/rope/steps.cuh"

namespace tvm_kernels::cuda {

struct ResidentStream {
  int first_block;
  int teams;
  int team_heads;  ///< Side by side.
  int turns;       ///< Heads in turn.
  Divisor teams_per_token, head_threads, half_vectors;
  float inverse_width;
};

struct ResidentPlan {
  ResidentStream streams[RopeParams::kMaxStreams];
  int prefetching_blocks;
  int tokens_ahead;  ///< As `rows_ahead` of a RowPlan.
};

/// Wider rows would leave the summation order of row_team.cuh.
constexpr int kMaxNormWidth = kWarpSize * kSegment;

template <class Access>
class HeadPart {
 public:
  TK_DEVICE HeadPart(const RopeParams& p, const HeadStream& stream, const ResidentStream& plan)
      : p_(p), stream_(stream), plan_(plan) {
    const int team = (blockIdx.x - plan.first_block) * blockDim.y + threadIdx.y;
    const int token = plan.teams_per_token.divide(team), beside = plan.head_threads.divide(threadIdx.x);
    const int unit = threadIdx.x - beside * plan.head_threads.value, half = plan.half_vectors.value;
    const int first = (unit + plan.half_vectors.divide(unit) * half) * kSize;
    is_live_ = team < plan.teams && beside < plan.team_heads && first < p.tokens.width;
    at_ = p.tokens.locate_compact(token);
    head_ = (team - token * plan.teams_per_token.value) * plan.turns + beside;
    pair_ = unit * kSize;
    columns_ = {{first, first + half * kSize}};
    x_ = stream.x.head(at_, head_);
  }

  /// The heads of this team, in the token that lies `tokens` ahead.
  TK_DEVICE void prefetch(int tokens) const {
    if (tokens > 0 && at_.at[0] + tokens >= p_.tokens.extent[0]) return;
    const char* head = x_.data + tokens * stream_.x.stride[0];
#pragma unroll 1
    for (int turn = 0; turn < plan_.turns; ++turn, head += stream_.x.head_stride) {
      each([&](int, int column) { prefetch_l2(head + column * int(x_.step)); });
    }
  }

  TK_DEVICE void prefetch_operands() const {
    if (!is_live_) return;
    if (stream_.norm_weight && at_.at[0] == 0) each([&](int, int column) { prefetch_l2(weights().address(column)); });
    if (head_ > 0) return;
    if (p_.positions) prefetch_l2(p_.positions[at_].data);
    if (p_.slots) prefetch_l2(p_.slots[at_].data);
    if (rotates() && !p_.positions) {
      const auto [cos, sin] = p_.angles(at_, head_, 0);
      prefetch_l2(cos.address(pair_)), prefetch_l2(sin.address(pair_));
    }
  }

  TK_DEVICE void run(int tokens_ahead) {
    Array<Raw, 2> raw = fetch();
    const bool appends = stream_.target != HeadStream::kArray;
    const int64_t position = is_live_ && p_.positions ? read_index(p_.positions[at_], 0) : 0;
    const int64_t slot = is_live_ && appends ? read_index(p_.slots[at_], 0) : 0;
    const Array<Operand<Access>, 2> weight{{{access, weights(), columns_[0], holds(0)}, {access, weights(), columns_[1], holds(1)}}};
    if (tokens_ahead > 0) prefetch(tokens_ahead);
    const bool is_lost = p_.positions && stream_.pairs > 0 && !p_.has_position(position);
    const Angles<Access> angles(access, p_.angles(at_, head_, position), pair_, is_live_ && rotates() && !is_lost);
    Row target = appends ? p_.cache_row(stream_, slot, head_) : p_.out.head(at_, head_);
    const bool is_stored = !appends || p_.has_slot(slot);

#pragma unroll 1
    for (int turn = 1;; ++turn) {
      Array<Floats, 2> v = map(raw, [&](const Raw& bits) { return access.widen(bits, x_.dtype); });
      x_.data += stream_.x.head_stride;
      if (turn < plan_.turns) raw = fetch();
      if (stream_.norm_weight) {
        const float inv_rms = inverse_rms(team_sum({{sum_of_squares(v[0]), sum_of_squares(v[1])}}), plan_.inverse_width, p_.eps);
        each([&](int k, int column) {
          v[k] = normalize(p_, access, v[k], inv_rms, weight[k].get(access, weights(), column), x_.dtype);
        });
      }
      if (rotates()) angles.rotate(p_, v, x_.dtype);
      if (is_lost) fill(v, NAN);
      if (is_stored) each([&](int k, int column) { store(p_, stream_, access, target, head_, column, v[k]); });
      if (turn == plan_.turns) return;
      target.data += appends ? p_.cache_of(stream_).head_stride : p_.out.head_stride;
      ++head_;
    }
  }

 private:
  static constexpr int kSize = Access::kSize;
  using Floats = typename Access::Floats;

  TK_DEVICE bool rotates() const { return pair_ < stream_.pairs; }
  TK_DEVICE bool holds(int k) const { return is_live_ && columns_[k] < int(p_.tokens.width); }
  TK_DEVICE Row weights() const { return norm_weights(p_, stream_, head_); }
  TK_DEVICE Array<Raw, 2> fetch() const {
    return {{access.fetch(x_, columns_[0], holds(0)), access.fetch(x_, columns_[1], holds(1))}};
  }

  template <class F>
  TK_DEVICE void each(F f) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (holds(k)) f(k, columns_[k]);
    }
  }

  // A tree over the vectors in the order of their columns: each half, its chunk, and then chunks.
  TK_DEVICE float team_sum(const Array<float, 2>& halves) const {
    const int half = plan_.half_vectors.value;
    float sum = fold(warp_sum(halves, half), Sum{});
#pragma unroll 1
    for (int step = half; step < min(blockDim.x, kWarpSize); step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    if (blockDim.x <= kWarpSize) return sum;
    __shared__ float warps[kWarpSize];
    if (lane_index() == 0) warps[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    return warp_sum(lane_index() < blockDim.x / kWarpSize ? warps[lane_index()] : 0.0f);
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

/// A team that is a whole block takes one turn.
template <class Access>
__global__ void __launch_bounds__(kMaxNormWidth / (2 * Access::kSize))
    resident_kernel(const __grid_constant__ RopeParams p, const __grid_constant__ ResidentPlan plan) {
  const int index = stream_of_block(p, plan.streams);
  HeadPart<Access> part(p, p.streams[index], plan.streams[index]);
  if (blockIdx.x < plan.prefetching_blocks) part.prefetch(0), part.prefetch_operands();
  wait_for_previous_kernel();
  release_next_kernel();
  part.run(plan.tokens_ahead);
}

}  // namespace tvm_kernels::cuda
