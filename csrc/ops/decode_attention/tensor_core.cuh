// Attention for 16-bit queries. Keys are the rows of every product and queries its columns, so a
// head group of up to 8 costs one MMA per 16 x 16 block of K or V:
//   scores[keys, queries] = K * Q^T        output[channels, queries] += V^T * P
// An 8-bit cache is widened to float16, and Q and P are then float16 too.
#pragma once

#include <tvm_kernels/device/tile.cuh>
#include <tvm_kernels/device/transpose.cuh>

#include "attention/whole_warp.cuh"
#include "ops/decode_attention/kv_ring.cuh"
#include "ops/decode_attention/operands.cuh"
#include "ops/decode_attention/prefetch.cuh"
#include "ops/decode_attention/team.cuh"

namespace tvm_kernels::cuda {

constexpr int kMaxWarps = 8, kMaxRingWarps = 4;

/// A multiprocessor gets one block, so that no carve-out of shared memory left by an earlier
/// kernel can push part of the grid into a second wave. threadIdx.y runs over the warps that share
/// a ring and divide its query rows, and threadIdx.z over rings. A team of rings is a worker on one
/// unit: a KV head, and as many of its rows as a ring's warps hold.
struct TensorCorePlan {
  SchedulePlan schedule;
  RingPlan ring;
  TeamPlan team;
  Divisor units, units_per_head;
  int guessed_keys;          ///< That each ring prefetches before the dependency wait.
  bool has_aligned_queries;  ///< For loads of two channels, or by a group of eight.
};

/// A latent row is too wide for one warp's registers. So the warps of its ring divide the channels
/// and not the rows, each taking 32 bytes of every 128, and add up their scores in these bytes.
constexpr int kScoreSumBytes = kMaxRingWarps * 16 * 16 * sizeof(float);

/// A warp's running softmax for 8 * kRowTiles query rows, over a cache of type T.
template <class T, int kHeadSize, int kOwnRowTiles>
class WarpAttention {
 public:
  using Ring = KvRing<T, kHeadSize>;
  static constexpr int kValueSize = value_size_of(kHeadSize);
  static constexpr int kSlices = is_latent_size(kHeadSize) ? kMaxRingWarps : 1,
                       kRowTiles = kOwnRowTiles;

  TK_DEVICE WarpAttention(const AttentionParams& p, const Piece& piece, int head, int first_row,
                          bool has_aligned_queries, char* ring_memory)
      : p_(p),
        piece_(piece),
        head_(head),
        first_row_(first_row),
        seen_by_all_(p.seen_by_all(piece.sequence)),
        memory_(ring_memory) {
    fill(reference_, -FLT_MAX);
    load_queries(has_aligned_queries);
  }

  /// The first use of the queries, whose loads the constructor only starts.
  TK_DEVICE void prepare_queries() {
    if (kIsNarrow && p_.q.dtype == DType::kBFloat16) {
#pragma unroll
      for (int n = 0; n < kRowTiles; ++n) convert_queries(n);
    }
  }

  TK_DEVICE void attend(Ring& ring) {
#pragma unroll 1
    for (int key = piece_.begin; key < piece_.end; key += Ring::kTokens) {
      typename Ring::Matrix k, v;
      ring.advance(key, k, v);
      attend(key, k, v);
    }
  }

  /// Once all warps have left the ring's stages.
  TK_DEVICE void finish(const Team<kValueSize>& team, const Unit& unit, bool is_invalid) const {
    const int row = first_row_ - unit.first_row;
    stage(reinterpret_cast<float*>(memory_) + row * staged_row_floats(kValueSize), is_invalid);
    team.finish(p_, piece_, unit);
  }

 private:
  static constexpr bool kIsNarrow = sizeof(T) == 1;
  static constexpr int kKeyBlocks = Ring::kTokens / 16, kLoadBlocks = kBlocksPerLoad<T>;
  // Of 16 channels, that are this warp's.
  static constexpr int kChannelBlocks = Ring::kRowBytes / sizeof(T) / 16 / kSlices,
                       kValueBlocks = kValueSize / 16 / kSlices;
  using Operand = std::conditional_t<kIsNarrow, float16, T>;
  using Scores = Tile<kKeyBlocks, kRowTiles>;
  using Output = Tile<kValueBlocks, kRowTiles>;
  using PerColumn = typename Scores::PerColumn;
  using Queries = Array<FragmentB, kChannelBlocks>;

  TK_DEVICE static int slice() { return kSlices > 1 ? threadIdx.y : 0; }

