#include <tvm_kernels/device/dependency.cuh>

#include <algorithm>
#include <bit>

#include "cuda/row_access.cuh"
#include "cuda/runtime.h"
#include "ops/timestep_embedding/params.h"

namespace tvm_kernels::cuda {
namespace {

using Params = TimestepParams;

constexpr int kThreads = 128;

TK_DEVICE double load_timestep(const Row& t) {
  switch (t.dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kFloat32:
      return load_float(t.data, t.dtype);
    case DType::kFloat8E4M3:
      return cast<float>(*reinterpret_cast<const float8_e4m3*>(t.data));
    case DType::kFloat8E5M2:
      return cast<float>(*reinterpret_cast<const float8_e5m2*>(t.data));
    default:
      return with_integer_or_double(t.dtype, [&](auto tag) {
        return double(*reinterpret_cast<const typename decltype(tag)::Type*>(t.data));
      });
  }
}

template <int N>
TK_DEVICE void store_floats(const Row& row, int64_t column, const Array<float, N>& values) {
  char* target = row.address(column);
  if (row.dtype == DType::kFloat32) return store(reinterpret_cast<float*>(target), values);
  if (row.dtype == DType::kFloat16)
    return store(reinterpret_cast<float16*>(target), cast<float16>(values));
  store(reinterpret_cast<bfloat16*>(target), cast<bfloat16>(values));
}

// threadIdx.x runs over frequencies, N each, and threadIdx.y over rows. A thread keeps its
// frequencies for all of its rows, as they cost more than a row does.
template <int N>
__global__ void __launch_bounds__(kThreads)
    embedding_kernel(const __grid_constant__ Params p, unsigned column_blocks) {
  const int64_t first = (int64_t(blockIdx.x % column_blocks) * blockDim.x + threadIdx.x) * N;
  const int64_t row_step = gridDim.x / column_blocks * blockDim.y;
  Array<double, N> frequency;
#pragma unroll
  for (int i = 0; i < N; ++i) frequency[i] = p.frequency(first + i);
  wait_for_previous_kernel();
  release_next_kernel();

  for (int64_t row = blockIdx.x / column_blocks * blockDim.y + threadIdx.y; row < p.rows.count;
       row += row_step) {
    const RowIndex at = p.rows.locate(row);
    const Row out = p.out[at];
    if (first == 0 && p.rows.width % 2) store_floats(out, 2 * p.half, Array<float, 1>{});
    if (first >= p.half) continue;
    const double t = load_timestep(p.t[at]);
    Array<float, N> sines, cosines;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const double half_turns = t * frequency[i];
      sincospif(float(fma(-2.0, rint(0.5 * half_turns), half_turns)), &sines[i], &cosines[i]);
    }
    store_floats(out, p.sin_column + first, sines);
    store_floats(out, p.cos_column + first, cosines);
  }
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const Device& device = launcher.device();
  const int64_t wave = int64_t(device.multiprocessors) * device.threads_per_multiprocessor / 2;
  // A small call is decided by one thread's latency, so it spreads as thinly as it can.
  const bool is_wide = p.rows.count * p.half > wave && p.half % 4 == 0 && hold_vectors(4, p.out);
  const int64_t row_threads = std::max<int64_t>(p.half / (is_wide ? 4 : 1), 1);
  const int threads = std::bit_ceil<unsigned>(std::min<int64_t>(row_threads, kThreads));
  const int rows_per_block = kThreads / threads;
  const int64_t column_blocks = ceil_div<int64_t>(row_threads, threads);
  const int64_t row_blocks = std::min(ceil_div<int64_t>(p.rows.count, rows_per_block),
                                      ceil_div(wave / kThreads, column_blocks));
  launcher.launch(
      is_wide ? embedding_kernel<4> : embedding_kernel<1>,
      {row_blocks * column_blocks, threads, rows_per_block},
      [&] { return is_wide ? "embedding<4>" : "embedding<1>"; }, p, column_blocks);
}

}  // namespace tvm_kernels::cuda
