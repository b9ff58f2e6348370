// What WarpAttention does, for a float8 latent cache and a ring whose four warps multiply together
// with `wgmma`. Keys are again the rows of every product, and are widened in registers on their way
// to it. Each warp scores 16 keys of a tile, and sums a quarter of the channels of all its values.
// Q and P lie in shared memory.
#pragma once

#include <tvm_kernels/device/barrier.cuh>
#include <tvm_kernels/device/wgmma.cuh>

#include "ops/decode_attention/tensor_core.cuh"

namespace tvm_kernels::cuda {

/// The running softmax of kRows query rows, which are the columns of its tiles.
class GroupAttention {
  using T = float8_e4m3;
  static constexpr int kHeadSize = kMaxLatentSize, kRows = 16;

 public:
  using Ring = KvRing<T, kHeadSize, true>;
  static constexpr int kValueSize = value_size_of(kHeadSize);
  static constexpr int kSlices = 4, kRowTiles = kRows / 8;

  TK_DEVICE GroupAttention(const AttentionParams& p, const Piece& piece, int head, int first_row,
                           bool has_aligned_queries, char* ring_memory)
      : p_(p),
        piece_(piece),
        head_(head),
        first_row_(first_row),
        seen_by_all_(uniform(p.seen_by_all(piece.sequence).end)),
        staged_(reinterpret_cast<float*>(ring_memory)),
        shared_(*reinterpret_cast<Shared*>(ring_memory + Ring::kStages * Ring::kStageBytes)) {
    load_queries(has_aligned_queries);
  }

  /// Leaves them in shared memory. The ring's next barrier publishes them.
  TK_DEVICE void prepare_queries() {
    const int row = thread() / kRowLanes;
    float factor = p_.logit_factor(head_);
    if (p_.q.dtype == DType::kBFloat16) factor *= convert_to_float16(queries_, kRowLanes);
    if (thread() % kRowLanes == 0)
      shared_.factors[place(row)] = factor, shared_.references[place(row)] = -FLT_MAX;
#pragma unroll
    for (int i = 0; i < 2 * kQueryBlocks; ++i) {
      // A lane gets four neighbouring channels of an 8-bit key, so the queries must match.
      const auto &a = queries_[i / 2 * 2], &b = queries_[i / 2 * 2 + 1];
      const int k = i % 2;
      if (query_channel(i) < kHeadSize) {
        store_shared(shared_.queries.address(row, query_channel(i)),
                     Chunk{{a[k], a[k + 2], b[k], b[k + 2]}});
      }
    }
    publish_shared();
  }

  /// Each product hides the first loads of the next, and that with the values the ring's copies.
  TK_DEVICE void attend(Ring& ring) {
    Ring::Matrix k, v;
    ring.advance(piece_.begin, k, v);
    Batch keys = load_batch<false>(k, 0), values;
#pragma unroll 1
    for (int key = piece_.begin; key < piece_.end; key += Ring::kTokens) {
      Scores scores;
      start_scores(scores, k, keys);
      values = load_batch<true>(v, 0);
      wait_for_products(scores);
      const Weights& weights = found_anew(shared_.weights[uint32(key) / Ring::kTokens % 2]);
      weigh(scores, key, weights);
      start_output(weights, v, values);
      ring.advance(key + Ring::kTokens, k, v);
      keys = load_batch<false>(k, 0);  // After the last tile they are not used.
      wait_for_products();
      pin_output();
    }
  }

  /// As WarpAttention's, for a team of this group alone. The sums pass through the stages, and then
  /// a few lanes store each row.
  TK_DEVICE void finish(const Team<kValueSize>&, const Unit&, bool is_invalid) {
    constexpr int kStride = staged_row_floats(kValueSize);
    pass_on(reduce_across_quads(sums_, Sum{}));
#pragma unroll
    for (int m = 0; m < kValueBlocks; ++m) {
      output_[m].each([&](float sum, int i, int j) {
        staged_[Scores::column(j) * kStride + value_channel<T, kSlices>(2 * m + i)] = sum;
      });
    }
    is_invalid = warpgroup_any(threadIdx.z, is_invalid);
    const int row = thread() / kRowLanes, lane = thread() % kRowLanes;
    const RowSoftmax softmax{fold(of_warps(row), Sum{}), shared_.references[place(row)],
                             is_invalid};
    const auto [address, factor] =
        RowTarget::of(p_, piece_, head_, first_row_ + row, softmax, lane == 0);
#pragma unroll 2
    for (int column = 8 * lane; address && column < p_.value_size(); column += 8 * kRowLanes) {
      auto values = load_shared<float, 8>(shared_address(staged_ + row * kStride + column));
      factor == 0 ? clear(values) : void(values *= factor);
      piece_.slot >= 0 ? store(reinterpret_cast<float*>(address) + column, values)
                       : store_output(p_, address + column * p_.out.step, values);
    }
    Ring::sync();
  }

