// The stream of K and V tiles from a paged cache, through a ring of stages in shared memory.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/mma.cuh>
#include <tvm_kernels/device/shared.cuh>

#include "ops/decode_attention/page_window.cuh"

namespace tvm_kernels::cuda {

/// Tokens in a tile: enough for a stage of 8 KB, at least the 16 of an MMA, at most one per lane.
constexpr int tile_tokens(int row_bytes) { return row_bytes <= 128 ? 32 : 16; }

constexpr int kMaxStages = 6;

struct RingPlan {
  int stages;
  uint32 steps_of_first_warp;  ///< A mask: the warps of a ring take steps of copies in turn.
  bool is_aligned;             ///< For copies of 16 bytes.
  bool has_whole_runs;         ///< Aligned rows of the full size, in pages of a multiple of 16.
};

/// One KV head's ring, which the warps along threadIdx.y fill and read together. Keys that are not
/// to be read, and columns past the head size, become zeros.
template <int kRowBytes>
class KvRing {
 public:
  static constexpr int kTokens = tile_tokens(kRowBytes);
  static constexpr int kTileBytes = kTokens * kRowBytes, kStageBytes = 2 * kTileBytes;

  /// A tile in shared memory.
  struct Matrix {
    uint32 lane_address;

    /// 16 tokens by 32 bytes, as four 8x8 matrices in the order of a FragmentA.
    template <bool kTransposed>
    TK_DEVICE Array<uint32, 4> load(int token_block, int byte_block) const {
      const int bytes = 32 * byte_block;
      return load_matrices<4, kTransposed>((lane_address ^ bytes % 128) + bytes / 128 * 128 +
                                           16 * token_block * kRowBytes);
    }
  };

  /// `memory` is aligned to 128 bytes.
  TK_DEVICE KvRing(const AttentionParams& p, const RingPlan& plan, const Piece& piece, int head, uint32 memory)
      : p_(p), plan_(plan), piece_(piece), window_(p, piece), head_(head), memory_(memory), next_key_(piece.begin) {}

  TK_DEVICE void start() {
#pragma unroll 1
    for (int stage = 0; stage < plan_.stages - 1; ++stage) fill(stage);
  }

  /// A barrier for the ring's warps.
  TK_DEVICE static void sync() {
    blockDim.y == 1 ? __syncwarp() : sync_warps(threadIdx.z, blockDim.y);
  }

  /// Waits for the next tile, and refills the stage of the one before.
  TK_DEVICE void advance(Matrix& k, Matrix& v) {
    wait_for_all_but<kMaxStages - 2>(plan_.stages - 2);
    sync();
    fill(stage_ == 0 ? plan_.stages - 1 : stage_ - 1);
    k = {memory_ + stage_ * kStageBytes + offset_of(lane_index() % 16, lane_index() / 16)};
    v = {k.lane_address + kTileBytes};
    stage_ = stage_ + 1 == plan_.stages ? 0 : stage_ + 1;
  }

  TK_DEVICE bool met_bad_page() const { return __any_sync(kAllLanes, met_bad_page_); }

 private:
  // A step of copies takes whole 128-byte lines of a few tokens.
  static constexpr int kLanesPerToken = kRowBytes == 64 ? 4 : 8, kStep = kWarpSize / kLanesPerToken;

  // Chunks of 16 bytes are swizzled, so that the 8 rows of a matrix lie in different banks.
  TK_DEVICE static int offset_of(int token, int chunk) {
    return token * kRowBytes + 16 * (chunk ^ (kRowBytes == 64 ? token / 2 % 4 : token % 8));
  }

  template <int kMost>
  TK_DEVICE static void wait_for_all_but(int pending) {
    if (pending == kMost) return wait_for_copies<kMost>();
    if constexpr (kMost > 0) wait_for_all_but<kMost - 1>(pending);
  }

