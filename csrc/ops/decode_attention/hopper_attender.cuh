// A warpgroup that attends from 64 query rows, and sums up to 256 channels of the values. Wider
// values take two. Those score the tiles in turn and pass each other the weights.
#pragma once

#include "ops/decode_attention/hopper_softmax.cuh"

namespace tvm_kernels::cuda {

template <class Shape>
class HopperAttender {
 public:
  TK_DEVICE explicit HopperAttender(const HopperWarp<Shape>& warp)
      : w_(warp), signals_(warp.signals()) {}

  /// A piece's queries arrive while the results of the one before are stored.
  TK_DEVICE void run() {
    RowTargets target;
    bool is_part;
    for (uint32 number = 0;; ++number) {
      signals_.posted.wait(number);
      const Piece& piece = signals_.pieces[number % Shape::kPieces];
      const int begin = uniform(piece.begin), end = uniform(piece.end);
      if (begin < end && w_.group == 0) start_queries(piece.sequence);
      if (number > 0) store(target, is_part);
      if (begin == end) return;
      target = attend(piece, begin, end), is_part = uniform(piece.slot) >= 0;
      signals_.posted.release(number);
      sync();
    }
  }

 private:
  using T = typename Shape::T;
  using Softmax = HopperSoftmax<Shape>;
  using Scores = typename Softmax::Scores;
  using PerRow = typename Softmax::PerRow;
  static constexpr int kKeys = HopperDecodePlan::kKeys, kValueRing = Shape::kRings - 1;
  static constexpr int kChannels = Shape::kValueSize / Shape::kAttenders;
  static constexpr bool kTakesTurns = Shape::kAttenders == 2;
  using Fragments = typename Softmax::Fragments;
  using Values = SharedTile<T, kKeys, kChannels>;

  TK_DEVICE void sync() const { sync_warps(1 + w_.worker, 4 * Shape::kAttenders); }

  TK_DEVICE void start_queries(const Sequence& s) const {
    const AttentionParams& p = w_.p;
    const int row = w_.first_row + threadIdx.x % 16;
    const bool is_token = row < s.drafts * p.group.value;
    WarpRows<typename Shape::Matrix, 2>(w_.matrices().queries, w_.index)
        .start_copying(is_token ? p.row_of(p.q, s.index, w_.head, row).data : nullptr,
                       p.kv.head_size, p.q.step, w_.plan.query_bytes);
    commit_copies();
  }

  // Returns what one step of each row is worth.
  TK_DEVICE PerRow await_queries() const {
    PerRow units = filled<PerRow>(1);
    wait_for_copies();
    if (kSame<T, float16> && w_.p.q.dtype == DType::kBFloat16) {
      sync();
      QueryUnit own[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        own[i] = unit_of_query(16 * w_.index + Scores::row(i)), units[i] = own[i].value();
      sync();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i % Shape::kAttenders == w_.group)
          convert_query(16 * w_.index + Scores::row(i), own[i]);
      }
    }
    publish_shared();
    sync();
    return units;
  }

  // `f(address, values)` for this lane's part of a bfloat16 query, which its quad shares.
  template <class F>
  TK_DEVICE void each_chunk(int row, F f) const {
#pragma unroll 2
    for (int column = threadIdx.x % 4 * 8; column < Shape::Matrix::kColumns; column += 32) {
      const uint32 address = w_.matrices().queries.address(row, column);
      f(address, cast<float>(load_shared<bfloat16, 8>(address)));
    }
  }

  TK_DEVICE QueryUnit unit_of_query(int row) const {
    float largest = 0;
    each_chunk(row, [&](uint32, const Array<float, 8>& values) {
      largest = Max{}(largest, largest_magnitude(values));
    });
    return QueryUnit::of(warp_max(largest, 4));
  }

  TK_DEVICE void convert_query(int row, QueryUnit unit) const {
    each_chunk(row, [&](uint32 address, const Array<float, 8>& values) {
      store_shared(address, cast<float16>(values * unit.inverse()));
    });
  }

