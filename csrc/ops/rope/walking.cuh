// The kernel for any strides and sizes. A team takes the heads that are normalised together. It
// reads them once for their sum, and again to rotate them, two vectors per thread at a time.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/row_team.cuh"
#include "ops/rope/steps.cuh"

namespace tvm_kernels::cuda {

struct WalkingStream {
  int first_block;
  int team_heads;
  float inverse_width;
};

struct WalkingPlan {
  WalkingStream streams[RopeParams::kMaxStreams];
  Divisor head_size;
};

/// The units of a head are its vectors of pairs, and then the channels that pass through.
TK_DEVICE void run_unit(const RopeParams& p, const HeadStream& stream, const RowIndex& at, int head,
                        int unit, float inv_rms) {
  constexpr int kSize = Strided::kSize;
  const int pairs = stream.pairs, pair = unit * kSize;
  const bool rotates = pair < pairs, has_halves = rotates && !p.interleaved;
  const int first = !rotates     ? 2 * (pairs + pair - round_up(pairs, kSize))
                    : has_halves ? pair
                                 : 2 * pair;
  const int columns[] = {first, first + (has_halves ? pairs : kSize)};
  const Strided last{rotates ? 2 * pairs : p.tokens.width},
      access[] = {has_halves ? Strided{pairs} : last, last};
  const int64_t position = p.positions ? read_index(p.positions[at], 0) : 0;
  const bool appends = stream.target != HeadStream::kArray;
  const int64_t slot = appends ? read_index(p.slots[at], 0) : 0;
  if (appends && !p.has_slot(slot)) return;

  const auto load = [&](const Row& row) -> Array<Strided::Floats, 2> {
    return {{access[0].load(row, columns[0]), access[1].load(row, columns[1])}};
  };
  auto v = load(stream.x.head(at, head));
  if (stream.norm_weight)
    v = normalize(p, last, v, inv_rms, load(stream.weights_of(head)), stream.x.dtype);
  if (p.is_lost(stream, position)) {
    fill(v, NAN);
  } else if (rotates) {
    Angles(Strided{pairs}, p.angles(at, head, position), pair, true).rotate(p, v, stream.x.dtype);
  }
  const Row target = appends ? p.cache_row(stream, slot, head) : p.out.head(at, head);
  store(p, stream, head, v, [&](int k, auto put) { put(access[k], target, columns[k]); });
}

static __global__ void __launch_bounds__(WalkingTeam::kMaxThreads)
    walking_kernel(const __grid_constant__ RopeParams p, const __grid_constant__ WalkingPlan plan) {
  constexpr int kSize = Strided::kSize;
  const int index = stream_of_block(p, plan.streams), size = plan.head_size.value;
  const HeadStream& stream = p.streams[index];
  const auto [first_block, heads, inverse_width] = plan.streams[index];
  const int teams_per_token = stream.heads / heads;
  const int64_t teams = p.tokens.count * teams_per_token;
  const WalkingTeam team(teams, heads * size, blockIdx.x - first_block);
  const int first_head = team.row() % teams_per_token;
  const RowIndex at = p.tokens.locate(team.row() / teams_per_token);
  wait_for_previous_kernel();
  release_next_kernel();

  const auto squares = [&, heads = heads](int first) {
    Strided::Floats values{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int head = plan.head_size.divide(first + i);
      if (head < heads)
        values[i] = load_float(
            stream.x.head(at, first_head + head).address(first + i - head * size), stream.x.dtype);
    }
    return sum_of_squares(values);
  };
  const float inv_rms =
      stream.norm_weight ? inverse_rms(team.sum(squares), inverse_width, p.eps) : 0;
  const int units = ceil_div(stream.pairs, kSize) + ceil_div(size - 2 * stream.pairs, 2 * kSize);
  for (int i = threadIdx.x; team.row() < teams && i < heads * units; i += blockDim.x) {
    run_unit(p, stream, at, first_head + i / units, i % units, inv_rms);
  }
}

}  // namespace tvm_kernels::cuda
