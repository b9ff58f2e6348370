#include "ffi/options.h"
#include "ffi/row_layout.h"
#include "ops/gated_activation/params.h"

namespace tvm_kernels {
namespace {

void gated_activation(Call& call) {
  constexpr const char* kLikeGate = "the shape of gate";
  const Tensor& gate = call.input("gate").dtype(kActivations);
  const Tensor& up =
      call.optional_input("up").dtype(addable_to(gate.dtype())).shape(gate.shape(), kLikeGate);
  const Tensor& out =
      call.output("out").dtype(gate.dtype(), "the dtype of gate").shape(gate.shape(), kLikeGate);
  ActivationParams p{};
  p.activation = Activation(call.choice("activation", {"silu", "gelu", "gelu_tanh"}));
  p.stepwise = read_stepwise(call);
  call.finish_checks();
  if (out.elements() == 0) return;

  RowLayout layout(p.rows, out);
  layout.bind(p.y, out);
  layout.bind(p.gate, gate);
  layout.bind(p.up, up);
  layout.for_each_launch([&] { call.run(p); });
}

}  // namespace

TK_EXPORT_OPERATOR(gated_activation)

}  // namespace tvm_kernels
