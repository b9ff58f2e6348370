// Chooses a kernel and a launch shape. No choice here changes a bit of the result.
#include <algorithm>
#include <numeric>

#include "cuda/handover.h"
#include "ops/rope/exchanging.cuh"
#include "ops/rope/resident.cuh"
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

bool holds_angles(const Params& p, int elements) {
  return holds_heads(elements, p.cos, p.cos_position_stride) &&
         holds_heads(elements, p.sin, p.sin_position_stride);
}

// What both fast kernels need: heads of whole vectors, and aligned weights and caches.
bool has_vectors(const Params& p, int elements) {
  const auto holds = [&](const HeadStream& stream) {
    const TokenHeads weights{{stream.norm_weight}, stream.weight_head_stride};
    return holds_heads(elements, weights) && p.tokens.count * stream.heads < (1 << 30);
  };
  const int cache_bytes = Row::vector_mask(p.kv.element_size, elements) + 1;
  return p.tokens.is_compact() && p.tokens.width % elements == 0 &&
         (!p.slots || (p.kv.k.is_aligned(cache_bytes) && p.kv.v.is_aligned(cache_bytes))) &&
         std::ranges::all_of(streams_of(p), holds);
}

bool fits_resident(const Params& p, int elements) {
  const auto fits = [&](const HeadStream& stream) {
    if (stream.pairs % elements != 0 || !holds_heads(elements, stream.x)) return false;
    // The sum's tree needs chunks that are nodes of it.
    const unsigned chunk = 2 * half_vectors(p, stream, elements) * elements;
    const bool has_tree = std::has_single_bit(chunk) && chunk <= kSegment &&
                          (stream.norm_heads == 1 || p.tokens.width % chunk == 0);
    const bool fits_warp = stream.norm_heads > 1 || head_threads(p, stream, elements) <= kWarpSize;
    return (!stream.norm_weight || (has_tree && fits_warp)) &&
           int64_t(team_heads(p, stream)) * head_threads(p, stream, elements) * 2 * elements <=
               kMaxNormWidth;
  };
  return has_vectors(p, elements) && holds_heads(elements, p.out) && holds_angles(p, elements) &&
         std::ranges::all_of(streams_of(p), fits);
}

template <class Access>
void launch_resident(const Params& p, const Launcher& launcher) {
  const auto threads_of = [&](const HeadStream& stream) {
    return head_threads(p, stream, Access::kSize);
  };
  int threads = 1;
  for (const HeadStream& stream : streams_of(p))
    threads = std::max(threads, team_heads(p, stream) * threads_of(stream));
  const RowPlan team = plan_team(threads, 1, 0, launcher.device());
  ResidentPlan plan{.prefetching_blocks = team.prefetching_blocks,
                    .releases_early = should_release_early(launcher.device())};
  LaunchShape shape{0, team.threads, team.rows_per_block};
  for (int i = 0; i < p.stream_count; ++i) {
    const HeadStream& stream = p.streams[i];
    const int teams_per_token = stream.heads / team_heads(p, stream);
    plan.streams[i] = {.first_block = int(shape.blocks),
                       .teams = int(p.tokens.count * teams_per_token),
                       .team_heads = team_heads(p, stream),
                       .teams_per_token = Divisor::of(teams_per_token),
                       .head_threads = Divisor::of(threads_of(stream)),
                       .half_vectors = Divisor::of(half_vectors(p, stream, Access::kSize)),
                       .inverse_width = float(1.0 / (stream.norm_heads * p.tokens.width))};
    shape.blocks += ceil_div(plan.streams[i].teams, shape.threads_y);
  }
  const bool is_normed =
      std::ranges::any_of(streams_of(p), [](const HeadStream& s) { return bool(s.norm_weight); });
  launcher.launch(
      is_normed ? resident_kernel<Access, true> : resident_kernel<Access, false>, shape,
      [&] { return concat("resident<", Access::kName, is_normed ? ", normed>" : ">"); }, p, plan);
}

bool has_head_angles(const Params& p) { return p.cos.head_stride | p.sin.head_stride; }

