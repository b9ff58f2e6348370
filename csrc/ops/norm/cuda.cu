// Chooses a kernel and a launch shape. No choice here changes a bit of the result.
#include <optional>

#include "cuda/handover.h"
#include "ops/norm/resident.cuh"
#include "ops/norm/streaming.h"
#include "ops/norm/transposed.cuh"
#include "ops/norm/walking.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = NormParams;

bool is_aligned(const Params& p, int elements) {
  const bool y_is_aligned =
      is_quantized(p.family) ? p.y.holds_vectors(1, elements) : hold_vectors(elements, p.y);
  return p.rows.is_compact() && p.rows.width > 0 && p.rows.width % elements == 0 && y_is_aligned &&
         hold_vectors(elements, p.x, p.addend, p.weight, p.bias, p.quant.smooth_scale, p.sum_out,
                      p.unquantized) &&
         hold_vectors_or_scalars(elements, p.gate, p.multiplier, p.shift);
}

bool has_one_16_bit_dtype(const Params& p) {
  return p.result_dtype != DType::kFloat32 && all_have(p.result_dtype, p.x, p.addend) &&
         all_suit(p.result_dtype, p.gate, p.weight, p.bias, p.multiplier, p.shift);
}

bool neighbours_share_operands(const Params& p) {
  return (p.weight.stride[0] | p.bias.stride[0] | p.multiplier.stride[0] | p.shift.stride[0]) == 0;
}

// Twice the times that one vector per thread would fill the device.
int64_t half_waves(const Params& p, int64_t row_vectors, const Device& device) {
  return 2 * p.rows.count * row_vectors / device.resident_threads();
}

int vectors_per_thread(const Params& p, int elements, const Device& device) {
  const int64_t row_vectors = p.rows.width / elements;
  // A small call is decided by one thread's latency, and a large one by the bytes in flight.
  const int64_t waves = half_waves(p, row_vectors, device);
  int vectors = waves == 0 ? 1 : waves < 8 || p.addend ? 2 : 4;
  while (vectors < 4 && row_vectors > vectors * 512) vectors *= 2;
  // Blocks start too slowly to move less than about 4 KB each, and only teams of a warp share one.
  // Such a team also needs no barrier, which counts where a row has three reductions.
  const bool is_longest = p.family == NormFamily::kModulatedQuantized;
  if (waves > 0 && (!p.addend || is_longest) && row_vectors <= 4 * kWarpSize)
    vectors = row_vectors > 2 * kWarpSize ? 4 : 2;
  // A load should cover a cache line, or half of one if there is no other, and a group should
  // leave no thread idle.
  if (row_vectors < 2 * std::max(p.addend ? 8 : 4, p.quant.group_size / elements)) vectors = 1;
  // One would cost build time, for calls that are rarely small.
  return std::max(vectors, is_longest ? 2 : 1);
}

std::optional<RowPlan> plan_resident(const Params& p, int elements, int vectors, int least_threads,
                                     const Device& device) {
  // A group must lie in one vector of each thread.
  const int64_t row_vectors =
      std::max<int64_t>(ceil_div<int64_t>(p.rows.width, elements),
                        vectors * std::max(least_threads, p.quant.group_size / elements));
  const int max_cluster = device.has_clusters() ? kMaxCluster : 1;
  if (row_vectors > vectors * kMaxBlockThreads * max_cluster) return std::nullopt;
  // Several small blocks on a multiprocessor hide each other's reductions, but a cluster has a
  // cost.
  int cluster_log2 = 0;
  const int most_threads = row_vectors <= vectors * 512 ? kMaxBlockThreads : 256;
  while ((1 << cluster_log2) < max_cluster &&
         row_vectors > (vectors * most_threads << cluster_log2))
    ++cluster_log2;
  RowPlan plan = plan_team(row_vectors, vectors, cluster_log2, device);
  plan.rows_ahead = rows_ahead(p.rows.width * (p.x.step + p.addend.step), device);
  return plan;
}

std::string family_name(const Params& p) {
  constexpr const char* kNames[] = {"plain", "quantized", "modulated", "modulated+quantized"};
  return concat(p.addend ? "add+" : "", kNames[int(p.family)]);
}

