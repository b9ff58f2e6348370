#include "ffi/call.h"
#include "ffi/row_layout.h"
#include "ops/merge_attention/params.h"

namespace tvm_kernels {
namespace {

void merge_attention(Call& call) {
  const Tensor& o_a = call.input("o_a").dtype(kActivations).rank_between(1, kMaxRank, "[..., D]");
  const auto like_o = [&](const Tensor& array) -> const Tensor& {
    return array.dtype(o_a.dtype(), "the dtype of o_a").shape(o_a.shape(), "the shape of o_a");
  };
  const auto like_lse = [&](const Tensor& array) -> const Tensor& {
    return array.dtype(DType::kFloat32).shape(o_a.leading_shape(), "the shape of o_a without D");
  };
  const Tensor& lse_a = like_lse(call.input("lse_a"));
  const Tensor& o_b = like_o(call.input("o_b"));
  const Tensor& lse_b = like_lse(call.input("lse_b"));
  const Tensor& out = like_o(call.output("out"));
  const Tensor& lse = like_lse(call.output("lse"));
  call.finish_checks();
  if (lse.elements() == 0) return;

  MergeParams p{};
  RowLayout layout(p.rows, o_a.leading_shape(), o_a.size(-1));
  layout.bind(p.out, out);
  layout.bind(p.o_a, o_a);
  layout.bind(p.o_b, o_b);
  layout.bind(p.lse, lse, 0);
  layout.bind(p.lse_a, lse_a, 0);
  layout.bind(p.lse_b, lse_b, 0);
  layout.for_each_launch([&] { call.run(p); });
}

}  // namespace

TK_EXPORT_OPERATOR(merge_attention)

}  // namespace tvm_kernels
