// Attention in float32 throughout, for float32 queries and for values wider than 512: a warp per
// query row, with its lanes along the channels.
#pragma once

#include "attention/page_window.cuh"
#include "attention/results.cuh"

namespace tvm_kernels::cuda {

constexpr int kFloat32Warps = 4, kFloat32Tokens = 32;

/// Eight channels of a key or value; zeros past the head size.
template <bool kIsLatent>
TK_DEVICE Array<float, 8> load_channels(const PagedKv& kv, char* row, int column) {
  if (column >= kv.head_size) return {};
  if (kv.dtype == DType::kFloat32) return Strided{kv.head_size}.load({row, 4, kv.dtype}, column);
  if (kIsLatent && kv.element_size == 2)
    return Strided{kv.head_size}.load({row, 2, kv.dtype}, column);
  const auto bytes = Strided{kv.head_size}.load_bytes({row, 1, kv.dtype}, column);
  return kv.dtype == DType::kInt8 ? cast<float>(bit_cast<Array<int8, 8>>(bytes))
                                  : cast<float>(bit_cast<Array<float8_e4m3, 8>>(bytes));
}

/// Each lane takes the logit of one key of a tile, and then its vectors of the output.
template <bool kIsLatent>
__global__ void __launch_bounds__(kFloat32Warps* kWarpSize)
    float32_kernel(const __grid_constant__ AttentionParams p,
                   const __grid_constant__ SchedulePlan plan, int share_blocks) {
  constexpr int kVectors = kIsLatent ? 3 : 2;
  __shared__ Array<float, 8> queries[kFloat32Warps][kVectors * kWarpSize];
  __shared__ int sums[kFloat32Warps * kWarpSize];
  const int lane = lane_index(), block = blockIdx.x % share_blocks;
  const int slot_row = block * kFloat32Warps + threadIdx.y;
  const int head = slot_row / p.rows, row = slot_row % p.rows, draft = p.draft_of(row);
  wait_for_previous_kernel();
  release_next_kernel();

  Schedule schedule(p, plan, blockIdx.x / share_blocks);
  schedule.find(sums);
  if (head >= p.kv.heads) return;
  for (Piece piece; schedule.next(piece);) {
    const Sequence& s = piece.sequence;
    const bool is_token = draft < s.drafts;
    const int window_start = is_token ? p.window_start(s, draft) : 0;
    const Row q = p.row_of(p.q, s.index, head, row);
    __syncwarp();
    for (int i = lane; 8 * i < p.kv.head_size; i += kWarpSize) {
      queries[threadIdx.y][i] = Strided{p.kv.head_size}.load(q, 8 * i);
    }
    __syncwarp();

    PageWindow window(p, piece, 0);
    Merger sums[kVectors];
    bool is_invalid = !s.is_valid;
    for (int first = piece.begin; first < piece.end; first += kFloat32Tokens) {
      window.move_on();
      const KeyPlace place = window.own();
      is_invalid |= window.met_bad_page();
      const bool is_seen = !is_invalid && is_token && window.holds(first + lane) &&
                           p.sees(s, draft, window_start, first + lane);
      float logit = -INFINITY;
      if (is_seen) {
        char* key = p.kv.k.address(place.page, place.token, head);
        Array<float, 8> products{};
        for (int i = 0; 8 * i < p.kv.head_size; ++i) {
          products += queries[threadIdx.y][i] * load_channels<kIsLatent>(p.kv, key, 8 * i);
        }
        logit = fold(products, Sum{}) * p.logit_factor(head);
        if (p.softcap) logit = p.softcap.apply(logit);
      }
      const float top = warp_max(logit);
      for (Merger& sum : sums) sum.raise_to(top);
      const auto own_value = uint64(p.kv.v.address(place.page, place.token, head));
      for (uint32 rest = __ballot_sync(kAllLanes, is_seen); rest != 0; rest &= rest - 1) {
        auto* value = reinterpret_cast<char*>(__shfl_sync(kAllLanes, own_value, __ffs(rest) - 1));
        const float its_logit = __shfl_sync(kAllLanes, logit, __ffs(rest) - 1);
#pragma unroll
        for (int k = 0; k < kVectors; ++k) {
          sums[k].add(
              {load_channels<kIsLatent>(p.kv, value, 8 * (k * kWarpSize + lane)), its_logit});
        }
      }
    }
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int column = 8 * (k * kWarpSize + lane);
      Attended result = sums[k].result();
      if (is_invalid) fill(result.values, NAN), result.lse = NAN;
      if (column < p.value_size()) store_result(p, piece, head, row, column, result);
    }
  }
}

}  // namespace tvm_kernels::cuda