// The resident kernel for any options is bound by its instructions where it moves few bytes for
// each element. The streaming kernel has fewer, if it can spread its set-up over many rows.
bool streams_faster(const Params& p, bool packed, const Device& device) {
  constexpr int kLeastElementsPerThread = 32;
  const bool is_light = p.family == NormFamily::kPlain && (packed || p.x.dtype == DType::kFloat32);
  const bool has_few_operands = !(p.weight && p.multiplier);
  return !p.addend && !is_light && has_few_operands && neighbours_share_operands(p) &&
         p.rows.count * p.rows.width >= kLeastElementsPerThread * device.resident_threads();
}

// Each `try_` launches its kernel and returns true, if that takes the call.
bool try_resident(const Params& p, const Launcher& launcher, bool packed) {
  const int elements = vector_size(packed);
  if (!is_aligned(p, elements)) return false;
  const Device& device = launcher.device();
  const auto plan = plan_resident(p, elements, vectors_per_thread(p, elements, device), 1, device);
  if (!plan) return false;
  with_aligned_access(packed, p.result_dtype, [&]<class Access>(Access) {
    const ResidentKernel kernel = select_resident_kernel<Access>(p, *plan);
    const bool is_general = kernel.operands == DType::kNone;
    if (is_general && streams_faster(p, packed, device) && try_streaming(p, launcher)) return;
    const auto variant = [&] {
      return concat("resident<", Access::kName, ", ", plan->vectors, " vectors, ", family_name(p),
                    is_general                           ? ">"
                    : kernel.operands == DType::kFloat32 ? ", usual with float32>"
                                                         : ", usual>");
    };
    launcher.launch(kernel.function, plan->shape(p.rows.count), variant, p, *plan,
                    should_release_early(device));
  });
  return true;
}

bool try_staged(const Params& p, const Launcher& launcher) {
  if (p.family != NormFamily::kPlain || !is_aligned(p, 1)) return false;
  const bool adds = bool(p.addend), is_float16 = p.result_dtype == DType::kFloat16;
  auto plan = plan_resident(p, vector_size(true), staged_vectors(adds), kLeastStagingThreads,
                            launcher.device());
  if (!plan || !is_usual<Packed<float16>>(p, *plan, p.result_dtype)) return false;
  LaunchShape shape = plan->shape(p.rows.count);
  plan->stages_offset = shape.shared_bytes;
  shape.shared_bytes +=
      (1 + adds) * plan->rows_per_block * stage_bytes(plan->threads, plan->vectors);
  const ResidentKernel kernel = is_float16 ? select_staged_kernel<Packed<float16>>(adds)
                                           : select_staged_kernel<Packed<bfloat16>>(adds);
  launcher.launch(
      kernel.function, shape,
      [&] { return concat("staged<", name_of(p.result_dtype), ", ", family_name(p), ">"); }, p,
      *plan, should_release_early(launcher.device()));
  return true;
}

// The other kernels are compiled for the modulated families, and for the rest.
auto variant_of(const char* kernel, const Params& p) {
  return [&p, kernel] { return concat(kernel, is_modulated(p.family) ? "<modulated>" : "<rms>"); };
}

// Whether the vectors of a column's neighbouring rows are aligned.
bool lies_side_by_side(Rows rows) {
  std::swap(rows.step, rows.stride[0]);
  return hold_vectors(TransposedPlan::kRows, rows);
}

