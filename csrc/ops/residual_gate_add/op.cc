#include "ffi/call.h"
#include "ffi/row_layout.h"
#include "ops/residual_gate_add/params.h"

namespace tvm_kernels {
namespace {

void residual_gate_add(Call& call) {
  constexpr const char* kLikeResidual = "the shape of residual";
  const Tensor& residual = call.input("residual").dtype(kActivations);
  const Extents shape = residual.shape();
  const Tensor& update =
      call.input("update").dtype(addable_to(residual.dtype())).shape(shape, kLikeResidual);
  const Tensor& gate = call.input("gate")
                           .dtype({residual.dtype(), update.dtype(), DType::kFloat32})
                           .broadcasts_to(shape, kLikeResidual);
  const Tensor& out = call.output("out")
                          .dtype(residual.dtype(), "the dtype of residual")
                          .shape(shape, kLikeResidual);
  call.finish_checks();
  if (out.elements() == 0) return;

  GateParams p{};
  p.product_dtype = wider(update.dtype(), gate.dtype());
  RowLayout layout(p.rows, out);
  layout.bind(p.y, out);
  layout.bind(p.residual, residual);
  layout.bind(p.update, update);
  layout.bind(p.gate, gate);
  layout.for_each_launch([&] { call.run(p); });
}

}  // namespace

TK_EXPORT_OPERATOR(residual_gate_add)

}  // namespace tvm_kernels
