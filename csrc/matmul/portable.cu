// Plans a product for the portable kernel, and adds up its pieces.
#include "matmul/portable.cuh"

namespace tvm_kernels::cuda {
namespace portable {
namespace {

constexpr int kJoinThreads = 128;

// A thread takes four outputs of a token.
__global__ void __launch_bounds__(kJoinThreads)
    join_kernel(const __grid_constant__ MatmulParams p, const __grid_constant__ Plan plan) {
  constexpr int kFours = InputSplit::kTileRows / 4;
  const unsigned index = blockIdx.x * kJoinThreads + threadIdx.x, fours = kFours >> p.is_gated;
  const unsigned token = index / (fours * plan.output_tiles);
  const unsigned column = index % (fours * plan.output_tiles);
  const Four* first = piece_sums(p, plan, 0, token, column / fours) + column % fours;
  wait_for_previous_kernel();
  release_next_kernel();
  if (token >= p.tokens || 4 * column >= p.outputs) return;

  const FourOutputs outputs(p, plan, 0, 4 * column);
  Four values{}, second{};
  constexpr int kBatch = 8;  // Of loads that are in flight together.
  for (int piece = 0; piece < plan.split.pieces; piece += kBatch) {
    Array<Array<Four, 2>, kBatch> parts{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto* part = &first[(piece + i) * plan.output_tiles * kFours].values[0];
      load_if(piece + i < plan.split.pieces, parts[i][0], part);
      load_if(piece + i < plan.split.pieces && p.is_gated, parts[i][1], part + 4 * fours);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values += parts[i][0], second += parts[i][1];
  }
  outputs.store(token, values, second);
}

// Of the runs of an array whose elements lie `step` apart, and its runs `stride`.
int alignment_of(const Matrices& array, int64_t step, int64_t stride, int size) {
  const uint64_t bits = uintptr_t(array.data) | array.expert_stride | stride | 16;
  return step == size ? bits & -bits : 0;
}

// As gpt-oss stores them: a transposed weight whose even outputs are the gate.
bool is_interleaved(const MatmulParams& p) {
  const Matrices &gate = p.weights[0].codes, &up = p.weights[1].codes;
  return p.is_gated && gate.row_stride == 4 && up.row_stride == 4 && up.data == gate.data + 2 &&
         up.step == gate.step && up.expert_stride == gate.expert_stride;
}

Weights weights_of(const MatmulParams& p) {
  constexpr int64_t kInputsThatOverflow = 1 << 17;  // An int32, with products of 2^14.
  const Weight& w = p.weights[0];
  if (p.x.dtype == DType::kFloat32) return Weights::kPlain;
  if (p.x.dtype == DType::kInt8) {
    const bool has_groups = p.x_has_groups || w.group_size;
    return has_groups || p.inputs >= kInputsThatOverflow ? Weights::kInt8Groups : Weights::kInt8;
  }
  if (element_size(p.x.dtype) == 1 || w.format == WeightFormat::kFloat8) return Weights::kFloat8;
  if (w.format == WeightFormat::kInt8) return Weights::kInt8;
  if (w.format == WeightFormat::kInt4) return Weights::kInt4;
  if (w.format == WeightFormat::kMxfp4) return Weights::kMxfp4;
  const bool outputs_touch = w.codes.row_stride == 2 && p.weights[p.is_gated].codes.row_stride == 2;
  return w.codes.step != 2 && (outputs_touch || is_interleaved(p)) ? Weights::kTransposed
                                                                   : Weights::kPlain;
}

void plan_layouts(const MatmulParams& p, Plan& plan) {
  const bool is_plain = p.weights[0].format == WeightFormat::kPlain;
  const bool is_transposed = plan.weights == Weights::kTransposed;
  const int x_size = element_size(p.x.dtype), size = is_plain ? x_size : 1;
  plan.is_interleaved = is_transposed && is_interleaved(p);
  const auto alignment = [&](int which) {
    const Matrices& codes = p.weights[which].codes;
    return is_transposed ? alignment_of(codes, size, codes.step, size)
                         : alignment_of(codes, codes.step, codes.row_stride, size);
  };
  const bool is_dequantized = x_size == 4 && !is_plain;
  plan.weight_alignment =
      is_dequantized ? 0 : std::min(alignment(0), alignment(p.is_gated && !plan.is_interleaved));
  plan.x_alignment = alignment_of(p.x, p.x.step, p.x.row_stride, x_size);
  const int y_size = float_size(p.y.dtype);
  plan.y_holds_vectors = alignment_of(p.y, p.y.step, p.y.row_stride, y_size) >= 4 * y_size;
}

Plan plan_of(const MatmulParams& p, const Device& device) {
  using enum TileSize;
  const Weights weights = weights_of(p);
  const int64_t tokens = p.routing ? p.routing.tile_slots : p.tokens;
  const auto exists = [&](TileSize size) {
    return has_tile(size, weights, element_size(p.x.dtype));
  };
  const auto tiled = [&](TileSize size) {
    const int64_t per_route = ceil_div<int64_t>(tokens, tile_tokens(size));
    const int64_t token_tiles = per_route * (p.routing ? p.routing.most_tiles : 1);
    const int64_t output_tiles = ceil_div<int64_t>(p.outputs, tile_rows(size) >> p.is_gated);
    if (double(token_tiles) * output_tiles > INT32_MAX)
      value_error("the arrays need more than 2^31 - 1 blocks");
    return Plan{weights, size, int(token_tiles), int(output_tiles), int(per_route), {.pieces = 1}};
  };
  TileSize size = kSome;
  for (TileSize smaller : {kSeveral, kFew, kLeast}) {
    if (tokens <= tile_tokens(smaller) && exists(smaller)) size = smaller;
  }
  Plan plan = tiled(size);
  if (tokens > kInvariantTokens && exists(kMany)) {
    // A large tile is four times the work, in about three and a half times as long.
    const auto waves = [&](const Plan& of) {
      return ceil_div<int64_t>(of.blocks(), device.multiprocessors);
    };
    if (const Plan many = tiled(kMany); 7 * waves(many) < 2 * waves(plan)) plan = many;
  }
  static_assert(InputSplit::kTileTokens >= kInvariantTokens);
  const bool may_split = !p.routing && plan.size != kMany;
  plan.split = InputSplit::of(tokens, plan.output_tiles, p.inputs,
                              may_split ? 2 * device.multiprocessors : 0);
  plan_layouts(p, plan);
  return plan;
}

void launch_pieces(const MatmulParams& p, const Plan& plan, const Launcher& launcher) {
  using enum Weights;
  if (p.x.dtype == DType::kFloat16) return launch_16_bit<float16>(p, plan, launcher);
  if (p.x.dtype == DType::kBFloat16) return launch_16_bit<bfloat16>(p, plan, launcher);
  if (p.x.dtype == DType::kFloat32) return launch<float, kPlain>(p, plan, launcher);
  if (p.x.dtype == DType::kInt8) return launch<int8, kInt8, kInt8Groups>(p, plan, launcher);
  launch<float8_e4m3, kFloat8>(p, plan, launcher);
}

}  // namespace
}  // namespace portable

void run_portable(const MatmulParams& p, const Launcher& launcher) {
  using namespace portable;
  const Plan plan = plan_of(p, launcher.device());
  if (plan.blocks() == 0) return;
  launch_pieces(p, plan, launcher);
  if (plan.split.pieces == 1) return;
  const int64_t threads = p.tokens * plan.output_tiles * (InputSplit::kTileRows / 4 >> p.is_gated);
  launcher.launch(
      join_kernel, {ceil_div<int64_t>(threads, kJoinThreads), kJoinThreads}, [] { return "join"; },
      p, plan);
}

bool portable_uses_scratch(const MatmulParams& p, const Device& device) {
  return portable::plan_of(p, device).split.pieces > 1;
}

}  // namespace tvm_kernels::cuda
