// Chooses a kernel and a launch shape. No choice here changes a bit of the result.
#include <algorithm>
#include <numeric>

#include "ops/rope/across.cuh"
#include "ops/rope/exchanging.cuh"
#include "ops/rope/walking.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = RopeParams;

// Not a std::span: nvcc 13.0 crashes on the iterator of that in GCC 16.
struct Streams {
  const HeadStream *first, *last;
  const HeadStream* begin() const { return first; }
  const HeadStream* end() const { return last; }
};

Streams streams_of(const Params& p) { return {p.streams, p.streams + p.stream_count}; }

int64_t all_heads(const Params& p) {
  int64_t heads = 0;
  for (const HeadStream& stream : streams_of(p)) heads += stream.heads;
  return heads;
}

int most_norm_heads(const Params& p) {
  return std::ranges::max(streams_of(p), {}, &HeadStream::norm_heads).norm_heads;
}

// Beside a norm across heads, teams are wide, and would idle on a single head.
int team_heads(const Params& p, const HeadStream& stream) {
  return stream.norm_weight || stream.heads > most_norm_heads(p) ? stream.norm_heads : stream.heads;
}

int half_vectors(const Params& p, const HeadStream& stream, int elements) {
  // Without pairs any halves will do, and a cache line each keeps a warp's loads contiguous.
  if (stream.pairs == 0) return std::max(std::gcd<int>(p.tokens.width / elements, 16) / 2, 1);
  return p.interleaved ? 1 : stream.pairs / elements;
}

int head_threads(const Params& p, const HeadStream& stream, int elements) {
  const int half = half_vectors(p, stream, elements);
  return ceil_div<int>(p.tokens.width, 2 * half * elements) * half;
}

int64_t target_head_stride(const Params& p, const HeadStream& stream) {
  return stream.target == HeadStream::kArray ? p.out.head_stride : p.cache_of(stream).head_stride;
}

bool holds_heads(int elements, const TokenHeads& array, int64_t position_stride = 0) {
  const int mask = Row::vector_mask(float_size(array.dtype), elements);
  return hold_vectors(elements, array) && ((array.head_stride | position_stride) & mask) == 0;
}

// Whether all but the angles can move as aligned vectors of `elements`.
bool is_aligned(const Params& p, int elements) {
  const auto holds = [&](const HeadStream& stream) {
    const TokenHeads weights{{stream.norm_weight}, stream.weight_head_stride};
    return holds_heads(elements, stream.x) && holds_heads(elements, weights) &&
           p.tokens.count * stream.heads < (1 << 30);
  };
  const int cache_bytes = Row::vector_mask(p.kv.element_size, elements) + 1;
  return p.tokens.is_compact() && p.tokens.width % elements == 0 && holds_heads(elements, p.out) &&
         (!p.slots || (p.kv.k.is_aligned(cache_bytes) && p.kv.v.is_aligned(cache_bytes))) &&
         std::ranges::all_of(streams_of(p), holds);
}

bool fits_resident(const Params& p, int elements) {
  const auto fits = [&](const HeadStream& stream) {
    if (stream.pairs % elements != 0) return false;
    // The sum's tree needs chunks that are nodes of it.
    const unsigned chunk = 2 * half_vectors(p, stream, elements) * elements;
    const bool has_tree = std::has_single_bit(chunk) && chunk <= kSegment &&
                          (stream.norm_heads == 1 || p.tokens.width % chunk == 0);
    const bool fits_warp = stream.norm_heads > 1 || head_threads(p, stream, elements) <= kWarpSize;
    return (!stream.norm_weight || (has_tree && fits_warp)) &&
           int64_t(team_heads(p, stream)) * head_threads(p, stream, elements) * 2 * elements <=
               kMaxNormWidth;
  };
  return is_aligned(p, elements) && holds_heads(elements, p.cos, p.cos_position_stride) &&
         holds_heads(elements, p.sin, p.sin_position_stride) &&
         std::ranges::all_of(streams_of(p), fits);
}

