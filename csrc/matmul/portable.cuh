// The product for every GPU, format and layout, within the 99 KB of shared memory that all have.
// `cp.async` fills a ring of stages, and each warp multiplies its part of them with `mma.sync`.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "matmul/portable_results.cuh"
#include "matmul/portable_sums.cuh"

namespace tvm_kernels::cuda::portable {

template <int kBytes>
using BitsOf =
    std::conditional_t<kBytes == 1, uint8, std::conditional_t<kBytes == 2, uint16, uint32>>;

/// Each step multiplies one stage, and starts the copies of the step that is kAhead later.
template <class S>
TK_DEVICE void sum_piece(const MatmulParams& p, const Plan& plan, const Work& work, uint32 stages,
                         WarpSums<S>& sums) {
  using Codes = std::conditional_t<
      S::kTransposed, TransposedSource<typename S::WeightTile>,
      WeightSource<typename S::WeightTile, BitsOf<ceil_div(S::kWeightBits, 8)>, S::kHasNibbles>>;
  using Tokens = TokenSource<typename S::XTile, BitsOf<sizeof(typename S::X)>>;
  constexpr int kAhead = S::kStages - 1, kPauses = WarpSums<S>::kPauses;
  const int piece_steps = plan.split.piece_inputs / S::kInputs, first = work.piece * piece_steps;
  const int end = min(first + piece_steps, int(ceil_div<int64_t>(p.inputs, S::kInputs)));

  TileCopier<Codes, S::kThreads> weights({p, plan, work}, plan.weight_alignment, end, 0);
  TileCopier<Tokens, S::kThreads> x({p, work}, plan.x_alignment, end, S::WeightTile::kBytes);
  GroupTables<S> tables(p, work, stages + S::kStages * S::kStageBytes);
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
  for (int step = first; step <= first + kAhead && !p.routing; ++step) weights.prefetch(step);
#endif
  wait_for_previous_kernel();
  release_next_kernel();
  if (first == end) return;
  if (S::kIsScaled) tables.fetch(first * S::kSpans);

  const int usual_end = kept(min(weights.usual_end(), x.usual_end()));
  uint32 stage = stages;
#pragma unroll 1
  for (int step = first - kAhead; step < end; ++step) {
    // The stage of the step before is free after the barrier, and that of this step follows it.
    const uint32 free = stage;
    const int ahead = step + kAhead;
    stage = stage == stages + kAhead * S::kStageBytes ? stages : stage + S::kStageBytes;
    const auto copy_share = [&](int pause) {
#pragma unroll
      for (int i = pause; i < weights.kCopies + x.kCopies; i += kPauses)
        i < weights.kCopies ? weights.copy(free, ahead, i)
                            : x.copy(free, ahead, i - weights.kCopies);
    };
    if (step < first) {
#pragma unroll
      for (int pause = 0; pause < kPauses; ++pause) copy_share(pause);
    } else {
      wait_for_copies<kAhead - 1>();
      __syncthreads();
      if (S::kIsScaled) tables.advance(step * S::kSpans, first * S::kSpans);
      sums.add(stage, step * S::kSpans, tables, copy_share);
    }
    if (ahead >= usual_end && ahead < end)
      weights.copy_unusual(free, ahead), x.copy_unusual(free, ahead);
    commit_copies();
  }
  sums.finish(first * S::kSpans, tables);
}

/// The sums pass through shared memory, where a thread finds four outputs with their gate and up.
template <class S>
TK_DEVICE void store_sums(const MatmulParams& p, const Plan& plan, const Work& work, uint32 table,
                          WarpSums<S>& sums) {
  const auto place = [&](int token, int row) { return table + 4 * (token * S::kSumsPitch + row); };
  const bool is_piece = plan.split.pieces > 1, joins = p.is_gated && !is_piece;
  const int fours_log2 = std::countr_zero<unsigned>(S::kRows / 4) - joins;
  const int four = threadIdx.x & ((1 << fours_log2) - 1);
  const int64_t output = work.first_output + 4 * four;
  const bool exists = is_piece || output < p.outputs;
  const FourOutputs outputs(p, plan, work.expert, output < p.outputs ? output : 0);

#pragma unroll 1
  for (int first = 0; first < work.tokens; first += S::kPassTokens) {
    __syncthreads();
    sums.tile.each([&](float sum, int i, int j) {
      if ((sums.first_token() + j / 2 * 8) / S::kPassTokens != first / S::kPassTokens) return;
      int row = sums.first_row() + threadIdx.x % 32 / 4 + 8 * i;
      if (S::kTransposed && plan.is_interleaved) row = row / 2 + row % 2 * (S::kRows / 2);
      const int token = j / 2 * 8 % S::kPassTokens + threadIdx.x % 4 * 2 + j % 2;
      if constexpr (S::kHasZeros) sum *= 1 / kInt4Unit<typename S::X>;
      store_shared(place(token, row), Array<float, 1>{{sum}});
    });
    __syncthreads();
    const int count = exists ? min(work.tokens - first, S::kPassTokens) : 0;
#pragma unroll 1
    for (int i = threadIdx.x >> fours_log2; i < count; i += S::kThreads >> fours_log2) {
      const int64_t token = work.first_token + first + i;
      const Four values = load_shared<float, 4>(place(i, 4 * four));
      if (is_piece) {
        piece_sums(p, plan, work.piece, token, work.output_tile)[four] = values;
      } else {
        outputs.store(token, values,
                      joins ? load_shared<float, 4>(place(i, 4 * four + S::kRows / 2)) : Four{});
      }
    }
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    product_kernel(const __grid_constant__ MatmulParams p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char shared_tiles[];
  if (p.routing) wait_for_previous_kernel();
  const Work work = Work::of_block<S::kTileSize>(p, plan);
  if (work.tokens <= 0) return;
  WarpSums<S> sums;
  const uint32 shared = kept(shared_address(shared_tiles));
  sum_piece(p, plan, work, shared, sums);
  store_sums(p, plan, work, shared, sums);
}

template <class X, Weights kWeights, TileSize kSize>
void launch_if_planned(const MatmulParams& p, const Plan& plan, const Launcher& launcher) {
  if constexpr (has_tile(kSize, kWeights, sizeof(X))) {
    if (plan.weights != kWeights || plan.size != kSize) return;
    using S = Shape<X, kWeights, kSize>;
    const auto variant = [&] {
      constexpr const char* kNames[] = {"plain",  "transposed", "int8", "int8 groups",
                                        "float8", "int4",       "mxfp4"};
      return concat("portable<", name_of(p.x.dtype), ", ", kNames[int(kWeights)], ", ", S::kRows,
                    "x", S::kTokens, ">");
    };
    launcher.launch(
        product_kernel<S>,
        {.blocks = plan.blocks(), .threads_x = S::kThreads, .shared_bytes = S::kSharedBytes},
        variant, p, plan);
  }
}

/// The plan's weights are among kWeights.
template <class X, Weights... kWeights>
void launch(const MatmulParams& p, const Plan& plan, const Launcher& launcher) {
  (launch_if_planned<X, kWeights, TileSize::kLeast>(p, plan, launcher), ...);
  (launch_if_planned<X, kWeights, TileSize::kFew>(p, plan, launcher), ...);
  (launch_if_planned<X, kWeights, TileSize::kSeveral>(p, plan, launcher), ...);
  (launch_if_planned<X, kWeights, TileSize::kSome>(p, plan, launcher), ...);
  (launch_if_planned<X, kWeights, TileSize::kMany>(p, plan, launcher), ...);
}

template <class T>
void launch_16_bit(const MatmulParams& p, const Plan& plan, const Launcher& launcher) {
  using enum Weights;
  launch<T, kPlain, kTransposed, kInt8, kFloat8, kInt4, kMxfp4>(p, plan, launcher);
}

extern template void launch_16_bit<float16>(const MatmulParams&, const Plan&, const Launcher&);
extern template void launch_16_bit<bfloat16>(const MatmulParams&, const Plan&, const Launcher&);

}  // namespace tvm_kernels::cuda::portable