  // Keeps the stage of the last values, for `store`.
  TK_DEVICE RowTargets attend(const Piece& piece, int begin, int end) {
    Softmax softmax(w_, piece.sequence, await_queries());
    bool is_own = !kTakesTurns || w_.group == 0;
#pragma unroll 1
    for (int key = begin;; key += kKeys, is_own ^= kTakesTurns) {
      const bool is_last = key + kKeys == end;
      Fragments fragments;
      PerRow correction;
      if (is_own) {
        Scores scores;
        multiply_keys(scores, turn_);
        correction = softmax.weigh(scores, key, key == begin, fragments);
        if constexpr (kTakesTurns) send(fragments, softmax);
      } else if constexpr (kTakesTurns) {
        correction = receive(fragments, softmax);
      }
      multiply_values(fragments, correction, key > begin);
      if (is_last) break;
      release_as_warp(signals_.rings[kValueRing], turn_++);
    }
    const uint32 met_bad_page =
        load_shared<uint32, 1>(shared_address(signals_.met_bad_page[turn_ % Shape::kStages]))[0];
    return softmax.finish(piece, met_bad_page || !piece.sequence.is_valid);
  }

  // Products do not see the loader's writes without the fence.
  TK_DEVICE void await_stage(int ring, uint32 turn) const {
    signals_.rings[ring].wait(turn);
    publish_shared();
  }

  TK_DEVICE void multiply_keys(Scores& scores, uint32 turn) const {
    await_stage(0, turn);
    begin_products();
    multiply_rows(scores, w_.matrices().queries, 0, w_.matrices().stages[0][turn % Shape::kStages],
                  false);
    commit_products();
    wait_for_products(scores);
    if (Shape::kRings == 2) release_as_warp(signals_.rings[0], turn);
  }

  // The weights need no release: whoever sends the next has read these, or passed `sync`.
  TK_DEVICE void send(const Fragments& fragments, const Softmax& softmax) const {
    Weights& weights = signals_.weights[w_.index];
    __syncwarp();
#pragma unroll
    for (int k = 0; k < fragments.kSize; ++k) weights.fragments[k][threadIdx.x] = fragments[k];
    softmax.pass_on(weights);
    signals_.has_weights[w_.index].arrive();
  }

  TK_DEVICE PerRow receive(Fragments& fragments, Softmax& softmax) const {
    const Weights& weights = signals_.weights[w_.index];
    if (Shape::kRings == 1) await_stage(0, turn_);
    signals_.has_weights[w_.index].wait(turn_);
#pragma unroll
    for (int k = 0; k < fragments.kSize; ++k) fragments[k] = weights.fragments[k][threadIdx.x];
    return softmax.take_over(weights);
  }

  TK_DEVICE const Values& values() const {
    const auto& stage = w_.matrices().stages[kValueRing][turn_ % Shape::kStages];
    return reinterpret_cast<const Values*>(&stage)[w_.group];
  }

  TK_DEVICE void multiply_values(Fragments& fragments, const PerRow& correction, bool accumulates) {
    if (__any_sync(kAllLanes, accumulates & ((correction[0] != 1) | (correction[1] != 1))))
      sums_.each([&](float& sum, int i, int) { sum *= correction[i]; });
    if (Shape::kRings == 2) await_stage(kValueRing, turn_);
    begin_products(fragments, sums_);
    multiply(sums_, fragments, values(), accumulates);
    commit_products();
    wait_for_products(fragments, sums_);
  }

  // A result passes through this warpgroup's last values, so that it is stored in whole lines. A
  // warp has room there for its 16 rows in 16 bits, or for 8 in float32.
  TK_DEVICE void store(const RowTargets& target, bool is_part) {
    const AttentionParams& p = w_.p;
    if (w_.first_row < p.rows) {
      scale_sums(target);
      if (is_part) {
        store_part(target);
      } else if (p.has_packed_out) {
        kSame<T, float16>&& p.out.dtype == DType::kFloat16 ? stage_rounded<float16>()
                                                           : stage_rounded<bfloat16>();
        copy_staged(target);
      } else {
#pragma unroll 1
        for (int first = 0; first < 16; first += 8) {
          first == 0 ? stage_floats(0) : stage_floats(1);
          convert_staged(target, first);
        }
      }
    }
    sync();
    release_as_warp(signals_.rings[kValueRing], turn_++);
  }