template <class Access>
void launch_resident(const Params& p, const Launcher& launcher) {
  const Device& device = launcher.device();
  const auto threads_of = [&](const HeadStream& stream) {
    return head_threads(p, stream, Access::kSize);
  };
  const int64_t heads = all_heads(p);
  // Turns spread a thread's set-up over more heads, where that leaves the device full.
  const bool is_large =
      p.tokens.count * heads * threads_of(p.streams[0]) >= device.resident_threads();
  const auto turns_of = [&](const HeadStream& stream) {
    // More than two lengthen the grid's tail, which only a longer set-up repays. Angles per head
    // are loaded turn by turn.
    const bool sets_up_long = p.slots && stream.norm_heads == 1 && p.cos.head_stride == 0;
    const bool shares_weights = stream.norm_heads > 1 || stream.weight_head_stride == 0;
    int turns = is_large && shares_weights ? std::gcd(stream.heads, sets_up_long ? 4 : 2) : 1;
    // Each turn of a norm across heads is at least two whole warps of the sum's tree.
    const auto splits_tree = [&] {
      return stream.heads / turns * threads_of(stream) % (2 * kWarpSize) != 0 || p.stream_count > 1;
    };
    while (turns > 1 && team_heads(p, stream) > 1 && splits_tree()) turns /= 2;
    return turns;
  };
  const auto beside_of = [&](const HeadStream& stream) {
    return std::max(team_heads(p, stream) / turns_of(stream), 1);
  };
  int threads = 1;
  for (const HeadStream& stream : streams_of(p))
    threads = std::max(threads, beside_of(stream) * threads_of(stream));
  const RowPlan team = plan_team(threads, 1, 0, device);
  const int64_t head_angle_bytes = p.cos.head_stride ? 2 * p.streams[0].pairs * p.cos.step : 0;
  const int64_t token_bytes = heads * (p.tokens.width * p.streams[0].x.step + head_angle_bytes);
  // A norm across heads leaves memory idle for longest.
  const int far = rows_ahead(token_bytes, device);
  const int ahead =
      std::min<int64_t>(most_norm_heads(p) > 1 ? far : far * 3 / 4, p.tokens.extent[0]);
  ResidentPlan plan{.prefetching_blocks = team.prefetching_blocks, .tokens_ahead = ahead};
  LaunchShape shape{0, team.threads, team.rows_per_block};
  for (int i = 0; i < p.stream_count; ++i) {
    const HeadStream& stream = p.streams[i];
    const int beside = beside_of(stream), turns = turns_of(stream);
    const int teams_per_token = stream.heads / (beside * turns);
    plan.streams[i] = {
        .first_block = int(shape.blocks),
        .teams = int(p.tokens.count * teams_per_token),
        .team_heads = beside,
        .turns = turns,
        .teams_per_token = Divisor::of(teams_per_token),
        .head_threads = Divisor::of(threads_of(stream)),
        .half_vectors = Divisor::of(half_vectors(p, stream, Access::kSize)),
        .inverse_width = float(1.0 / (stream.norm_heads * p.tokens.width)),
        .turn = {beside * stream.x.head_stride, beside * p.cos.head_stride,
                 beside * p.sin.head_stride},
        .ahead = {ahead * stream.x.stride[0], ahead * p.cos.stride[0], ahead * p.sin.stride[0]},
        .target_turn = beside * target_head_stride(p, stream)};
    shape.blocks += ceil_div(plan.streams[i].teams, shape.threads_y);
  }
  if (p.streams[0].norm_heads > 1 && plan.streams[0].turns > 1) {
    const auto variant = [] { return concat("across<", Access::kName, ">"); };
    return launcher.launch(across_kernel<Access>, shape, variant, p, plan);
  }
  const bool is_normed =
      std::ranges::any_of(streams_of(p), [](const HeadStream& s) { return bool(s.norm_weight); });
  launcher.launch(
      is_normed ? resident_kernel<Access, true> : resident_kernel<Access, false>, shape,
      [&] { return concat("resident<", Access::kName, is_normed ? ", normed>" : ">"); }, p, plan);
}

// The fewest threads of a block of the exchanging kernel.
int64_t exchanging_threads(const Params& p, int elements) {
  return ceil_div(most_norm_heads(p), ExchangingPlan::kHeads) * (p.tokens.width / elements);
}

bool fits_exchanging(const Params& p, int elements) {
  return is_aligned(p, elements) && hold_vectors(1, p.cos, p.sin) && p.cos.head_stride == 0 &&
         p.sin.head_stride == 0 && exchanging_threads(p, elements) <= ExchangingPlan::kMaxThreads;
}

