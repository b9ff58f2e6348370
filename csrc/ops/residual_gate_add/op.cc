#include "args/residual_gate_add.h"
#include "ffi/row_layout.h"
#include "ops/residual_gate_add/params.h"

namespace tvm_kernels {
namespace {

void residual_gate_add(Call& call, const ResidualGateAddArgs& a) {
  constexpr const char* kLikeResidual = "the shape of residual";
  const DType dtype = a.residual.dtype(kActivations).dtype();
  const Extents shape = a.residual.shape();
  a.update.dtype(addable_to(dtype)).shape(shape, kLikeResidual);
  a.gate.dtype(kActivations).broadcasts_to(shape, kLikeResidual);
  a.out.dtype(dtype, "the dtype of residual").shape(shape, kLikeResidual);
  call.finish_checks();
  if (a.out.elements() == 0) return;

  GateParams p{.product_dtype = wider(a.update.dtype(), a.gate.dtype())};
  RowLayout layout(p.rows, a.out);
  layout.bind(p.y, a.out);
  layout.bind(p.residual, a.residual);
  layout.bind(p.update, a.update);
  layout.bind(p.gate, a.gate);
  layout.for_each_launch([&] { call.run(p); });
}

}  // namespace

TK_EXPORT_OPERATOR(residual_gate_add)

}  // namespace tvm_kernels