  TK_DEVICE bool is_token(int row) const { return row < piece_.sequence.drafts * p_.group.value; }

  TK_DEVICE void attend(int first_key, typename Ring::Matrix k, typename Ring::Matrix v) {
    Scores scores = multiply_keys(k);
    scores.each([&](float& score, int, int j) { score *= factor_[j]; });
    if constexpr (kSlices > 1) add_slices(scores, memory_ + Ring::kStages * Ring::kStageBytes);
    const bool needs_mask = !seen_by_all_.holds(first_key, Ring::kTokens);
    if (__builtin_expect(needs_mask || p_.softcap, 0)) {
      if (p_.softcap) scores.each([&](float& score, int, int) { score = p_.softcap.apply(score); });
      if (needs_mask) mask(scores, first_key);
    }
    raise_references(scores);
    scores.each([&](float& score, int, int j) {
      score = fast_exp2(score - reference_[j]);
      exact_sum_[j] += score;
    });
    multiply_values(scores, v);
  }

  // Leaves this warp's rows for the team. The outputs of a row whose lse is not finite may be
  // anything.
  TK_DEVICE void stage(float* rows, bool is_invalid) const {
    const PerColumn sum = reduce_across_quads(exact_sum_, Sum{});
#pragma unroll
    for (int j = 0; j < 2 * kRowTiles; ++j) {
      float* target = rows + Output::column(j) * staged_row_floats(kValueSize);
      const float lse = is_invalid                                 ? NAN
                        : is_token(first_row_ + Output::column(j)) ? reference_[j] + __log2f(sum[j])
                                                                   : -INFINITY;
      if (lane_index() < 4 && slice() == 0) target[kValueSize] = lse;
      const float inverse = fast_reciprocal(rounded_sum_.at(0, j));
#pragma unroll
      for (int i = 0; i < 2 * kValueBlocks; ++i)
        target[value_channel<T, kSlices>(i)] = output_.at(i, j) * inverse;
    }
  }

  TK_DEVICE void load_queries(bool is_aligned) {
    fill(factor_, p_.logit_factor(head_));
#pragma unroll
    for (int n = 0; n < kRowTiles; ++n) {
      const int row = first_row_ + 8 * n + lane_index() / 4;
      const Row q = p_.row_of(p_.q, piece_.sequence.place, head_, row);
      // A lane gets four neighbouring channels of an 8-bit key, so its queries must match.
      const int first = 16 * kLoadBlocks * slice() + lane_index() % 4 * (kIsNarrow ? 4 : 2);
      const int count = is_token(row) ? p_.kv.head_size - first : 0;
      const auto each_pair = [&](auto f) {
#pragma unroll
        for (int i = 0; i < 2 * kChannelBlocks; ++i) {
          const int channel = block_start<T, kSlices>(i / 2) + i % 2 * (kIsNarrow ? 2 : 8);
          f(queries_[n][i / 2][i % 2], channel, channel < count);
        }
      };
      clear(queries_[n]);
      const char* source = q.address(first);
      if (__builtin_expect(!is_aligned, 0)) {
        const auto at = [&](int i) {
          return *reinterpret_cast<const uint16*>(source + i * q.step);
        };
        each_pair([&](uint32& pair, int channel, bool inside) {
          if (inside) pair = at(channel) | uint32(at(channel + 1)) << 16;
        });
      }
      each_pair([&](uint32& pair, int channel, bool inside) {
        Array<uint32, 1> word{{pair}};
        load_if(inside && is_aligned, word, reinterpret_cast<const uint32*>(source + 2 * channel));
        pair = word[0];
      });
    }
  }

  TK_DEVICE void convert_queries(int n) {
    const float unit = convert_to_float16(queries_[n], 4);
#pragma unroll
    for (int j = 2 * n; j < 2 * n + 2; ++j)
      factor_[j] *= __shfl_sync(kAllLanes, unit, Scores::column(j) % 8 * 4);
  }

  // `f(channel_block, fragment)` for 16 keys of K, or transposed for V.
  template <bool kTransposed, class F>
  TK_DEVICE static void each_fragment(typename Ring::Matrix matrix, int key_block, F f) {
    matrix.lane_address ^= 32 * slice();
#pragma unroll
    for (int i = 0; i < (kTransposed ? kValueBlocks : kChannelBlocks) / kLoadBlocks; ++i) {
      const auto blocks = matrix.template load<kTransposed>(key_block, i * kSlices);
#pragma unroll
      for (int b = 0; b < kLoadBlocks; ++b) f(kLoadBlocks * i + b, blocks[b]);
    }
  }

