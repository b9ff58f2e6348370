// Chooses a kernel.
#include <algorithm>
#include <tvm_kernels/device/base.cuh>

#include "matmul/kernels.h"

namespace tvm_kernels::cuda {
namespace {

/// Whether the Hopper kernel can load the codes by TMA, and copy the scales.
bool hopper_takes(const Weight& w, int x_size) {
  if (!has_tensor_map(w.codes, w.format == WeightFormat::kPlain ? x_size : 1)) return false;
  const bool has_floats = w.scales.dtype == DType::kFloat32;
  if (w.format < WeightFormat::kInt4) return w.group_size == 0 || has_floats;
  return !has_floats && holds_vectors(w.scales, w.format == WeightFormat::kInt4 ? 2 : 1, 16) &&
         holds_vectors(w.zeros, 1, 16) &&
         uint64_t(w.scales.row_stride | w.zeros.row_stride) <= INT32_MAX;
}

bool hopper_takes(const MatmulParams& p, const Device& device) {
  // Its indices have 32 bits, and it must have a step to take.
  constexpr int64_t kLimit = 1 << 30;
  const int64_t token_tiles = p.routing ? p.routing.most_tiles : p.tokens / 64 + 1;
  if (!device.has_wgmma() || p.x.dtype == DType::kFloat32 || p.inputs == 0 ||
      std::max({p.tokens, p.outputs, p.inputs}) > kLimit ||
      token_tiles * (p.outputs / 16 + 1) > kLimit)
    return false;
  const int size = element_size(p.x.dtype);
  const bool can_gather = p.inputs * size % 16 == 0 && p.x.row_stride / 16 <= INT32_MAX / p.tokens;
  return has_tensor_map(p.x, size) && (!p.routing.x_rows || can_gather) &&
         hopper_takes(p.weights[0], size) && hopper_takes(p.weights[p.is_gated], size);
}

}  // namespace

int expert_tile_slots(const MatmulParams& p, const Device& device) {
  // Most experts should need one tile, as each tile reads the weights again.
  const int64_t mean = p.tokens / p.experts;
  const Weight& w = p.weights[0];
  if (device.has_wgmma() && w.format != WeightFormat::kPlain) {
    // With codes, a tile's width costs more than its reads: most of all where groups are summed
    // apart.
    if (mean <= 4) return 8;
    if (mean > 8 && mean <= 80 && (w.format == WeightFormat::kInt4 || w.has_blocks))
      return mean <= 36 ? 32 : 64;
  }
  return mean <= 8 ? 16 : mean <= 20 ? 32 : mean <= 44 ? 64 : 128;
}

template <>
void run(const MatmulParams& p, const Launcher& launcher) {
  if (!hopper_takes(p, launcher.device())) return run_portable(p, launcher);
  if constexpr (kHasSm90Code) {
    if (p.x.dtype == DType::kFloat16) return run_hopper<device::float16>(p, launcher);
    if (p.x.dtype == DType::kBFloat16) return run_hopper<device::bfloat16>(p, launcher);
    run_hopper_8_bit(p, launcher);
  }
}

template <>
bool uses_scratch(const MatmulParams& p, const Device& device) {
  return !hopper_takes(p, device) && portable_uses_scratch(p, device);
}

}  // namespace tvm_kernels::cuda
