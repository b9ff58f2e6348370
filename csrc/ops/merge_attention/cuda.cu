#include <tvm_kernels/device/dependency.cuh>

#include <algorithm>
#include <bit>

#include "cuda/row_access.cuh"
#include "cuda/runtime.h"
#include "ops/merge_attention/params.h"

namespace tvm_kernels::cuda {
namespace {

constexpr int kThreads = 128;

// A row stays within a warp, which can then replace an lse that all of its lanes have read.
template <class Access>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ MergeParams p, Access access) {
  using Floats = typename Access::Floats;
  const int64_t row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  const bool is_live = row < p.rows.count;
  Row a, b, out, lse_a, lse_b, lse;
  p.rows.at_row(is_live ? row : 0, [&](const RowIndex& at) {
    a = p.o_a[at], b = p.o_b[at], out = p.out[at];
    lse_a = p.lse_a[at], lse_b = p.lse_b[at], lse = p.lse[at];
  });
  wait_for_previous_kernel();
  release_next_kernel();

  const auto read = [&](const Row& row) {
    return is_live ? load_float(row.data, DType::kFloat32) : 0;
  };
  const float first = read(lse_a), second = read(lse_b);
  for (int64_t column = threadIdx.x * Access::kSize; is_live && column < p.rows.width;
       column += blockDim.x * Access::kSize) {
    const Floats own_a = access.load(a, column), own_b = access.load(b, column);
    const MergeWeights w(first, second);
    const Floats from_a = w.has_a ? own_a * w.a : Floats{};
    access.store(out, column, w.has_b ? from_a + own_b * w.b : from_a);
  }
  __syncwarp();
  if (is_live && threadIdx.x == 0)
    *reinterpret_cast<float*>(lse.data) = MergeWeights(first, second).lse;
}

template <class Access>
void launch(const MergeParams& p, Access access, const Launcher& launcher) {
  const int64_t vectors = ceil_div<int64_t>(p.rows.width, Access::kSize);
  const int threads = std::bit_ceil<unsigned>(std::clamp<int64_t>(vectors, 1, kWarpSize));
  const LaunchShape shape{ceil_div<int64_t>(p.rows.count, kThreads / threads), threads,
                          kThreads / threads};
  launcher.launch(
      merge_kernel<Access>, shape, [] { return concat("rows<", Access::kName, ">"); }, p, access);
}

}  // namespace

template <>
void run(const MergeParams& p, const Launcher& launcher) {
  const auto is_aligned = [&](int elements) {
    return p.rows.width % elements == 0 && hold_vectors(elements, p.o_a, p.o_b, p.out);
  };
  with_best_access(p.out.dtype, p.rows.width, is_aligned,
                   [&](auto access) { launch(p, access, launcher); });
}

}  // namespace tvm_kernels::cuda
