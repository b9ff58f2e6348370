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
  const auto read = [&]<class T>(Tag<T>) { return *reinterpret_cast<T*>(t.data); };
  if (__builtin_expect(t.dtype == DType::kFloat32, 1)) return read(Tag<float>{});
  switch (t.dtype) {  // clang-format off
    case DType::kFloat16: return cast<float>(read(Tag<float16>{}));
    case DType::kBFloat16: return cast<float>(read(Tag<bfloat16>{}));
    case DType::kFloat8E4M3: return cast<float>(read(Tag<float8_e4m3>{}));
    case DType::kFloat8E5M2: return cast<float>(read(Tag<float8_e5m2>{}));
    default: return with_integer_or_double(t.dtype, [&](auto tag) { return double(read(tag)); });
  }  // clang-format on
}

template <int N>
TK_DEVICE Array<double, N> frequencies_from(const Params& p, int64_t first) {
  Array<double, N> frequency;
#pragma unroll
  for (int i = 0; i < N; ++i) frequency[i] = p.frequency(first + i);
  return frequency;
}

template <int N>
TK_DEVICE void store_floats(const Row& row, int64_t column, const Array<float, N>& values) {
  char* target = row.address(column);
  if (row.dtype == DType::kFloat32) return store(reinterpret_cast<float*>(target), values);
  if (row.dtype == DType::kFloat16)
    return store(reinterpret_cast<float16*>(target), cast<float16>(values));
  store(reinterpret_cast<bfloat16*>(target), cast<bfloat16>(values));
}

template <int N>
TK_DEVICE void embed(const Params& p, const Row& out, int64_t first, double t,
                     const Array<double, N>& frequency) {
  Array<float, N> sines, cosines;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const double half_turns = t * frequency[i];
    sincospif(float(fma(-2.0, rint(0.5 * half_turns), half_turns)), &sines[i], &cosines[i]);
  }
  if (first < p.half) {
    store_floats(out, p.sin_column + first, sines);
    store_floats(out, p.cos_column + first, cosines);
  }
  if (first == 0 && p.rows.width % 2) store_floats(out, 2 * p.half, Array<float, 1>{});
}

// threadIdx.x runs over frequencies, N each, and threadIdx.y over rows. A thread keeps its
// frequencies for all of its rows, as they cost more than a row does. The lanes on a row each find
// and read one of the rows to come, so that only the first waits for memory.
template <int N>
__global__ void __launch_bounds__(kThreads)
    embedding_kernel(const __grid_constant__ Params p, Divisor column_blocks, int row_step) {
  // The set-up is most of a small call, so the next kernel's may run beside it.
  if constexpr (N == 1) release_next_kernel();
  const int row_block = column_blocks.divide(blockIdx.x);
  const int64_t first =
      (int64_t(blockIdx.x - row_block * column_blocks.value) * blockDim.x + threadIdx.x) * N;
  const auto frequency = frequencies_from<N>(p, first);

  const int lanes = min(blockDim.x, kWarpSize);
#pragma unroll 1
  for (int64_t start = row_block * blockDim.y; start < p.rows.count; start += lanes * row_step) {
    const int64_t row = start + threadIdx.y + (threadIdx.x & lanes - 1) * row_step;
    const RowIndex at = p.rows.locate(min(row, p.rows.count - 1));
    const Row own_t = p.t[at];
    const uint64 own_out = row < p.rows.count ? uint64(p.out[at].data) : 0;
    if (own_out && first < lanes * N) prefetch_l2(own_t.data);
    wait_for_previous_kernel();
    release_next_kernel();
    const double own = own_out ? load_timestep(own_t) : 0;
#pragma unroll 1
    for (int lane = 0; lane < lanes && start + lane * row_step < p.rows.count; ++lane) {
      auto* out = reinterpret_cast<char*>(__shfl_sync(kAllLanes, own_out, lane, lanes));
      const double t = __shfl_sync(kAllLanes, own, lane, lanes);
      if (out) embed(p, {out, p.out.step, p.out.dtype}, first, t, frequency);
    }
  }
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const Device& device = launcher.device();
  const bool has_vectors = p.half % 4 == 0 && hold_vectors(4, p.out);
  const int64_t wave = int64_t(device.multiprocessors) * device.threads_per_multiprocessor / 4;
  // A small call is decided by one thread's latency, so it spreads as thinly as it can.
  const bool is_wide = p.rows.count * p.half > wave && has_vectors;
  const int64_t row_threads = std::max<int64_t>(p.half / (is_wide ? 4 : 1), 1);
  const int threads = std::bit_ceil<unsigned>(std::min<int64_t>(row_threads, kThreads));
  const int rows_per_block = kThreads / threads;
  const int64_t column_blocks = ceil_div<int64_t>(row_threads, threads);
  const int64_t row_blocks = std::min(ceil_div<int64_t>(p.rows.count, rows_per_block),
                                      ceil_div(wave / kThreads, column_blocks));
  launcher.launch(
      is_wide ? embedding_kernel<4> : embedding_kernel<1>,
      {row_blocks * column_blocks, threads, rows_per_block},
      [&] { return is_wide ? "embedding<4>" : "embedding<1>"; }, p, Divisor::of(column_blocks),
      row_blocks * rows_per_block);
}

}  // namespace tvm_kernels::cuda