template <class Access>
void launch_exchanging(const Params& p, const Launcher& launcher) {
  const Device& device = launcher.device();
  const int vectors = p.tokens.width / Access::kSize;
  // A block is a token's teams, or else the fewest that leave few threads idle.
  int threads = round_up<int>(exchanging_threads(p, Access::kSize), kWarpSize);
  if (most_norm_heads(p) == 1) {
    threads = std::max(threads, 3 * kWarpSize);
    while (threads < 6 * kWarpSize && threads % vectors > threads / 20) threads += kWarpSize;
  }
  ExchangingPlan plan{.head_vectors = Divisor::of(vectors),
                      .prefetching_blocks = device.prefetching_blocks(threads) / 2};
  LaunchShape shape{.blocks = 0,
                    .threads_x = threads,
                    .shared_bytes = threads * ExchangingPlan::thread_bytes(Access::kSize)};
  plan.tokens_ahead = rows_ahead(all_heads(p) * p.tokens.width * p.streams[0].x.step, device) / 2;
  for (int i = 0; i < p.stream_count; ++i) {
    const HeadStream& stream = p.streams[i];
    const int teams_per_token = ceil_div(stream.heads, ExchangingPlan::kHeads);
    plan.streams[i] = {
        .first_block = int(shape.blocks),
        .teams = int(p.tokens.count * teams_per_token),
        .teams_per_block = stream.norm_heads > 1 ? teams_per_token : threads / vectors,
        .teams_per_token = Divisor::of(teams_per_token),
        .norm_vectors = stream.norm_heads * vectors,
        .sum_lanes = PartSums<Access::kSize>::lanes(stream.norm_heads * vectors),
        .inverse_width = float(1.0 / (stream.norm_heads * p.tokens.width)),
        .x_step = teams_per_token * stream.x.head_stride,
        .target_step = teams_per_token * target_head_stride(p, stream),
        .x_ahead = plan.tokens_ahead * stream.x.stride[0]};
    shape.blocks += ceil_div(plan.streams[i].teams, plan.streams[i].teams_per_block);
  }
  const auto variant = [] { return concat("exchanging<", Access::kName, ">"); };
  launcher.launch(exchanging_kernel<Access>, shape, variant, p, plan);
}

void launch_walking(const Params& p, const Launcher& launcher) {
  LaunchShape shape = WalkingTeam::shape(0, most_norm_heads(p) * p.tokens.width);
  WalkingPlan plan{.head_size = Divisor::of(p.tokens.width)};
  for (int i = 0; i < p.stream_count; ++i) {
    const int heads = team_heads(p, p.streams[i]);
    plan.streams[i] = {int(shape.blocks), heads, float(1.0 / (heads * p.tokens.width))};
    shape.blocks +=
        ceil_div<int64_t>(p.tokens.count * (p.streams[i].heads / heads), shape.threads_y);
  }
  launcher.launch(walking_kernel, shape, [] { return "walking"; }, p, plan);
}

// Whether the resident kernel rounds a head's threads up to a power of two.
bool leaves_lanes_idle(const Params& p, int elements) {
  const HeadStream& first = p.streams[0];
  if (first.pairs % elements != 0 || first.norm_weight) return false;
  return !std::has_single_bit<unsigned>(head_threads(p, first, elements));
}

// Each launches its kernel if that fits, with vectors of eight elements if `packed`, else of four.
bool try_resident(const Params& p, const Launcher& launcher, bool packed) {
  if (!fits_resident(p, vector_size(packed))) return false;
  with_aligned_access(packed, p.streams[0].x.dtype,
                      [&]<class Access>(Access) { launch_resident<Access>(p, launcher); });
  return true;
}

bool try_exchanging(const Params& p, const Launcher& launcher, bool packed) {
  if (!fits_exchanging(p, vector_size(packed))) return false;
  with_aligned_access(packed, p.streams[0].x.dtype,
                      [&]<class Access>(Access) { launch_exchanging<Access>(p, launcher); });
  return true;
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const auto is_packed = [](const HeadStream& stream) {
    return stream.x.dtype != DType::kFloat32 && all_suit(stream.x.dtype, stream.norm_weight);
  };
  const bool packed = std::ranges::all_of(streams_of(p), is_packed);
  // The resident kernel starts sooner. The exchanging one streams 16-bit heads faster than one with
  // idle lanes, or with vectors of four.
  const int elements = vector_size(packed), full = launcher.device().resident_threads();
  const int64_t vectors = p.tokens.count * all_heads(p) * p.tokens.width / elements;
  const bool is_small = vectors < full / 16;
  const bool prefers_resident = vectors < full || !packed || !leaves_lanes_idle(p, elements);
  if ((prefers_resident && try_resident(p, launcher, packed)) ||
      (is_small && try_resident(p, launcher, false)) || try_exchanging(p, launcher, packed) ||
      try_resident(p, launcher, packed) || try_resident(p, launcher, false) ||
      try_exchanging(p, launcher, false))
    return;
  launch_walking(p, launcher);
}

}  // namespace tvm_kernels::cuda