  TK_DEVICE void scale_sums(const RowTargets& target) {
    const PerRow factors = map(Array<int, 2>{{0, 1}}, [&](int i) {
      return __shfl_sync(kAllLanes, target.factor, RowTargets::lane_of(Scores::row(i)));
    });
    sums_.each([&](float& sum, int i, int) { sum *= factors[i]; });
    // A row that saw no key gives zeros, whatever the values of the other rows' keys.
    if (__builtin_expect(__any_sync(kAllLanes, target.factor == 0), 0))
      sums_.each([&](float& sum, int i, int) { sum = factors[i] == 0 ? 0 : sum; });
  }

  // A quad's floats fill a sector.
  TK_DEVICE void store_part(const RowTargets& target) const {
    const int first = w_.group * kChannels + Scores::column(0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* row = reinterpret_cast<float*>(target.address_of(Scores::row(i)));
      const int width = row ? w_.p.value_size() - first : 0;
#pragma unroll
      for (int j = 0; j < kChannels / 4; j += 2) {
        if (4 * j < width)
          device::store(row + first + 4 * j, Array<float, 2>{{sums_.at(i, j), sums_.at(i, j + 1)}});
      }
    }
  }

  // Of a row of kSize-byte elements. Neither a column's writes nor a row's reads share banks.
  template <int kSize>
  TK_DEVICE uint32 staged(uint32 row, uint32 byte) const {
    return values().panel(0) + 32 * kChannels * w_.index + row * kChannels * kSize +
           (byte ^ row % 4 * 32 ^ (row & 4) * 4);
  }
  TK_DEVICE static uint32 moved(uint32 address, int bytes) {
    return (address ^ bytes % 128) + bytes / 128 * 128;
  }

  template <class Out>
  TK_DEVICE void stage_rounded() const {
    const uint32 first = staged<2>(threadIdx.x % 16, threadIdx.x / 16 * 16);
    const auto blocks = as_left_factor<Out>(sums_);
#pragma unroll
    for (int b = 0; b < blocks.kSize; ++b) store_matrices(moved(first, 32 * b), blocks[b]);
    __syncwarp();
  }

  TK_DEVICE void stage_floats(int i) const {
    const uint32 first = staged<4>(threadIdx.x / 4, threadIdx.x % 4 * 8);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kChannels / 4; j += 2)
      store_shared(moved(first, 16 * j), Array<float, 2>{{sums_.at(i, j), sums_.at(i, j + 1)}});
    __syncwarp();
  }

  TK_DEVICE void copy_staged(const RowTargets& target) const {
    constexpr int kLanesPerRow = kChannels / 8, kStepRows = kWarpSize / kLanesPerRow, kBatch = 4;
    const int own = threadIdx.x % kLanesPerRow * 8, column = w_.group * kChannels + own;
#pragma unroll
    for (int first = 0; first < 16; first += kBatch * kStepRows) {
      char* rows[kBatch];
      Array<uint32, 4> vectors[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int row = first + k * kStepRows + threadIdx.x / kLanesPerRow;
        rows[k] = target.address_of(row);
        vectors[k] = load_shared<uint32, 4>(staged<2>(row, 2 * own));
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (rows[k] && column < w_.p.value_size())
          device::store(reinterpret_cast<uint32*>(rows[k]) + column / 2, vectors[k]);
      }
    }
  }

  // For a result of any dtype and stride.
  TK_DEVICE void convert_staged(const RowTargets& target, int first_row) const {
#pragma unroll 1
    for (int i = 8 * threadIdx.x; i < 8 * kChannels; i += 8 * kWarpSize) {
      const int row = i / kChannels, own = i % kChannels, column = w_.group * kChannels + own;
      char* address = target.address_of(first_row + row);
      const Array<Array<float, 4>, 2> halves{{load_shared<float, 4>(staged<4>(row, 4 * own)),
                                              load_shared<float, 4>(staged<4>(row, 4 * own + 16))}};
      if (address && column < w_.p.value_size())
        store_output(w_.p, address + column * w_.p.out.step, bit_cast<Array<float, 8>>(halves));
    }
  }

  const HopperWarp<Shape>& w_;
  typename Shape::Signals& signals_;
  uint32 turn_ = 0;
  Tile<1, kChannels / 8> sums_;
};

}  // namespace tvm_kernels::cuda
