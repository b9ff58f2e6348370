// The stream of K and V tiles from a paged cache, through a ring of stages in shared memory.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/mma.cuh>
#include <tvm_kernels/device/shared.cuh>

#include "ops/decode_attention/schedule.cuh"

namespace tvm_kernels::cuda {

/// Where a key lies. Looking it up only starts the load of its page id, and does not wait for it.
struct KeyPlace {
  uint32 page = 0, page_high = 0;
  int token = -1;  ///< In its page, or -1 if it is not to be read.

  TK_DEVICE static KeyPlace look_up(const AttentionParams& p, const Piece& piece, int key) {
    KeyPlace place;
    if (key < piece.first || key >= min(piece.end, piece.sequence.end)) return place;
    const int entry = p.kv.page_size.divide(key);
    place.token = key - entry * p.kv.page_size.value;
    place.page = piece.sequence.index;
    const auto* id = reinterpret_cast<const uint32*>(p.pages_of(piece.sequence.index).address(entry));
    if (p.page_table) place.page = id[0];
    if (p.page_table.dtype == DType::kInt64) place.page_high = id[1];
    return place;
  }

  TK_DEVICE bool is_wanted() const { return token >= 0; }
  TK_DEVICE bool is_outside(const PagedKv& kv) const {
    return is_wanted() && (page_high != 0 || page >= uint32(kv.pages));
  }
};

/// Tokens in a tile: enough for a stage of 8 KB, at least the 16 of an MMA, at most one per lane.
constexpr int tile_tokens(int row_bytes) { return row_bytes <= 128 ? 32 : 16; }

constexpr int kMaxStages = 6;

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

  /// Starts the first copies. `memory` is aligned to 128 bytes.
  TK_DEVICE KvRing(const AttentionParams& p, const Piece& piece, int head, uint32 memory,
                   int stages, bool is_aligned)
      : p_(p), piece_(piece), head_(head), memory_(memory), stages_(stages),
        is_aligned_(is_aligned), next_key_(piece.begin) {
    look_ahead();
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) fill(stage);
  }

  /// Waits for the next tile, and refills the stage of the one before. The whole block calls it.
  TK_DEVICE void advance(Matrix& k, Matrix& v) {
    wait_for_all_but<kMaxStages - 2>(stages_ - 2);
    __syncthreads();
    fill(stage_ == 0 ? stages_ - 1 : stage_ - 1);
    k = {memory_ + stage_ * kStageBytes + offset_of(lane_index() % 16, lane_index() / 16)};
    v = {k.lane_address + kTileBytes};
    stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
  }

  TK_DEVICE bool met_bad_page() const { return __any_sync(kAllLanes, met_bad_page_); }

 private:
  // Chunks of 16 bytes are swizzled, so that the 8 rows of a matrix lie in different banks.
  TK_DEVICE static int offset_of(int token, int chunk) {
    return token * kRowBytes + 16 * (chunk ^ (kRowBytes == 64 ? token / 2 % 4 : token % 8));
  }

  template <int kMost>
  TK_DEVICE static void wait_for_all_but(int pending) {
    if (pending == kMost) return wait_for_copies<kMost>();
    if constexpr (kMost > 0) wait_for_all_but<kMost - 1>(pending);
  }

  TK_DEVICE void look_ahead() {
    place_ = KeyPlace::look_up(p_, piece_, next_key_ + lane_index() % kTokens);
  }

  // Each lane has located one token. Copies take whole 128-byte lines of a few tokens each.
  TK_DEVICE void fill(int stage) {
    if (next_key_ < piece_.end) {
      constexpr int kLanesPerToken = kRowBytes == 64 ? 4 : 8, kStep = kWarpSize / kLanesPerToken;
      const bool is_outside = place_.is_outside(p_.kv);
      met_bad_page_ |= is_outside;
      const uint32 readable = __ballot_sync(kAllLanes, place_.is_wanted() && !is_outside);
      const auto k_row = uint64(p_.kv.k.address(place_.page, place_.token, head_));
      const auto v_row = uint64(p_.kv.v.address(place_.page, place_.token, head_));
      next_key_ += kTokens;
      look_ahead();

      const int chunk = lane_index() % kLanesPerToken;
      const int row_bytes = p_.kv.head_size * p_.kv.element_size;
#pragma unroll 2
      for (int first = threadIdx.y * kStep; first < kTokens; first += blockDim.y * kStep) {
        const int token = first + lane_index() / kLanesPerToken;
        const uint32 target = memory_ + stage * kStageBytes + offset_of(token, chunk);
        const int bytes = readable >> token & 1 ? row_bytes - 16 * chunk : 0;
        const auto* k = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, k_row, token));
        const auto* v = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, v_row, token));
        if (is_aligned_) {
          copy_lines(target, k + 16 * chunk, bytes);
          copy_lines(target + kTileBytes, v + 16 * chunk, bytes);
        } else {
          copy_bytes(target, k + 16 * chunk, bytes);
          copy_bytes(target + kTileBytes, v + 16 * chunk, bytes);
        }
      }
    }
    commit_copies();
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
  const Piece& piece_;
  const int head_;
  const uint32 memory_;
  const int stages_;
  const bool is_aligned_;
  int next_key_, stage_ = 0;
  KeyPlace place_;
  bool met_bad_page_ = false;
};

}  // namespace tvm_kernels::cuda
