#include "args/attention.h"
#include "ffi/row_layout.h"
#include "ops/merge_attention/params.h"

namespace tvm_kernels {
namespace {

void merge_attention(Call& call, const MergeAttentionArgs& a) {
  const Tensor& first = a.o_a.dtype(kActivations).rank_between(1, kMaxRank, "[..., D]");
  for (const Tensor* array : {&a.o_b, &a.out}) {
    array->dtype(first.dtype(), "the dtype of o_a").shape(first.shape(), "the shape of o_a");
  }
  for (const Tensor* array : {&a.lse_a, &a.lse_b, &a.lse}) {
    array->dtype(DType::kFloat32).shape(first.leading_shape(), "the shape of o_a without D");
  }
  call.finish_checks();
  if (a.lse.elements() == 0) return;

  MergeParams p{};
  RowLayout layout(p.rows, first.leading_shape(), first.size(-1));
  layout.bind(p.out, a.out);
  layout.bind(p.o_a, a.o_a);
  layout.bind(p.o_b, a.o_b);
  layout.bind(p.lse, a.lse, 0);
  layout.bind(p.lse_a, a.lse_a, 0);
  layout.bind(p.lse_b, a.lse_b, 0);
  layout.for_each_launch([&] { call.run(p); });
}

}  // namespace

TK_EXPORT_OPERATOR(merge_attention)

}  // namespace tvm_kernels