 private:
  static constexpr int kLoadBlocks = kBlocksPerLoad<T>, kValueBlocks = kValueSize / 64;
  static constexpr int kRowLanes = kWarpgroupSize / kRows;  // That share a row.
  static constexpr int kQueryBlocks = ceil_div(kHeadSize / 16, kRowLanes);
  using Operand = float16;
  static constexpr float kTop = kTopWeightLog2<Operand>;
  using Scores = Tile<1, kRowTiles>;
  using PerColumn = Scores::PerColumn;
  // The operands that load together, while the products before them run.
  static constexpr int kBatchLoads = 8 / kLoadBlocks;
  static constexpr int kKeyLoads = kHeadSize / 16 / kLoadBlocks,
                       kLines = kValueBlocks / kLoadBlocks;
  using Batch = Array<Array<FragmentA, kLoadBlocks>, kBatchLoads>;
  using Chunk = Array<uint32, 4>;
  using Weights = SharedTile<Operand, kRows, Ring::kTokens>;
  using Columns = float[kRows];  // In the order of `place`.

  struct Shared {
    SharedTile<Operand, kRows, kHeadSize> queries;
    Weights weights[2];  // A slower warp may still be multiplying by the last ones.
    Columns factors, references, corrections, of_warps[4];
  };
  static_assert(sizeof(Shared) == kGroupBytes);

  TK_DEVICE static int thread() { return threadIdx.y * kWarpSize + threadIdx.x; }
  TK_DEVICE bool is_token(int column) const {
    return first_row_ + column < piece_.sequence.drafts * p_.group.value;
  }

  // Or the compiler would keep the descriptor of every product in registers.
  template <class Tile>
  TK_DEVICE static const Tile& found_anew(const Tile& tile) {
    return *static_cast<const Tile*>(__cvta_shared_to_generic(uniform(shared_address(&tile))));
  }

  // A lane's four columns are neighbours.
  TK_DEVICE static int place(int column) {
    return (column & 1) | (column & 6) << 1 | (column & 8) >> 2;
  }
  TK_DEVICE static PerColumn read(const Columns& columns) {
    return load_shared<float, 4>(shared_address(columns + threadIdx.x % 4 * 4));
  }

  // After a barrier, `of_warps` gives what each warp had for a column.
  TK_DEVICE void pass_on(const PerColumn& values) const {
    if (threadIdx.x < 4)
      store_shared(shared_address(shared_.of_warps[threadIdx.y] + 4 * threadIdx.x), values);
  }
  TK_DEVICE Array<float, 4> of_warps(int column) const {
    return map(Array<int, 4>{{0, 1, 2, 3}},
               [&](int warp) { return shared_.of_warps[warp][place(column)]; });
  }

  TK_DEVICE static int query_channel(int chunk) {
    return 16 * (chunk / 2 * kRowLanes + thread() % kRowLanes) + chunk % 2 * 8;
  }

