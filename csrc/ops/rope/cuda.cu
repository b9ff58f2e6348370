// Each stream has its own range of blocks. A team takes a row: one head, or all heads of a token.
// The sum of squares is taken in the order of rms_norm, which is not the order of the units, so
// those channels are loaded twice, and L1 serves the second load.
#include <optional>

#include "cuda/prologue.cuh"
#include "cuda/row_team.cuh"
#include "ops/rope/unit.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = RopeParams;

struct StreamPlan {
  int first_block;
  int row_heads;
  int64_t rows;
  Divisor rows_per_token, units_per_head;
  float inverse_width;
};

struct Plan {
  RowPlan team;
  StreamPlan streams[Params::kMaxStreams];
  Divisor head_size;

  TK_DEVICE int stream_index(const Params& p) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < Params::kMaxStreams; ++i) index += i < p.stream_count && blockIdx.x >= streams[i].first_block;
    return index;
  }
};

template <class Access>
__global__ void __launch_bounds__(kMaxBlockThreads)
    resident_kernel(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  const HeadStream& stream = p.streams[plan.stream_index(p)];
  const StreamPlan& own = plan.streams[plan.stream_index(p)];
  const ResidentTeam<Access::kSize, 2> team(plan.team, own.rows, own.row_heads * plan.head_size.value,
                                            SecondRound::kNone, blockIdx.x - own.first_block);
  const int token = own.rows_per_token.divide(team.row()), in_row = own.units_per_head.divide(threadIdx.x);
  const int first_head = team.row() - token * own.rows_per_token.value;
  const bool has_unit = team.row() < own.rows && in_row < own.row_heads;
  const CompactIndex at = p.tokens.locate_compact(token);
  Unit<Access, CompactIndex> unit(p, stream, at, first_head + in_row, threadIdx.x - in_row * own.units_per_head.value);
  if (team.prefetches() && has_unit) unit.prefetch();
  wait_for_previous_kernel();
  release_next_kernel();

  Array<Raw, 2> summed{};
  if (stream.norm_weight) {
    summed = team.map_vectors([&](int column, bool holds) {
      const int head = plan.head_size.divide(column);
      return Access::fetch(stream.x.head(at, first_head + head), column - head * plan.head_size.value, holds);
    });
  }
  if (has_unit && plan.team.rows_ahead > 0) unit.prefetch_ahead(plan.team.rows_ahead);
  if (has_unit) unit.load();
  float inv_rms = 0;
  if (stream.norm_weight) {
    const auto squares = map(summed, [&](const Raw& raw) { return sum_of_squares(Access::widen(raw, stream.x.dtype)); });
    inv_rms = inverse_rms(team.sum(squares), own.inverse_width, p.eps);
  }
  if (has_unit) unit.finish(inv_rms);
}

/// For any strides and sizes.
__global__ void __launch_bounds__(WalkingTeam::kMaxThreads)
    walking_kernel(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  const HeadStream& stream = p.streams[plan.stream_index(p)];
  const StreamPlan& own = plan.streams[plan.stream_index(p)];
  const int width = own.row_heads * plan.head_size.value, units = own.units_per_head.value;
  const WalkingTeam team(own.rows, width, blockIdx.x - own.first_block);
  const int first_head = team.row() % own.rows_per_token.value;
  const RowIndex at = p.tokens.locate(team.row() / own.rows_per_token.value);
  wait_for_previous_kernel();
  release_next_kernel();

  const auto squares = [&](int first) {
    Strided::Floats values{};
#pragma unroll
    for (int i = 0; i < Strided::kSize; ++i) {
      const int head = plan.head_size.divide(first + i), column = first + i - head * plan.head_size.value;
      if (first + i < width) values[i] = load_float(stream.x.head(at, first_head + head).address(column), stream.x.dtype);
    }
    return sum_of_squares(values);
  };
  const float inv_rms = stream.norm_weight ? inverse_rms(team.sum(squares), own.inverse_width, p.eps) : 0;
  for (int i = threadIdx.x; team.row() < own.rows && i < own.row_heads * units; i += blockDim.x) {
    Unit<Strided, RowIndex> unit(p, stream, at, first_head + i / units, i % units);
    unit.load();
    unit.finish(inv_rms);
  }
}

