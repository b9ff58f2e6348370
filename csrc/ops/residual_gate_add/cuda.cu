#include <tvm_kernels/device/dependency.cuh>

#include "cuda/elementwise.cuh"

#include "ops/residual_gate_add/params.h"

namespace tvm_kernels::cuda {
namespace {

using Params = GateParams;

template <class Access>
__global__ void __launch_bounds__(kElementwiseThreads)
    gate_kernel(const __grid_constant__ Params p, Access access, ElementwisePlan plan) {
  Row residual, update, gate, y;
  const auto [row, column, inside] = Place<Access>(p.rows, plan, [&](const auto& at) {
    residual = p.residual[at], update = p.update[at], gate = p.gate[at];
    return y = p.y[at];
  });
  if (inside && blockIdx.x < plan.prefetching_blocks) {
    prefetch_l2(residual.address(column));
    prefetch_l2(update.address(column));
    if (row == 0) prefetch_l2(gate.address(column));
  }
  wait_for_previous_kernel();
  release_next_kernel();
  if (!inside) return;

  const auto r = access.fetch(residual, column), u = access.fetch(update, column);
  const Operand g(access, gate, column);
  // The library is compiled without contraction, so the product is rounded before the sum.
  auto product = g.get(access, gate, column) * access.widen(u, update.dtype);
  if (p.product_dtype != DType::kFloat32) product = access.round(product, p.product_dtype);
  access.store(y, column, access.widen(r, residual.dtype) + product);
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  const auto is_aligned = [&](int elements) {
    return p.rows.width % elements == 0 && hold_vectors(elements, p.residual, p.update, p.y) &&
           hold_vectors_or_scalars(elements, p.gate);
  };
  const DType dtype =
      all_suit(p.y.dtype, p.gate) ? wider(p.y.dtype, p.update.dtype) : DType::kFloat32;
  with_elementwise_access(dtype, p.rows.width, is_aligned, [&]<class Access>(Access access) {
    launcher.launch(
        gate_kernel<Access>, elementwise_shape<Access>(p.rows),
        [] { return elementwise_variant<Access>("gate"); }, p, access,
        elementwise_plan<Access>(p.rows, launcher.device()));
  });
}

}  // namespace tvm_kernels::cuda
