#include <tvm_kernels/device/dependency.cuh>

#include "cuda/row_access.cuh"
#include "cuda/runtime.h"
#include "ops/residual_gate_add/params.h"

namespace tvm_kernels::cuda {
namespace {

using Params = GateParams;

#ifndef TK_GATE_THREADS
#define TK_GATE_THREADS 256
#endif
constexpr int kThreads = TK_GATE_THREADS;

// Each thread has one vector. They are numbered across rows, so no width leaves threads idle.
struct Place {
  TK_DEVICE Place(const Params& p, int elements) {
    const uint64_t vector = uint64_t(blockIdx.x) * kThreads + threadIdx.x;
    const uint64_t row_vectors = ceil_div<uint64_t>(p.rows.width, elements);
    const int64_t row = vector / row_vectors;
    inside = row < p.rows.count;
    column = (vector - row * row_vectors) * elements;
    p.rows.at_row(row, [&](const RowIndex& at) {
      residual = p.residual[at], update = p.update[at], gate = p.gate[at], y = p.y[at];
    });
  }

  bool inside;
  int64_t column;
  Row residual, update, gate, y;
};

// The library is compiled without contraction, so the product is rounded before the sum.
template <class Access, class Floats = typename Access::Floats>
TK_DEVICE Floats gated_product(const Params& p, Access access, const Floats& update, const Floats& gate) {
  return p.product_dtype == DType::kFloat32 ? update * gate : access.round(update * gate, p.product_dtype);
}

template <class Access>
__global__ void __launch_bounds__(kThreads)
    aligned_kernel(const __grid_constant__ Params p, int prefetching_blocks) {
  using Floats = typename Access::Floats;
  constexpr Access access;
  const auto [inside, column, residual, update, gate, y] = Place(p, Access::kSize);
  if (inside && blockIdx.x < prefetching_blocks) {
    prefetch_l2(residual.address(column));
    prefetch_l2(update.address(column));
  }
  wait_for_previous_kernel();
  release_next_kernel();
  if (!inside) return;

  const Raw r = access.template fetch<Cache::TK_LOAD>(residual, column), u = access.template fetch<Cache::TK_LOAD>(update, column);
  const Floats g = gate.step == 0 ? filled<Floats>(load_float(gate.data, gate.dtype))
                                  : access.load(gate, column);
  const Floats product = gated_product(p, access, access.widen(u, update.dtype), g);
  access.store(y, column, access.widen(r, residual.dtype) + product);
}

__global__ void __launch_bounds__(kThreads) strided_kernel(const __grid_constant__ Params p) {
  const Strided access{p.rows.width};
  const auto [inside, column, residual, update, gate, y] = Place(p, Strided::kSize);
  wait_for_previous_kernel();
  release_next_kernel();
  if (!inside) return;

  const auto product = gated_product(p, access, access.load(update, column), access.load(gate, column));
  access.store(y, column, access.load(residual, column) + product);
}

bool is_aligned(const Params& p, int elements) {
  return p.rows.width % elements == 0 && hold_vectors(elements, p.residual, p.update, p.y) &&
         (p.gate.step == 0 || hold_vectors(elements, p.gate));
}

LaunchShape shape_for(const Params& p, int elements) {
  const int64_t vectors = p.rows.count * ceil_div<int64_t>(p.rows.width, elements);
  return {ceil_div<int64_t>(vectors, kThreads), kThreads};
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const bool packed = p.y.dtype != DType::kFloat32 && all_have(p.y.dtype, p.update) &&
                      is_aligned(p, Packed<float16>::kSize);
  if (!packed && !is_aligned(p, Mixed::kSize)) {
    return launcher.launch(strided_kernel, shape_for(p, Strided::kSize), [] { return "strided"; }, p);
  }
  with_aligned_access(packed, p.y.dtype, [&](auto access) {
    using Access = decltype(access);
    launcher.launch(
        aligned_kernel<Access>, shape_for(p, Access::kSize),
        [] { return concat("aligned<", Access::kName, ">"); }, p,
        launcher.device().prefetching_blocks(kThreads));
  });
}

}  // namespace tvm_kernels::cuda