bool is_aligned(const Params& p, int elements) {
  const auto holds = [&](const TokenHeads& array, int64_t position_stride = 0) {
    const int mask = Row::vector_mask(float_size(array.dtype), elements);
    return hold_vectors(elements, array) && ((array.head_stride | position_stride) & mask) == 0;
  };
  const int cache_bytes = Row::vector_mask(p.kv.element_size, elements) + 1;
  bool aligned = p.tokens.is_compact() && p.tokens.width % elements == 0 && holds(p.out) && holds(p.cos, p.cos_position_stride) &&
                 holds(p.sin, p.sin_position_stride) &&
                 (!p.slots || (p.kv.k.is_aligned(cache_bytes) && p.kv.v.is_aligned(cache_bytes)));
  for (int i = 0; i < p.stream_count; ++i) {
    const HeadStream& stream = p.streams[i];
    aligned = aligned && stream.pairs % elements == 0 && holds(stream.x) && hold_vectors(elements, stream.norm_weight) &&
              p.tokens.count * stream.heads < INT32_MAX - kMaxBlockThreads;
  }
  return aligned;
}

int most_norm_heads(const Params& p) {
  int most = 1;
  for (int i = 0; i < p.stream_count; ++i) most = std::max(most, p.streams[i].norm_heads);
  return most;
}

// Shares out the blocks, whose shape is set.
template <int kSize>
Plan plan_streams(const Params& p, LaunchShape& shape) {
  Plan plan{.head_size = Divisor::of(p.tokens.width)};
  shape.blocks = 0;
  for (int i = 0; i < p.stream_count; ++i) {
    const HeadStream& stream = p.streams[i];
    // Beside a norm across heads, teams are wide, and would idle on a single head.
    const int heads = stream.norm_weight || stream.heads > most_norm_heads(p) ? stream.norm_heads : stream.heads;
    plan.streams[i] = {int(shape.blocks),
                       heads,
                       p.tokens.count * (stream.heads / heads),
                       Divisor::of(stream.heads / heads),
                       Divisor::of(units_in<kSize>(p.tokens.width, stream.pairs)),
                       float(1.0 / (heads * p.tokens.width))};
    shape.blocks += ceil_div<int64_t>(plan.streams[i].rows, shape.threads_y);
  }
  return plan;
}

int64_t team_threads(const Params& p, int elements) {
  return most_norm_heads(p) * ceil_div<int64_t>(p.tokens.width, 2 * elements);
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const auto is_resident = [&](int elements) {
    return is_aligned(p, elements) && team_threads(p, elements) <= kMaxBlockThreads;
  };
  with_best_access(p.streams[0].x.dtype, p.tokens.width, is_resident, [&]<class Access>(Access) {
    if constexpr (kSame<Access, Strided>) {
      LaunchShape shape = WalkingTeam::shape(0, most_norm_heads(p) * p.tokens.width);
      const Plan plan = plan_streams<Access::kSize>(p, shape);
      launcher.launch(walking_kernel, shape, [] { return "walking"; }, p, plan);
    } else {
      const RowPlan team = plan_team(2 * team_threads(p, Access::kSize), 2, 0, TUNE("block", 128), launcher.device());
      LaunchShape shape = team.shape(0);
      Plan plan = plan_streams<Access::kSize>(p, shape);
      plan.team = team;
      plan.team.rows_ahead = TUNE("ahead", 0) * 1024 * launcher.device().multiprocessors / (2 * p.cpu_work().cost);
      launcher.launch(resident_kernel<Access>, shape, [] { return concat("resident<", Access::kName, ">"); }, p, plan);
    }
  });
}

}  // namespace tvm_kernels::cuda
