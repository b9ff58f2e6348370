#include "cpu/row_access.h"
#include "ops/merge_attention/params.h"

namespace tvm_kernels::cpu {
namespace {

template <class Access>
[[gnu::flatten]] void run_rows(const MergeParams& p, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const RowIndex at = p.rows.locate(row);
    const Row a = p.o_a[at], b = p.o_b[at], out = p.out[at];
    const MergeWeights w(read<float>(p.lse_a[at].data), read<float>(p.lse_b[at].data));
    each_vector(Access{}, 0, p.rows.width, [&](auto access, int64_t column) {
      const Floats from_a = w.has_a ? access.load(a, column) * w.a : Floats{};
      access.store(out, column, w.has_b ? from_a + access.load(b, column) * w.b : from_a);
    });
    store_scalar(p.lse[at].data, w.lse);
  }
}

}  // namespace

template <>
void run<kIsa>(const MergeParams& p) {
  with_access(are_contiguous(p.o_a, p.o_b, p.out), p.out.dtype, [&]<class Access>(Access) {
    parallel_for(p.cpu_work(),
                 [&](int64_t begin, int64_t end) { run_rows<Access>(p, begin, end); });
  });
}

}  // namespace tvm_kernels::cpu