  TK_DEVICE Scores multiply_keys(typename Ring::Matrix k) const {
    // A single fragment would be one long chain of dependent products.
    constexpr int kChains = kKeyBlocks * kRowTiles == 1 ? 2 : 1;
    Scores chains[kChains] = {};
#pragma unroll
    for (int m = 0; m < kKeyBlocks; ++m) {
      each_fragment<false>(k, m, [&](int block, const FragmentA& keys) {
#pragma unroll
        for (int n = 0; n < kRowTiles; ++n) {
          mma<Operand>(chains[block % kChains].fragments[m][n], keys, queries_[n][block]);
        }
      });
    }
    if constexpr (kChains == 2) chains[0].fragments += chains[1].fragments;
    return chains[0];
  }

  // Every warp adds in the same order, so all get the same bits.
  TK_DEVICE static void add_slices(Scores& scores, char* memory) {
    const auto part = [&](int warp, int n) -> FragmentC& {
      return reinterpret_cast<FragmentC*>(
          memory)[(warp * kRowTiles + n) * kWarpSize + lane_index()];
    };
#pragma unroll
    for (int n = 0; n < kRowTiles; ++n) part(slice(), n) = scores.fragments[0][n];
    Ring::sync();
#pragma unroll
    for (int n = 0; n < kRowTiles; ++n)
      scores.fragments[0][n] = (part(0, n) + part(1, n)) + (part(2, n) + part(3, n));
  }

  TK_DEVICE void mask(Scores& scores, int first_key) const {
    constexpr int kKeys = 2 * kKeyBlocks;
    const Sequence& s = piece_.sequence;
    uint32 seen = 0;
#pragma unroll 1
    for (int j = 0; j < 2 * kRowTiles; ++j) {
      const int draft = p_.draft_of(first_row_ + Scores::column(j));
      if (draft >= s.drafts) continue;
      const int window_start = p_.window_start(s, draft);
#pragma unroll 1
      for (int i = 0; i < kKeys; ++i) {
        seen |= p_.sees(s, draft, window_start, first_key + Scores::row(i)) << (j * kKeys + i);
      }
    }
    scores.each([&](float& score, int i, int j) {
      if (!(seen >> (j * kKeys + i) & 1)) score = -INFINITY;
    });
  }

  TK_DEVICE void raise_references(Scores& scores) {
    constexpr float kTop = kTopWeightLog2<Operand>;
    bool is_too_large = false;
    scores.each([&](float score, int, int j) { is_too_large |= score - reference_[j] > kTop; });
    if (__builtin_expect(!__any_sync(kAllLanes, is_too_large), 1)) return;
    PerColumn factor = column_max(scores);
#pragma unroll
    for (int j = 0; j < 2 * kRowTiles; ++j) {
      const float raised = fmaxf(reference_[j], factor[j] - (kTop - 8));
      factor[j] = fast_exp2(reference_[j] - raised);
      reference_[j] = raised;
    }
    const auto rescale = [&](float& value, int, int j) { value *= factor[j]; };
    output_.each(rescale);
    rounded_sum_.each(rescale);
    exact_sum_ *= factor;
  }

  TK_DEVICE void multiply_values(const Scores& probabilities, typename Ring::Matrix v) {
    const auto ones = bit_cast<FragmentA>(cast<Operand>(filled<Array<float, 8>>(1)));
#pragma unroll
    for (int m = 0; m < kKeyBlocks; ++m) {
      Array<FragmentB, kRowTiles> weights;
#pragma unroll
      for (int n = 0; n < kRowTiles; ++n) {
        const auto pairs = bit_cast<FragmentB>(cast<Operand>(probabilities.fragments[m][n]));
        weights[n] = {{transpose(pairs[0]), transpose(pairs[1])}};
        mma<Operand>(rounded_sum_.fragments[0][n], ones, weights[n]);
      }
      each_fragment<true>(v, m, [&](int block, const FragmentA& values) {
#pragma unroll
        for (int n = 0; n < kRowTiles; ++n) {
          mma<Operand>(output_.fragments[block][n], values, weights[n]);
        }
      });
    }
  }

