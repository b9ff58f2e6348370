#include <tvm_kernels/device/dependency.cuh>

#include "cuda/elementwise.cuh"

#include "ops/merge_attention/params.h"

namespace tvm_kernels::cuda {
namespace {

constexpr int kThreads = 128;

// Per lane. They share the cost of the rows' addresses and weights, and take registers.
template <class Access>
constexpr int kVectors = kSame<Access, Strided> ? 1 : 2;

struct MergePlan {
  int warp_rows;
  int64_t row_vectors;
  Divisor row_of_vector;  // All zeros, and so is its quotient, where a warp has one row.
};

// A warp takes a few rows. A lane finds the addresses and the weights of one, and replaces its lse.
// The vectors are numbered across the rows, so that no width leaves lanes idle.
template <class Access>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ MergeParams p, Access access, MergePlan plan) {
  const int64_t first = (int64_t(blockIdx.x) * blockDim.y + threadIdx.y) * plan.warp_rows;
  if (first >= p.rows.count) return;
  const int rows = min(p.rows.count - first, int64_t(plan.warp_rows));
  const int64_t count = rows * plan.row_vectors;
  Row a, b, out, lse_a, lse_b, lse;
  with_row_index(p.rows, first + min(threadIdx.x, rows - 1), [&](const auto& at) {
    a = p.o_a[at], b = p.o_b[at], out = p.out[at];
    lse_a = p.lse_a[at], lse_b = p.lse_b[at], lse = p.lse[at];
  });
  const DType dtype = std::is_base_of_v<Mixed, Access> ? DType::kFloat32 : p.out.dtype;
  const auto of_lane = [&](const Row& own, int lane) {
    return Row{reinterpret_cast<char*>(__shfl_sync(kAllLanes, uint64(own.data), lane)), own.step,
               dtype};
  };
  wait_for_previous_kernel();
  release_next_kernel();

  const float own_a = load_float(lse_a.data, DType::kFloat32),
              own_b = load_float(lse_b.data, DType::kFloat32);
  int64_t start = 0;
#pragma unroll 1
  do {
    struct Vector {
      int lane;
      Row out;
      int64_t column;
      bool inside;
      decltype(access.fetch(a, 0)) a, b;
    } vectors[kVectors<Access>];
#pragma unroll
    for (Vector& v : vectors) {
      // A lane past the end reads the last vector again, so that no load has a condition.
      const int64_t own = start + threadIdx.x, index = min(own, count - 1);
      v.lane = plan.row_of_vector.divide(index);
      v.out = of_lane(out, v.lane);
      v.inside = find_column<Access>(v.out, p.rows.width, index - v.lane * plan.row_of_vector.value,
                                     v.column) &
                 (own < count);
      v.a = access.fetch(of_lane(a, v.lane), v.column);
      v.b = access.fetch(of_lane(b, v.lane), v.column);
      start += kWarpSize;
    }
    // These shuffles keep the weights from being found before the loop, where the loads would wait.
    const int own = min(threadIdx.x, rows - 1);
    const MergeWeights w(__shfl_sync(kAllLanes, own_a, own), __shfl_sync(kAllLanes, own_b, own));
#pragma unroll
    for (const Vector& v : vectors) {
      // A negative weight marks an empty part.
      const float of_a = __shfl_sync(kAllLanes, w.has_a ? w.a : -1, v.lane);
      const float of_b = __shfl_sync(kAllLanes, w.has_b ? w.b : -1, v.lane);
      typename Access::Floats sum{};
      if (!(of_a < 0)) sum = access.widen(v.a, dtype) * of_a;
      if (!(of_b < 0)) sum += access.widen(v.b, dtype) * of_b;
      if (v.inside) access.store(v.out, v.column, sum);
    }
    if (threadIdx.x < rows) *reinterpret_cast<float*>(lse.data) = w.lse;
  } while (start < count);
}

template <class Access>
void launch(const MergeParams& p, Access access, const Launcher& launcher) {
  const int64_t vectors = hold_vectors(Access::kSize, p.out)
                              ? ceil_div<int64_t>(p.rows.width, Access::kSize)
                              : row_vectors<Access>(p.rows);
  MergePlan plan{.row_vectors = std::max<int64_t>(vectors, 1)};
  plan.warp_rows =
      std::clamp<int64_t>(kWarpSize * kVectors<Access> / plan.row_vectors, 1, kWarpSize);
  if (plan.warp_rows > 1) plan.row_of_vector = Divisor::of(plan.row_vectors);
  constexpr int kWarps = kThreads / kWarpSize;
  launcher.launch(
      merge_kernel<Access>,
      {ceil_div<int64_t>(p.rows.count, kWarps * plan.warp_rows), kWarpSize, kWarps},
      [] { return elementwise_variant<Access>("rows"); }, p, access, plan);
}

}  // namespace

template <>
void run(const MergeParams& p, const Launcher& launcher) {
  const auto is_aligned = [&](int elements) {
    return p.rows.width > 0 && p.rows.width % elements == 0 &&
           hold_vectors(elements, p.o_a, p.o_b, p.out);
  };
  with_elementwise_access(p.out.dtype, p.rows.width, is_aligned,
                          [&](auto access) { launch(p, access, launcher); });
}

}  // namespace tvm_kernels::cuda