  TK_DEVICE void load_queries(bool is_aligned) {
    const int column = thread() / kRowLanes, width = is_token(column) ? p_.kv.head_size : 0;
    const Row q = p_.row_of(p_.q, piece_.sequence.place, head_, first_row_ + column);
    clear(queries_);
    if (__builtin_expect(!is_aligned, 0)) {
#pragma unroll
      for (int i = 0; i < 2 * kQueryBlocks; ++i) {
#pragma unroll 1
        for (int pair = 0; pair < 4 && query_channel(i) < width; ++pair) {
          const auto at = [&](int k) {
            return read_element<uint16>(q.address(query_channel(i) + 2 * pair + k));
          };
          const Chunk& old = queries_[i];
          queries_[i] = {{old[1], old[2], old[3], at(0) | uint32(at(1)) << 16}};
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kQueryBlocks; ++i) {
      load_if(is_aligned && query_channel(i) < width, queries_[i],
              reinterpret_cast<const uint32*>(q.data + 2 * query_channel(i)));
    }
  }

  // Of this warp's 16 keys, or of its channels in each line of 128 bytes of all values.
  template <bool kIsValues>
  TK_DEVICE static Batch load_batch(Ring::Matrix matrix, int first) {
    kIsValues ? matrix.lane_address ^= 32 * threadIdx.y
              : matrix.lane_address += 16 * threadIdx.y * Ring::kRowBytes;
    Batch batch{};
#pragma unroll
    for (int i = first; i < first + kBatchLoads && (kIsValues || i < kKeyLoads); ++i) {
      batch[i - first] = kIsValues ? matrix.load<true>(i / kLines, i % kLines * kSlices)
                                   : matrix.load<false>(0, i);
      pin(batch[i - first]);
    }
    return batch;
  }

  // Starts `multiply(i, operands)` for each load i of a matrix, whose first batch is given.
  template <bool kIsValues, class Multiply>
  TK_DEVICE static void in_batches(Ring::Matrix matrix, Batch batch, Multiply multiply) {
    constexpr int kLoads = kIsValues ? 4 * kLines : kKeyLoads;
#pragma unroll
    for (int first = 0; first < kLoads; first += kBatchLoads) {
      if (first > 0) batch = load_batch<kIsValues>(matrix, first);
#pragma unroll
      for (int i = 0; i < kBatchLoads && first + i < kLoads; ++i) pin(batch[i]);
      begin_products();
#pragma unroll
      for (int i = 0; i < kBatchLoads && first + i < kLoads; ++i) multiply(first + i, batch[i]);
      commit_products();
      wait_for_products<1>();
    }
  }

  TK_DEVICE void start_scores(Scores& scores, Ring::Matrix k, const Batch& first) const {
    const auto& queries = found_anew(shared_.queries);
    in_batches<false>(k, first, [&](int i, const auto& keys) {
      multiply_rows(scores, keys, queries, 16 * kLoadBlocks * i, i > 0);
    });
  }

  TK_DEVICE void pin_output() {
#pragma unroll
    for (int m = 0; m < kValueBlocks; ++m) pin(output_[m]);
  }

  TK_DEVICE void start_output(const Weights& weights, Ring::Matrix v, const Batch& first) {
    pin_output();
    in_batches<true>(v, first, [&](int i, const auto& values) {
#pragma unroll
      for (int b = 0; b < kLoadBlocks; ++b) {
        multiply_rows(output_[i % kLines * kLoadBlocks + b], Array<FragmentA, 1>{{values[b]}},
                      weights, i / kLines * 16, true);
      }
    });
  }

  // All warps' weights are there when it returns.
  TK_DEVICE void weigh(Scores& scores, int first_key, const Weights& weights) {
    const bool needs_mask = first_key + Ring::kTokens > seen_by_all_;
    const PerColumn factors = read(shared_.factors);
    // Most tiles have weights that stay small under the references so far.
    PerColumn sums;
    const bool is_usual =
        !needs_mask && first_key > piece_.begin &&
        !warpgroup_any(threadIdx.z, !exponentiate(scores, factors, weights, sums));
    if (__builtin_expect(!is_usual, 0)) {
      scores.each([&](float& score, int, int j) { score *= factors[j]; });
      if (needs_mask) mask(scores, first_key + 16 * threadIdx.y);
      raise_references(scores);
      exponentiate(scores, filled<PerColumn>(1), weights, sums);
      Ring::sync();
    }
    sums_ += sums;
  }

  // Stores 2^(logit - reference), and gives the sums over this lane's keys. Returns whether none is
  // too large.
  TK_DEVICE bool exponentiate(Scores scores, const PerColumn& factors, const Weights& weights,
                              PerColumn& sums) const {
    const uint32 address = weights.address(threadIdx.x / 16 * 8 + threadIdx.x % 8,
                                           16 * threadIdx.y + threadIdx.x / 8 % 2 * 8);
    const PerColumn references = read(shared_.references);
    scores.each([&](float& score, int i, int j) {
      score = fast_exp2(fmaf(score, factors[j], -references[j]));
      sums[j] = i ? sums[j] + score : score;
    });
    store_matrices<true>(address, as_left_factor<Operand>(scores)[0]);
    publish_shared();
    return fold(sums, Sum{}) <= float(1 << int(kTop));
  }

  TK_DEVICE void mask(Scores& scores, int first_key) const {
    scores.each([&](float& score, int i, int j) {
      const int end = seen_by_all_ + p_.draft_of(first_row_ + Scores::column(j));
      if (first_key + Scores::row(i) >= end) score = -INFINITY;
    });
  }

  TK_DEVICE void raise_references(const Scores& logits) {
    pass_on(column_max(logits));
    Ring::sync();
    if (thread() < kRows) {
      float& reference = shared_.references[place(thread())];
      const float raised = fmaxf(reference, fold(of_warps(thread()), Max{}) - (kTop - 8));
      shared_.corrections[place(thread())] = fast_exp2(reference - raised);
      reference = raised;
    }
    Ring::sync();
    const PerColumn corrections = read(shared_.corrections);
#pragma unroll
    for (int m = 0; m < kValueBlocks; ++m)
      output_[m].each([&](float& value, int, int j) { value *= corrections[j]; });
    sums_ *= corrections;
  }

  const AttentionParams& p_;
  const Piece& piece_;
  const int head_, first_row_;
  const int seen_by_all_;  // The keys before this one. A latent call has no window and no padding.
  float* const staged_;
  Shared& shared_;
  Array<Chunk, 2 * kQueryBlocks> queries_;
  Scores output_[kValueBlocks] = {};
  PerColumn sums_{};
};

}  // namespace tvm_kernels::cuda
