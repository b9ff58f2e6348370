// The warpgroup that finds a worker's pieces, and fills its rings. It copies with `cp.async`, not
// TMA, so pages may have any size, and rows beside the sequence arrive as zeros.
#pragma once

#include "attention/page_window.cuh"
#include "ops/decode_attention/hopper_shared.cuh"
#include "ops/decode_attention/prefetch.cuh"

namespace tvm_kernels::cuda {

/// Of a cache whose elements have kSize bytes. Each warp takes 16 keys of a tile.
template <class Shape, int kSize>
class HopperLoader {
 public:
  TK_DEVICE explicit HopperLoader(const HopperWarp<Shape>& warp)
      : w_(warp), p_(warp.p), signals_(warp.signals()) {}

  TK_DEVICE void run() {
    Schedule schedule(p_, w_.plan.schedule, w_.share);
    Piece piece;
    const auto prefetch = [&](const Piece& guessed) {
      prefetch_queries(guessed);
      prefetch_keys(p_, guessed, w_.head, w_.plan.kKeys, {w_.index, 4});
    };
    for (bool is_found = schedule.start(piece, nullptr, prefetch); is_found || schedule.next(piece);
         is_found = false) {
      PageWindow<4> window(p_, piece, w_.plan.run_log2, w_.index);
      post(piece);
      if (loaded_ > 0) prefetch_queries(piece);
      const int end = uniform(piece.end);
#pragma unroll 1
      for (int first = uniform(piece.begin) + 16 * w_.index; first < end; first += w_.plan.kKeys) {
        if (__builtin_expect(uniform(window.is_spent(first)), 0)) window.move_on();
        const int key = first + threadIdx.x % 16;
        const KeyPlace place = window.find(key);
        const bool met_bad_page = window.met_bad_page();
#pragma unroll
        for (int ring = 0; ring < Shape::kRings; ++ring) {
          const char* row =
              (ring ? p_.kv.v : p_.kv.k).address(uint32(place.page), place.token, w_.head);
          load(ring, window.holds(key) ? row : nullptr, met_bad_page);
        }
      }
    }
    commit_copies();
    wait_for_copies();
    if constexpr (kSize == 1 && kLag > 0) {
      for (int i = max(loaded_ - kLag, 0); i < loaded_; ++i) widen(i);
    }
    post({});
  }

 private:
  using Rows = WarpRows<typename Shape::Matrix, kSize>;
  // The 8-bit matrices in flight while one is widened. Two more stages are left to the products.
  static constexpr int kLag = std::max(Shape::kRings * Shape::kStages - 3, 0);

  TK_DEVICE void post(const Piece& piece) {
    if (w_.index > 0) return;
    Barrier& is_posted = signals_.posted.acquire(pieces_);
    if (threadIdx.x == 0) signals_.pieces[pieces_ % Shape::kPieces] = piece, is_posted.arrive();
    __syncwarp();
    ++pieces_;
  }

  // Into L2. Two lanes, 16 apart, share a row.
  TK_DEVICE void prefetch_queries(const Piece& piece) const {
    const int row = w_.first_row + threadIdx.x % 16, first = threadIdx.x / 16 * 128;
    const int bytes = row < p_.rows && p_.q.step == 2 ? 2 * p_.kv.head_size : 0;
    const char* query = p_.row_of(p_.q, piece.sequence.index, w_.head, row).data;
#pragma unroll
    for (int byte = 0; byte < 2 * Shape::Matrix::kColumns; byte += 256) {
      if (first + byte < bytes) prefetch_l2(query + first + byte);
    }
  }

  TK_DEVICE void load(int ring, const char* own_row, bool met_bad_page) {
    const uint32 turn = uint32(loaded_) / Shape::kRings, stage = turn % Shape::kStages;
    Barrier& is_full = signals_.rings[ring].acquire(turn);
    Rows(w_.matrices().stages[ring][stage], w_.index)
        .start_copying(own_row, p_.kv.head_size, kSize, w_.plan.copy_bytes);
    if (ring == Shape::kRings - 1 && threadIdx.x == 0)
      signals_.met_bad_page[stage][w_.index] = met_bad_page;
    if constexpr (kSize == 2) {
      is_full.arrive_after_copies();
      is_full.arrive();
    } else {
      commit_copies();
      wait_for_copies<kLag>();
      if (loaded_ >= kLag) widen(loaded_ - kLag);
    }
    ++loaded_;
  }

  TK_DEVICE void widen(uint32 matrix) const {
    const uint32 ring = matrix % Shape::kRings, turn = matrix / Shape::kRings;
    const Rows rows(w_.matrices().stages[ring][turn % Shape::kStages], w_.index);
    p_.kv.dtype == DType::kInt8 ? rows.template widen<int8>() : rows.template widen<float8_e4m3>();
    signals_.rings[ring].full(turn).arrive();
    __syncwarp();
  }

  const HopperWarp<Shape>& w_;
  const AttentionParams& p_;
  typename Shape::Signals& signals_;
  int loaded_ = 0;  // Matrices.
  uint32 pieces_ = 0;
};

}  // namespace tvm_kernels::cuda