  TK_DEVICE void fill(int stage) {
    if (next_key_ < piece_.end) {
      window_.move_to(next_key_);
      const bool is_whole = window_.holds(next_key_) && window_.holds(next_key_ + kTokens - 1);
      const uint32 tile = memory_ + stage * kStageBytes;
      plan_.has_whole_runs && is_whole ? copy_runs(tile) : copy_tokens(tile);
      next_key_ += kTokens;
    }
    commit_copies();
  }

  // Each 16 tokens lie in one page.
  TK_DEVICE void copy_runs(uint32 tile) {
    const int token = lane_index() / kLanesPerToken, chunk = lane_index() % kLanesPerToken;
    const uint32 target = tile + offset_of(token, chunk);
    const uint32 own_steps = plan_.steps_of_first_warp << threadIdx.y;
#pragma unroll
    for (int run = 0; run < kTokens; run += 16) {
      const KeyPlace place = window_.find(next_key_ + run);
      if (place.page < 0) {
        met_bad_page_ = true;  // What the stage still holds is used, and the result replaced.
        continue;
      }
      const char* k = p_.kv.k.address(uint32(place.page), place.token + token, head_) + 16 * chunk;
      const char* v = p_.kv.v.address(uint32(place.page), place.token + token, head_) + 16 * chunk;
#pragma unroll
      for (int first = run; first < run + 16; first += kStep) {
        if (own_steps >> first / kStep & 1) {
          const uint32 to = (target ^ offset_of(first, 0) % kRowBytes) + first * kRowBytes;
          copy_lines(to, k, kRowBytes);
          copy_lines(to + kTileBytes, v, kRowBytes);
        }
        k += kStep * p_.kv.k.token_stride, v += kStep * p_.kv.v.token_stride;
      }
    }
  }

  // Each token is located by itself.
  TK_DEVICE void copy_tokens(uint32 tile) {
    const int chunk = lane_index() % kLanesPerToken;
    const int own_key = next_key_ + lane_index() % kTokens;
    const KeyPlace place = window_.find(own_key);
    met_bad_page_ |= window_.holds(own_key) && place.page < 0;
    const uint32 readable = __ballot_sync(kAllLanes, window_.holds(own_key) && place.page >= 0);
    const auto k_row = uint64(p_.kv.k.address(place.page, place.token, head_));
    const auto v_row = uint64(p_.kv.v.address(place.page, place.token, head_));
#pragma unroll 2
    for (int first = threadIdx.y * kStep; first < kTokens; first += blockDim.y * kStep) {
      const int token = first + lane_index() / kLanesPerToken;
      const uint32 target = tile + offset_of(token, chunk);
      const int bytes = readable >> token & 1 ? p_.kv.head_size * p_.kv.element_size - 16 * chunk : 0;
      const auto* k = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, k_row, token)) + 16 * chunk;
      const auto* v = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, v_row, token)) + 16 * chunk;
      if (plan_.is_aligned) {
        copy_lines(target, k, bytes), copy_lines(target + kTileBytes, v, bytes);
      } else {
        copy_bytes(target, k, bytes), copy_bytes(target + kTileBytes, v, bytes);
      }
    }
  }

  // Both copy one chunk of every line of a row, of which `bytes` remain from `source` on.
  TK_DEVICE static void copy_lines(uint32 target, const char* source, int bytes) {
#pragma unroll
    for (int line = 0; line < kRowBytes; line += 128) {
      copy_async<16>(target + line, source + line, bytes > line ? 16 : 0);
    }
  }

  TK_DEVICE static void copy_bytes(uint32 target, const char* source, int bytes) {
#pragma unroll 1
    for (int i = 0; i < kRowBytes; i += i % 16 == 15 ? 113 : 1) {
      store_shared(target + i, Array<char, 1>{{i < bytes ? source[i] : char(0)}});
    }
  }

  const AttentionParams& p_;
  const RingPlan& plan_;
  const Piece& piece_;
  PageWindow<kTokens> window_;
  const int head_;
  const uint32 memory_;
  int next_key_, stage_ = 0;
  bool met_bad_page_ = false;
};

}  // namespace tvm_kernels::cuda
