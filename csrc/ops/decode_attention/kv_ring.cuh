// The stream of K and V tiles from a paged cache, through a ring of stages in shared memory.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/mma.cuh>
#include <tvm_kernels/device/shared.cuh>

#include "attention/page_window.cuh"
#include "ops/decode_attention/sizes.h"

namespace tvm_kernels::cuda {

/// Tokens in a tile: enough for a stage of 8 KB, at least the 16 of an MMA, at most one per lane.
/// A group, which is a ring whose four warps multiply with `wgmma`, needs 64.
constexpr int tile_tokens(int row_bytes, bool is_group) {
  return is_group ? 64 : row_bytes <= 128 ? 32 : 16;
}

/// Two stages leave gaps in the stream. Beyond three, more rings serve better than longer ones,
/// except that a block has room for only two latent rings, or two groups of two stages.
constexpr int stages_of(int head_size, bool is_group) {
  return is_group ? 2 : is_latent_size(head_size) ? 4 : 3;
}

/// What a group keeps after its stages.
constexpr int kGroupBytes = 23 * 1024;

/// The blocks of 16 channels in 32 bytes of a row.
template <class T>
constexpr int kBlocksPerLoad = 2 / sizeof(T);

/// Where kSlices warps take 32 bytes of a row in turn: the first channel of this warp's `block`, if
/// its first block began at 0.
template <class T, int kSlices>
TK_DEVICE int block_start(int block) {
  return 16 * (block / kBlocksPerLoad<T> * kBlocksPerLoad<T> * kSlices + block % kBlocksPerLoad<T>);
}

/// The channel in a lane's row i of the transposed values that such a warp loads.
template <class T, int kSlices>
TK_DEVICE int value_channel(int i) {
  const int slice = kSlices > 1 ? threadIdx.y : 0, quad = lane_index() / 4;
  return 16 * kBlocksPerLoad<T> * slice + block_start<T, kSlices>(i / 2) +
         (sizeof(T) == 1 ? 2 * quad + i % 2 : quad + i % 2 * 8);
}

/// How a ring finds what to copy. All but kAny need the same strides in K and V, and a run within
/// 2^31 bytes.
enum class Copies {
  kByRun,    ///< 16 bytes at a time, in long runs.
  kByToken,  ///< The same, for shorter runs.
  kHalves,   ///< 8 bytes at a time, of an 8-bit cache.
  kAny,
};

struct RingPlan {
  int run_log2;    ///< As for PageWindow.
  int copy_bytes;  ///< The most that alignment allows: 16, 8 or 1.
  Copies copies;
  int row_bytes;      ///< Of a head, without padding.
  int64_t to_values;  ///< The bytes from K to V.
};

/// In shared memory: half a line of 128 bytes, or whole ones.
constexpr int padded_row_bytes(int bytes) { return bytes == 64 ? 64 : round_up(bytes, 128); }

/// One KV head's ring, which the 1, 2 or 4 warps along threadIdx.y fill and read together. Keys
/// that are not to be read, and columns past the head size, become zeros.
template <class T, int kHeadSize, bool kOfGroup = false>
class KvRing {
 public:
  static constexpr bool kIsGroup = kOfGroup;
  static constexpr int kRowBytes = padded_row_bytes(kHeadSize * sizeof(T));
  static constexpr int kTokens = tile_tokens(kRowBytes, kIsGroup);
  static constexpr int kStages = stages_of(kHeadSize, kIsGroup);
  static constexpr int kParts = is_latent_size(kHeadSize) ? 1 : 2;  ///< Tiles in a stage.
  static constexpr int kTileBytes = kTokens * kRowBytes, kStageBytes = kParts * kTileBytes;

  /// A tile in shared memory.
  struct Matrix {
    uint32 lane_address;