// How the exchanging kernel's threads share a call's heads, in vectors of `elements`.
class Sharing {
 public:
  Sharing(const Params& p, int elements, const Device& device)
      : p_(p), elements_(elements), head_vectors_(p.tokens.width / elements) {
    // Turns spread a thread's set-up over more heads. Where there is little to compute, or where
    // each waits for its angles, smaller blocks gain more.
    const auto computes = [](const HeadStream& s) {
      return s.norm_weight || s.is_converted || s.pairs % 4 != 0;
    };
    const bool takes_many = std::ranges::any_of(streams_of(p), computes) && !has_head_angles(p);
    most_turns_ =
        std::clamp<int64_t>(all_vectors() / (device.resident_threads() / 4), 1, takes_many ? 8 : 4);

    int group = 0;
    for (const HeadStream& stream : streams_of(p))
      group = std::max(group, group_teams(stream) * head_vectors_);
    // The smallest block that leaves few threads idle, and shares its weights among a few tokens.
    const auto idle_share = [&](int threads) { return double(threads % group) / threads; };
    const int fewest = std::clamp(group > head_vectors_ && takes_many ? 4 * group : 0,
                                  kMaxThreads / 2, kMaxThreads);
    threads_ = round_up(std::max(fewest / group, 1) * group, kWarpSize);
    for (int more = threads_; idle_share(threads_) > 0.08 && more <= kMaxThreads;
         more += kWarpSize) {
      if (idle_share(more) < idle_share(threads_)) threads_ = more;
    }
  }

  int threads() const { return threads_; }
  int64_t all_vectors() const { return p_.tokens.count * all_heads(p_) * head_vectors_; }
  // Each moves about half a megabyte.
  int rounds() const { return p_.stream_count > 1 ? ceil_div<int64_t>(all_vectors(), 1 << 15) : 1; }

  ExchangingStream plan(const HeadStream& stream, int first_block, const Device& device) const {
    const int per_token = teams_per_token(stream),
              group_threads = group_teams(stream) * head_vectors_;
    const int teams = p_.tokens.count * per_token, turns = ceil_div(stream.heads, per_token);
    const int groups = threads_ / group_threads, per_block = groups * group_teams(stream);
    const bool is_across = stream.norm_heads > 1;
    const int norm_rows = !stream.norm_weight ? 0 : is_across ? groups : per_block * turns;
    const BlockNorms norms = BlockNorms::of(norm_rows, stream.norm_heads * p_.tokens.width,
                                            elements_, turns * threads_ * sizeof(Raw));
    const int weight_turns = !stream.norm_weight ? 0 : stream.weight_head_stride ? turns : 1;
    const int weight_bytes = round_up<int>(elements_ * stream.norm_weight.step, sizeof(Raw));
    const bool is_copied =
        stream.x.step * elements_ == sizeof(Raw) && holds_heads(elements_, stream.x);
    const int64_t token_bytes = all_heads(p_) * head_vectors_ * sizeof(Raw);
    return {
        .first_block = first_block,
        .blocks = ceil_div(ceil_div(teams, per_block), rounds()),
        .teams = teams,
        .teams_per_block = per_block,
        .turns = turns,
        .teams_per_token = Divisor::of(per_token),
        .group_threads = Divisor::of(group_threads),
        .groups = groups,
        .norms = norms,
        .row_turn = is_across ? 0 : per_block,
        .vector_turn = is_across ? group_threads : 0,
        .weights_offset = norms.end(),
        .shared_bytes = norms.end() + weight_turns * group_threads * weight_bytes,
        .x_is_copied = is_copied,
        .target_is_aligned = stream.target != HeadStream::kArray || holds_heads(elements_, p_.out),
        .tokens_ahead = 2 * rows_ahead(token_bytes, device),
        .x_turn = per_token * stream.x.head_stride,
        .target_turn = per_token * target_head_stride(p_, stream)};
  }

 private:
  static constexpr int kMaxThreads = ExchangingPlan::kMaxThreads;

