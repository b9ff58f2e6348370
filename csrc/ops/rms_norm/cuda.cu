// Chooses a kernel and a launch shape. No choice here changes a bit of the result.
#include <optional>

#include "ops/rms_norm/kernels.cuh"

namespace tvm_kernels::cuda {
namespace {

bool is_aligned(const Params& p, int elements) {
  const bool y_is_aligned = p.quant == DType::kNone ? hold_vectors(elements, p.y)
                                                    : p.y.holds_vectors(1, elements);
  return p.rows.width > 0 && p.rows.width % elements == 0 && y_is_aligned &&
         hold_vectors(elements, p.x, p.residual, p.weight, p.smooth_scale, p.residual_out,
                      p.unquantized);
}

bool is_packed(const Params& p) {
  return p.result_dtype != DType::kFloat32 && all_have(p.result_dtype, p.x, p.residual) &&
         is_aligned(p, Packed<float16>::kSize);
}

std::optional<RowPlan> plan_resident(const Params& p, int elements, const Device& device) {
  const int64_t row_vectors = p.rows.width / elements;
  const int max_cluster = device.has_clusters() ? kMaxCluster : 1;
  if (row_vectors > 4 * kMaxBlockThreads * max_cluster) return std::nullopt;
  const int64_t wave = int64_t(device.multiprocessors) * device.threads_per_multiprocessor;
  int vectors = p.rows.count * row_vectors <= wave / 2 ? 1 : 2;
  while (vectors < 4 && row_vectors > vectors * 512) vectors *= 2;
  // A load should cover a whole cache line, and a group must lie in one vector of each thread.
  const int least_threads = std::max(8, p.group_size / elements);
  while (vectors > 1 && row_vectors < vectors * least_threads) vectors /= 2;
  vectors = TUNE("vectors", vectors);
  int cluster_log2 = 0;
  while ((1 << cluster_log2) < max_cluster && row_vectors > (vectors * TUNE("threads", 512) << cluster_log2)) ++cluster_log2;
  RowPlan plan = plan_team(row_vectors, vectors, cluster_log2, TUNE("block", 128), device);
  plan.prefetching_blocks *= TUNE("prefetch", 1);
  return plan;
}

template <class Access, int kVectors>
auto select_kernel(const Params& p) {
  if (p.quant != DType::kNone) {
    return p.residual ? resident_kernel<Access, kVectors, true, true>
                      : resident_kernel<Access, kVectors, false, true>;
  }
  return p.residual ? resident_kernel<Access, kVectors, true, false>
                    : resident_kernel<Access, kVectors, false, false>;
}

std::string family(const Params& p) {
  return concat(p.residual ? "add" : "plain", p.quant != DType::kNone ? "+quant" : "");
}

template <class Access>
void launch_resident(const Params& p, const RowPlan& plan, const Launcher& launcher) {
  const auto kernel = plan.vectors == 1   ? select_kernel<Access, 1>(p)
                      : plan.vectors == 2 ? select_kernel<Access, 2>(p)
                                          : select_kernel<Access, 4>(p);
  const auto variant = [&] {
    return concat("resident<", Access::kName, ", ", plan.vectors, " vectors, ", family(p), ">");
  };
  launcher.launch(kernel, plan.shape(p.rows), variant, p, plan);
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const bool packed = is_packed(p);
  const int elements = packed ? Packed<float16>::kSize : Mixed::kSize;
  if (packed || is_aligned(p, elements)) {
    if (const auto plan = plan_resident(p, elements, launcher.device())) {
      return with_aligned_access(packed, p.result_dtype, [&](auto access) {
        launch_resident<decltype(access)>(p, *plan, launcher);
      });
    }
  }
  launcher.launch(walking_kernel, WalkingTeam::shape(p.rows), [] { return "walking"; }, p);
}

}  // namespace tvm_kernels::cuda
