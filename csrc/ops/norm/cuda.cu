// Chooses a kernel and a launch shape. No choice here changes a bit of the result.
#include <optional>

#include "ops/norm/resident.cuh"
#include "ops/norm/walking.cuh"

namespace tvm_kernels::cuda {
namespace {

using Params = NormParams;

bool is_aligned(const Params& p, int elements) {
  const bool y_is_aligned = p.family == NormFamily::kQuantized ? p.y.holds_vectors(1, elements)
                                                               : hold_vectors(elements, p.y);
  return p.rows.is_compact() && p.rows.width > 0 && p.rows.width % elements == 0 && y_is_aligned &&
         hold_vectors(elements, p.x, p.addend, p.weight, p.bias, p.smooth_scale, p.sum_out,
                      p.unquantized) &&
         hold_vectors_or_scalars(elements, p.gate, p.multiplier, p.shift);
}

bool is_packed(const Params& p) {
  return p.result_dtype != DType::kFloat32 && all_have(p.result_dtype, p.x, p.addend) &&
         is_aligned(p, Packed<float16>::kSize);
}

std::optional<RowPlan> plan_resident(const Params& p, int elements, const Device& device) {
  const int64_t row_vectors = p.rows.width / elements;
  const int max_cluster = device.has_clusters() ? kMaxCluster : 1;
  if (row_vectors > 4 * kMaxBlockThreads * max_cluster) return std::nullopt;
  // A small call is decided by one thread's latency, and a large one by the bytes in flight.
  const int64_t waves = 2 * p.rows.count * row_vectors / device.resident_threads();
  int vectors = waves == 0 ? 1 : waves < 8 || p.addend ? 2 : 4;
  while (vectors < 4 && row_vectors > vectors * 512) vectors *= 2;
  if (vectors == 4 && row_vectors <= 3 * kWarpSize) vectors = 2;
  // A load should cover a whole cache line, and a group must lie in one vector of each thread.
  if (row_vectors < 2 * std::max(8, p.group_size / elements)) vectors = 1;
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
  constexpr const char* kNames[] = {"plain", "quantized", "modulated"};
  return concat(p.addend ? "add+" : "", kNames[int(p.family)]);
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const bool packed = is_packed(p);
  const int elements = packed ? Packed<float16>::kSize : Mixed::kSize;
  if (packed || is_aligned(p, elements)) {
    if (const auto plan = plan_resident(p, elements, launcher.device())) {
      return with_aligned_access(packed, p.result_dtype, [&]<class Access>(Access) {
        const auto variant = [&] {
          return concat("resident<", Access::kName, ", ", plan->vectors, " vectors, ",
                        family_name(p), packed && is_usual(p, *plan) ? ", usual>" : ">");
        };
        launcher.launch(select_resident_kernel<Access>(p, *plan), plan->shape(p.rows.count),
                        variant, p, *plan);
      });
    }
  }
  const bool is_modulated = p.family == NormFamily::kModulated;
  launcher.launch(
      is_modulated ? walking_kernel<true> : walking_kernel<false>,
      WalkingTeam::shape(p.rows.count, p.rows.width),
      [&] { return is_modulated ? "walking<modulated>" : "walking<rms>"; }, p);
}

}  // namespace tvm_kernels::cuda