  int teams_per_token(const HeadStream& stream) const {
    const int teams = ceil_div(stream.heads, most_turns_);
    return stream.weight_head_stride ? std::min(teams, kMaxThreads / head_vectors_) : teams;
  }
  int group_teams(const HeadStream& stream) const {
    return stream.weight_head_stride ? teams_per_token(stream) : 1;
  }

  const Params& p_;
  const int elements_, head_vectors_;
  int most_turns_, threads_;
};

bool fits_exchanging(const Params& p, int elements, const Device& device) {
  const auto fits = [&](const HeadStream& stream) {
    // Weights for each head make a block hold a whole token. The first bound keeps sizes small.
    const int64_t token_bytes = stream.heads * p.tokens.width / elements * sizeof(Raw);
    const int room = device.shared_bytes_per_block;
    return holds_heads(1, stream.x) &&
           (stream.weight_head_stride == 0 ||
            (4 * token_bytes <= room &&
             Sharing(p, elements, device).plan(stream, 0, device).shared_bytes <= room));
  };
  return has_vectors(p, elements) && holds_heads(1, p.out) && holds_heads(1, p.cos) &&
         holds_heads(1, p.sin) && p.tokens.width / elements <= ExchangingPlan::kMaxThreads &&
         std::ranges::all_of(streams_of(p), fits);
}

template <class Access>
void launch_exchanging(const Params& p, const Launcher& launcher) {
  const Device& device = launcher.device();
  const Sharing sharing(p, Access::kSize, device);
  // Its registers allow half of the device's threads.
  ExchangingPlan plan{.head_vectors = Divisor::of(p.tokens.width / Access::kSize),
                      .prefetching_blocks = device.prefetching_blocks(sharing.threads()) / 2,
                      .has_angle_quads = p.streams[0].pairs % 4 == 0 && holds_angles(p, 4)};
  LaunchShape shape{.blocks = 0, .threads_x = sharing.threads()};
  for (int i = 0; i < p.stream_count; ++i) {
    plan.streams[i] = sharing.plan(p.streams[i], shape.blocks, device);
    shape.blocks += plan.streams[i].blocks;
    shape.shared_bytes = std::max(shape.shared_bytes, plan.streams[i].shared_bytes);
  }
  plan.round_blocks = Divisor::of(shape.blocks);
  shape.blocks *= sharing.rounds();
  const bool is_usual =
      plan.has_angle_quads && !has_head_angles(p) && holds_heads(Access::kSize, p.out);
  const auto launch = [&](auto kernel, const char* calls) {
    launcher.launch(
        kernel, shape, [&] { return concat("exchanging<", Access::kName, calls, ">"); }, p, plan);
  };
  if (!is_usual) return launch(exchanging_kernel<Access, Calls::kAny>, "");
  if (p.slots) return launch(exchanging_kernel<Access, Calls::kUsual>, ", usual, appending");
  launch(exchanging_kernel<Access, Calls::kUsualRope>, ", usual");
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

// Launches a kernel with vectors of eight elements if `packed`, else of four, if one fits.
bool try_vectors(const Params& p, const Launcher& launcher, bool packed) {
  const Device& device = launcher.device();
  const int elements = vector_size(packed);
  // The resident kernel starts sooner, and the exchanging one streams faster.
  const bool is_small =
      p.tokens.count * all_heads(p) * p.tokens.width / elements < device.resident_threads();
  const auto can_exchange = [&] { return fits_exchanging(p, elements, device); };
  const bool is_resident = fits_resident(p, elements) && (is_small || !can_exchange());
  if (!is_resident && !can_exchange()) return false;
  with_aligned_access(packed, p.streams[0].x.dtype, [&]<class Access>(Access) {
    is_resident ? launch_resident<Access>(p, launcher) : launch_exchanging<Access>(p, launcher);
  });
  return true;
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const auto is_packed = [](const HeadStream& stream) {
    return stream.x.dtype != DType::kFloat32 && all_suit(stream.x.dtype, stream.norm_weight);
  };
  const bool packed = std::ranges::all_of(streams_of(p), is_packed);
  if ((packed && try_vectors(p, launcher, true)) || try_vectors(p, launcher, false)) return;
  launch_walking(p, launcher);
}

}  // namespace tvm_kernels::cuda