  const AttentionParams& p_;
  const Piece& piece_;
  const int head_, first_row_;
  const AttentionParams::Span seen_by_all_;
  char* const memory_;
  Array<Queries, kRowTiles> queries_;
  PerColumn factor_, reference_;
  // The output is divided by the sum of the probabilities as they were rounded, so that their
  // errors cancel. The lse takes the sum before rounding.
  Output output_{};
  Tile<1, kRowTiles> rounded_sum_{};
  PerColumn exact_sum_{};
};

/// The body of a kernel. `memory` is the block's.
template <class Attention>
TK_DEVICE void attend_share(const AttentionParams& p, const TensorCorePlan& plan, char* memory) {
  using Ring = typename Attention::Ring;
  constexpr int kWarpRows = 8 * Attention::kRowTiles;
  const Team<Attention::kValueSize> team(plan.team, memory);
  const int share = plan.units.divide(team.index());
  const int number = team.index() - share * plan.units.value;
  const int head = plan.units_per_head.divide(number),
            unit_rows = blockDim.y / Attention::kSlices * kWarpRows;
  const int first_row = (number - head * plan.units_per_head.value) * unit_rows;
  const Unit unit{head, first_row, min(unit_rows, p.rows - first_row)};
  const int warp_row = threadIdx.y / Attention::kSlices * kWarpRows;
  prefetch_indices(p);
  team.open(unit);
  const auto prefetch = [&](Piece piece) {
    if (plan.guessed_keys == 0 || !team.takes(piece)) return;
    team.on(piece).narrow(piece, Ring::kTokens);
    const WarpOf warp{int(threadIdx.y), int(blockDim.y)};
    prefetch_queries(p, piece, head, first_row, unit.rows, warp);
    prefetch_keys(p, piece, head, plan.guessed_keys, warp);
  };
  // For `wgmma`, the assembler must see that the lanes agree.
  const auto together = [](int value) { return Ring::kIsGroup ? uniform(value) : value; };
  char* const ring_memory = memory + together(threadIdx.z) * plan.team.ring_bytes;
  Schedule schedule(p, plan.schedule, share);
  Piece piece;
  for (bool is_found = schedule.start(piece, reinterpret_cast<int*>(memory), prefetch);
       together(is_found || schedule.next(piece)); is_found = false) {
    if (!together(team.takes(piece))) continue;
    team.on(piece).narrow(piece, Ring::kTokens);
    piece.begin = together(piece.begin), piece.end = together(piece.end);
    Ring ring(p, plan.ring, piece, head, shared_address(ring_memory));
    Attention attention(p, piece, head, first_row + warp_row, plan.has_aligned_queries,
                        ring_memory);
    ring.start();
    attention.prepare_queries();
    attention.attend(ring);
    Ring::sync();
    attention.finish(team.on(piece), unit, ring.met_bad_page() || !piece.sequence.is_valid);
  }
}

/// The latent kernel would take nearly all registers if it could, and leave the merge no room to
/// start beside it.
template <class T, int kHeadSize, int kRowTiles>
__global__ void __maxnreg__(is_latent_size(kHeadSize) ? 208 : 255)
    tensor_core_kernel(const __grid_constant__ AttentionParams p,
                       const __grid_constant__ TensorCorePlan plan) {
  extern __shared__ __align__(128) char memory[];
  attend_share<WarpAttention<T, kHeadSize, kRowTiles>>(p, plan, memory);
}

using TensorCoreKernel = void (*)(AttentionParams, TensorCorePlan);

/// The kernel for a padded head size. Each cache type has a file of its own, to compile in
/// parallel.
template <class T>
TensorCoreKernel select_tensor_core_kernel(int head_size, int row_tiles) {
  const bool two = row_tiles == 2;
  switch (head_size) {
    case 64:
      return two ? tensor_core_kernel<T, 64, 2> : tensor_core_kernel<T, 64, 1>;
    case 128:
      return two ? tensor_core_kernel<T, 128, 2> : tensor_core_kernel<T, 128, 1>;
    case 256:
      return two ? tensor_core_kernel<T, 256, 2> : tensor_core_kernel<T, 256, 1>;
    case 512:
      return tensor_core_kernel<T, 512, 1>;
    default:
      if constexpr (kSame<T, int8>) {
        return nullptr;  // No latent cache has this type.
      } else {
        return tensor_core_kernel<T, kMaxLatentSize, 2>;
      }
  }
}

/// For sm_90a, and a float8 latent cache.
TensorCoreKernel select_group_kernel();

extern template TensorCoreKernel select_tensor_core_kernel<float16>(int, int);
extern template TensorCoreKernel select_tensor_core_kernel<bfloat16>(int, int);
extern template TensorCoreKernel select_tensor_core_kernel<float8_e4m3>(int, int);
extern template TensorCoreKernel select_tensor_core_kernel<int8>(int, int);

}  // namespace tvm_kernels::cuda