    /// 16 tokens by 32 bytes, as 16-bit operands.
    template <bool kTransposed>
    TK_DEVICE Array<FragmentA, kBlocksPerLoad<T>> load(int token_block, int byte_block) const {
      const int bytes = 32 * byte_block;
      const auto m = load_matrices<4, kTransposed>(
          (lane_address ^ bytes % 128) + bytes / 128 * 128 + 16 * token_block * kRowBytes);
      if constexpr (sizeof(T) == 1) {
        // Transposed, a register has two channels of two keys. Each channel becomes a row.
        const auto widen = [](uint32 bytes) {
          return widen_operands<T>(kTransposed ? __byte_perm(bytes, 0, 0x3120) : bytes);
        };
        return map(bit_cast<Array<Array<uint32, 2>, 2>>(m), [&](const Array<uint32, 2>& half) {
          const auto a = widen(half[0]), b = widen(half[1]);
          return kTransposed ? FragmentA{{a[0], a[1], b[0], b[1]}}
                             : FragmentA{{a[0], b[0], a[1], b[1]}};
        });
      } else {
        return {{m}};
      }
    }
  };

  /// `memory` is aligned to 128 bytes.
  TK_DEVICE KvRing(const AttentionParams& p, const RingPlan& plan, const Piece& piece, int head,
                   uint32 memory)
      : p_(p),
        plan_(plan),
        piece_(piece),
        window_(p, piece, plan.run_log2, kIsGroup ? threadIdx.y : 0),
        head_(head),
        steps_(kIsGroup ? kMostSteps : kMostSteps >> blockDim.y / 2),
        token_(threadIdx.y * steps_ * kStep + lane_index() / kLanesPerToken),
        chunk_(lane_index() % kLanesPerToken),
        write_address_(memory + offset_of(token_, chunk_)),
        read_address_(memory + offset_of(lane_index() % 16, lane_index() / 16)),
        value_address_(sizeof(T) == 1 ? read_address_
                                      : memory + offset_of(lane_index() / 16 * 8 + lane_index() % 8,
                                                           lane_index() / 8 % 2)),
        next_key_(piece.begin) {}

  TK_DEVICE void start() {
#pragma unroll 1
    for (int stage = 0; stage < (kIsGroup ? kStages : kStages - 1); ++stage) fill();
  }

  /// A barrier for the ring's warps.
  TK_DEVICE static void sync() { sync_warps(threadIdx.z, kIsGroup ? 4 : blockDim.y); }

  /// Waits for the tile from `key`, and refills the stage of the one before.
  TK_DEVICE void advance(int key, Matrix& k, Matrix& v) {
    if constexpr (kIsGroup) {
      // Two stages are worth a second barrier, to refill one before the other has arrived.
      if (key > piece_.begin) sync(), fill();
      wait_for_copies<kStages - 1>();
      sync();
    } else {
      wait_for_copies<kStages - 2>();
      sync();
      fill();
    }
    k = {read_address_ + stage_offset_};
    v = {value_address_ + stage_offset_ + (kParts - 1) * kTileBytes};
  }

  TK_DEVICE bool met_bad_page() const { return window_.met_bad_page(); }

 private:
  // A step of copies takes whole 128-byte lines of a few tokens.
  static constexpr int kLanesPerToken = kRowBytes == 64 ? 4 : 8, kStep = kWarpSize / kLanesPerToken;
  static constexpr int kMostSteps = (kIsGroup ? 16 : kTokens) / kStep;  // Of one warp.

  // Chunks of 16 bytes are swizzled, so that the 8 rows of a matrix lie in different banks.
  TK_DEVICE static int offset_of(int token, int chunk) {
    return token * kRowBytes + 16 * (chunk ^ (kRowBytes == 64 ? token / 2 % 4 : token % 8));
  }

  TK_DEVICE uint32 target_of(int step) const {
    return (write_address_ + stage_offset_ ^ offset_of(step * kStep, 0) % kRowBytes) +
           step * kStep * kRowBytes;
  }

  // What is to be read of a key's row, from this lane's chunk on. It may be negative.
  TK_DEVICE int bytes_of(int key) const {
    return window_.holds(key) ? plan_.row_bytes - 16 * chunk_ : -kRowBytes;
  }

