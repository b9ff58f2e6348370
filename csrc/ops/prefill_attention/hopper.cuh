// The kernel for sm_90a. A block stays for many works. Its first warpgroup finds and loads them.
// The next ones each take 64 rows, and take turns at the tensor cores, so that one's softmax runs
// under another's products.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "ops/prefill_attention/hopper_producer.cuh"
#include "ops/prefill_attention/query_rows.cuh"

namespace tvm_kernels::cuda {

/// A step starts the values of one tile of keys and the scores of the next, which may be of the
/// next work. So the tensor cores do not drain between works.
template <class Shape>
class HopperConsumer {
 public:
  TK_DEVICE HopperConsumer(const PrefillParams& p, const HopperPlan& plan,
                           typename Shape::Shared& shared, int index)
      : shared_(shared),
        index_(index),
        logits_(p, plan.tiling, plan.logits, first_row()),
        rows_(p, plan.tiling, plan.logits, first_row()) {}

  TK_DEVICE void run() {
    if (!begin_work()) return;
    if (index_ == Shape::kConsumers - 1) pass_turn();
    shared_.keys.wait(turn_);
    await_turn();
    start_scores();
    pass_turn();
    finish_scores();

    bool has_sums = false;
    for (;;) {
      weigh(has_sums);
      const bool work_ends = tiles_left_ == 0;
      if (work_ends && (++work_turn_, !begin_work())) break;
      shared_.values.wait(turn_ - 1);
      await_turn();
      start_values(has_sums);
      shared_.keys.wait(turn_);
      start_scores();
      pass_turn();
      wait_for_products<1>(sums_, weights_);
      release_as_warp(shared_.values, turn_ - 1);
      if (work_ends) end_work();
      has_sums = !work_ends;
      finish_scores();
    }
    shared_.values.wait(turn_ - 1);
    start_values(has_sums);
    wait_for_products(sums_, weights_);
    end_work();
    if (index_ == 0) await_turn();  // The last one that was passed.
  }

 private:
  using T = typename Shape::T;
  using Logits =
      LogitMaker<1, Shape::kKind != HopperKind::kUsual, Shape::kKind == HopperKind::kSpecial>;
  static constexpr int kKeyBlocks = Shape::kKeys / 8;

  TK_DEVICE static int first_row() { return 16 * (threadIdx.x / kWarpSize - 4); }
  TK_DEVICE const Work& work(uint32 turn) const { return shared_.works[shared_.work.stage(turn)]; }

  TK_DEVICE bool begin_work() {
    tiles_left_ = uniform(shared_.await_work(work_turn_).key_tiles);
    if (tiles_left_ == 0) return false;
    key_ = work(work_turn_).first_key;
    shared_.queries.wait(work_turn_);
    return true;
  }

  TK_DEVICE void end_work() {
    rows_.store<T, true>(sums_, work(work_turn_ - 1), totals_);
    totals_ = {};
    shared_.work.release(work_turn_ - 1);
  }

  // Barrier 1 + i has warpgroup i, which waits, and the one before it.
  TK_DEVICE void await_turn() const { sync_warps(1 + index_, 8); }
  TK_DEVICE void pass_turn() const {
    arrive_at_warps(index_ + 1 == Shape::kConsumers ? 1 : 2 + index_, 8);
  }

  TK_DEVICE void start_values(bool accumulates) {
    begin_products(sums_, weights_);
    const auto& values = shared_.v[shared_.values.stage(turn_ - 1)];
    if constexpr (Shape::kWidens && Shape::Values::kColumns == 256) {
      // One instruction may not name more registers than a thread has at its launch.
      const auto* halves = reinterpret_cast<const SharedTile<T, Shape::kKeys, 128>*>(&values);
      auto* half_sums = reinterpret_cast<Tile<1, 16>*>(&sums_);
      multiply(half_sums[0], weights_, halves[0], accumulates);
      multiply(half_sums[1], weights_, halves[1], accumulates);
    } else {
      multiply(sums_, weights_, values, accumulates);
    }
    commit_products();
  }

  TK_DEVICE void start_scores() {
    begin_products();
    multiply_rows(scores_, shared_.q[shared_.queries.stage(work_turn_)], 64 * index_,
                  shared_.k[shared_.keys.stage(turn_)], false);
    commit_products();
  }

  TK_DEVICE void finish_scores() {
    outlook_ = logits_.template look_at<Shape::kKeys>(work(work_turn_), key_, [&] {
      return __any_sync(kAllLanes,
                        lane_index() == 0 && shared_.has_key_terms[shared_.keys.stage(turn_)]);
    });
    wait_for_products(scores_);
    release_as_warp(shared_.keys, turn_++);
    --tiles_left_;
  }

  TK_DEVICE void weigh(bool has_sums) {
    if (tiles_left_ == 0) release_as_warp(shared_.queries, work_turn_);
    logits_.apply(scores_, work(work_turn_), key_, outlook_);
    weights_ = rows_.weigh_by_trial<T>(scores_, totals_, sums_, has_sums);
    key_ -= Shape::kKeys;
  }

  typename Shape::Shared& shared_;
  const int index_;
  const Logits logits_;
  const QueryRows<1> rows_;
  uint32 work_turn_ = 0, turn_ = 0;  // The latter is that of the next keys.
  int tiles_left_, key_;
  QueryRows<1>::Totals totals_;
  typename Logits::template Outlook<Shape::kKeys> outlook_;
  Tile<1, kKeyBlocks> scores_;
  Array<FragmentA, kKeyBlocks / 2> weights_;
  Tile<1, Shape::Values::kColumns / 8> sums_{};
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    hopper_kernel(const __grid_constant__ PrefillParams p,
                  const __grid_constant__ HopperPlan plan) {
  extern __shared__ __align__(1024) char shared_tiles[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(shared_tiles);
  if (decode_left_nothing(p)) return;
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  const int warp = uniform(threadIdx.x / kWarpSize);
  const HopperProducer<Shape> producer(p, plan, shared);
  if (warp < 4) {
    lower_registers<Shape::kProducerRegisters>();
    if (warp == 0) producer.find_works();
    if (warp == 1 || warp == 2) producer.load(warp == 1);
    if (warp == 3 && !Shape::kWidens) producer.prepare_values();
  } else if (Shape::kWidens && warp / 4 > Shape::kConsumers) {
    lower_registers<Shape::kWidenerRegisters>();
    producer.widen(warp % 4);
  } else {
    raise_registers<Shape::kConsumerRegisters>();
    HopperConsumer<Shape>(p, plan, shared, warp / 4 - 1).run();
  }
}

}  // namespace tvm_kernels::cuda