bool try_transposed(const Params& p, const Launcher& launcher) {
  constexpr int kSize = Strided::kSize, kRows = TransposedPlan::kRows;
  const bool transposes_output = lies_side_by_side(p.y);
  if (is_quantized(p.family) || p.addend || p.inv_rms || !p.rows.is_compact() ||
      p.rows.width == 0 || p.rows.width > kSize * TransposedPlan::kMaxThreads ||
      p.rows.extent[0] % kRows != 0 || !lies_side_by_side(p.x) ||
      !(transposes_output || (p.rows.width % kSize == 0 && hold_vectors(kSize, p.y))) ||
      !neighbours_share_operands(p))
    return false;
  const Device& device = launcher.device();
  const int vectors = ceil_div<int>(p.rows.width, kSize);
  // 16 threads of 16-bit rows cover a cache line of a column. Fewer leave a warp more of each row
  // to store, and make smaller blocks, which hide each other's reductions.
  const int least_beside = transposes_output && p.family == NormFamily::kPlain ? 16 : 8;
  const int beside = std::bit_floor<unsigned>(
      std::min(TransposedPlan::kMaxThreads / vectors, std::max(least_beside, 128 / vectors)));
  const int threads = round_up(beside * vectors, kWarpSize), rows = beside * kRows;
  const TransposedPlan plan{.beside_log2 = std::countr_zero<unsigned>(beside),
                            .vectors = vectors,
                            .sum_lanes = PartSums<kSize>::lanes(vectors),
                            .transposes_output = transposes_output,
                            .prefetching_blocks = device.prefetching_blocks(threads) / 2,
                            .rows_ahead = rows_ahead(p.rows.width * p.x.stride[0], device)};
  const int shared_bytes = rows * (PartSums<kSize>::floats(vectors) + 1) * sizeof(float);
  launcher.launch(is_modulated(p.family) ? transposed_kernel<true> : transposed_kernel<false>,
                  {.blocks = ceil_div<int64_t>(p.rows.count, rows),
                   .threads_x = threads,
                   .shared_bytes = shared_bytes},
                  variant_of("transposed", p), p, plan);
  return true;
}

bool try_split(const Params& p, const Launcher& launcher) {
  constexpr int kLeastWidth = 1 << 16;  // A row's 32 blocks would have too little to do below it.
  constexpr int64_t kMostPrefetched = 1 << 23;  // Elements. More would not stay in L2.
  const auto is_y = [&](const auto&... inputs) {
    return ((inputs && inputs.data == p.y.data) || ...);
  };
  const bool is_contiguous = p.y.step == (is_quantized(p.family) ? 1 : float_size(p.y.dtype));
  if (p.rows.width < kLeastWidth || p.rows.axes > 1 || !is_contiguous ||
      is_y(p.x, p.addend, p.gate, p.multiplier, p.shift, p.weight, p.bias, p.quant.smooth_scale))
    return false;
  const int reductions = 1 + p.centered + p.may_round_sum + p.quant.has_row_scale();
  const auto launch_all = [&](auto kernel, auto variant) {
    const bool prefetches = p.rows.count * p.rows.width <= kMostPrefetched;
    for (int launch = 0; launch <= reductions; ++launch) {
      launcher.launch(kernel, {p.rows.count * SplitTeam::kBlocks, SplitTeam::kThreads}, variant, p,
                      SplitPlan{launch, reductions, prefetches && launch == 0});
    }
  };
  if (is_modulated(p.family) || !has_one_16_bit_dtype(p) || !is_aligned(p, SplitTeam::kSize)) {
    launch_all(is_modulated(p.family) ? split_kernel<StridedCalls, true>
                                      : split_kernel<StridedCalls, false>,
               variant_of("split", p));
  } else if (p.result_dtype == DType::kFloat16) {
    launch_all(split_kernel<Packed<float16>, false>, [] { return "split<rms, float16>"; });
  } else {
    launch_all(split_kernel<Packed<bfloat16>, false>, [] { return "split<rms, bfloat16>"; });
  }
  return true;
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const bool packed = has_one_16_bit_dtype(p);
  // Vectors of four 16-bit elements start sooner than staged ones, and stream more slowly.
  const bool is_small = half_waves(p, p.rows.width / Mixed::kSize, launcher.device()) < 2;
  if (try_resident(p, launcher, packed) || (is_small && try_resident(p, launcher, false)) ||
      (packed && try_staged(p, launcher)) || (is_aligned(p, 1) && try_streaming(p, launcher)) ||
      try_transposed(p, launcher) || try_split(p, launcher))
    return;
  launcher.launch(is_modulated(p.family) ? walking_kernel<true> : walking_kernel<false>,
                  WalkingTeam::shape(p.rows.count, p.rows.width), variant_of("walking", p), p);
}

}  // namespace tvm_kernels::cuda