  TK_DEVICE void fill() {
    if (next_key_ < piece_.end) {
      if (__builtin_expect(window_.is_spent(next_key_ + (kIsGroup ? 16 * threadIdx.y : 0)), 0)) {
        window_.move_on();
        run_address_ = uint64(p_.kv.k.address(window_.own().page, window_.own().token, head_));
      }
      if (__builtin_expect(plan_.copies == Copies::kByRun, 1)) {
        copy_regular<Copies::kByRun>();
      } else if (plan_.copies == Copies::kByToken) {
        copy_regular<Copies::kByToken>();
      } else if (sizeof(T) == 1 && plan_.copies == Copies::kHalves) {
        copy_regular<Copies::kHalves>();
      } else {
        copy_any();
      }
      next_key_ += kTokens;
    }
    commit_copies();
    stage_offset_ = stage_offset_ == (kStages - 1) * kStageBytes ? 0 : stage_offset_ + kStageBytes;
  }

  template <Copies kCopies>
  TK_DEVICE void copy_regular() const {
    constexpr int kRunSteps = kCopies == Copies::kByRun ? (1 << kLongRunLog2) / kStep : 1;
    if (kCopies == Copies::kByRun) __builtin_assume(plan_.run_log2 == kLongRunLog2);
    const int stride = p_.kv.k.token_stride;
    const char* run;
#pragma unroll
    for (int step = 0; step < kMostSteps; ++step) {
      if ((step == kMostSteps / 4 || step == kMostSteps / 2) && step == steps_) break;
      const int token = token_ + step * kStep, key = next_key_ + token;
      if (step % kRunSteps == 0) {
        run = reinterpret_cast<const char*>(
                  __shfl_sync(kAllLanes, run_address_, window_.lane_of(key))) +
              (window_.in_run(token) * stride + 16 * chunk_);
      }
      const char* k = run + int64_t(step % kRunSteps * kStep) * stride;
      const auto copy = [&](uint32 target, const char* source) {
        kCopies == Copies::kHalves ? copy_halves(target, source, bytes_of(key))
                                   : copy_lines(target, source, bytes_of(key));
      };
      copy(target_of(step), k);
      if (kParts == 2) copy(target_of(step) + kTileBytes, k + plan_.to_values);
    }
  }

  TK_DEVICE void copy_any() const {
#pragma unroll 1
    for (int step = 0; step < kParts * steps_; ++step) {
      const int key = next_key_ + token_ + step / kParts * kStep;
      const KeyPlace place = window_.find(key);
      const char* source =
          (step % kParts ? p_.kv.v : p_.kv.k).address(place.page, place.token, head_) + 16 * chunk_;
      const uint32 target = target_of(step / kParts) + step % kParts * kTileBytes;
      if (plan_.copy_bytes == 16) {
        copy_lines(target, source, bytes_of(key));
      } else {
        plan_.copy_bytes == 8 ? copy_halves(target, source, bytes_of(key))
                              : copy_bytes(target, source, bytes_of(key));
      }
    }
  }

  // These copy a lane's part of a row. `target` and `source` are its first chunk, and `bytes`
  // remain from there on.
  TK_DEVICE static void copy_lines(uint32 target, const char* source, int bytes) {
#pragma unroll
    for (int line = 0; line < kRowBytes; line += 128) {
      stream_async_or_clear(target + line, source + line, bytes > line);
    }
  }

  // Neighbouring lanes take neighbouring halves of chunks, so that a copy uses all of its sectors.
  TK_DEVICE void copy_halves(uint32 target, const char* source, int bytes) const {
    const int back = 8 * chunk_;
#pragma unroll
    for (int offset = 0; offset < kRowBytes; offset += 8 * kLanesPerToken) {
      copy_async_or_clear<8>((target ^ 16 * chunk_ ^ (back + offset % 128)) + offset / 128 * 128,
                             source - back + offset, bytes + back > offset);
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
  PageWindow<kIsGroup ? 4 : 1> window_;
  const int head_, steps_;
  const int token_, chunk_;  // This lane's, in its warp's first step.
  const uint32 write_address_, read_address_;
  const uint32 value_address_;  // Transposing 16-bit values swaps the middle two matrices.
  uint64 run_address_;          // In K, of this lane's run in the window.
  int next_key_;
  int stage_offset_ = 0;  // Of the stage to fill next, which is also the oldest.
};

}  // namespace tvm_kernels::cuda
