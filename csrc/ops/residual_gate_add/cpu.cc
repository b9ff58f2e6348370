#include "cpu/pairs.h"
#include "ops/residual_gate_add/params.h"

namespace tvm_kernels::cpu {
namespace {

template <class Access>
[[gnu::flatten]] void run_tiles(const GateParams& p, int64_t begin, int64_t end) {
  const DType product_dtype = p.product_dtype;
  const bool streams = should_stream(p.rows, p.y, p.residual, p.update);
  const bool are_alike = p.gate.step == 0 || p.gate.dtype == p.y.dtype;
  for (int64_t tile = begin; tile < end; ++tile) {
    const auto [at, first, last] = RowTile(p.rows, tile);
    const Row residual = p.residual[at], update = p.update[at], gate = p.gate[at], y = p.y[at];
    const float row_gate = gate.step == 0 ? Strided{1}.load(gate, 0)[0] : 0;
    each_pair_or_vector(Access{}, are_alike, first, last, [&](auto access, int64_t column) {
      // The library is compiled without contraction, so the product is rounded before the sum.
      auto product = access.load(update, column);
      product = gate.step == 0 ? product * row_gate : product * access.load_parameter(gate, column);
      if (product_dtype != DType::kFloat32) product = access.round_own(product, product_dtype);
      access.store(y, column, access.load(residual, column) + product, streams);
    });
  }
  if (streams) finish_streaming();
}

}  // namespace

template <>
void run<kIsa>(const GateParams& p) {
  const bool packed = all_have(p.y.dtype, p.update) && packed_reads(p.y.dtype, p.gate) &&
                      are_contiguous(p.residual, p.update, p.y) &&
                      (p.gate.step == 0 || are_contiguous(p.gate));
  with_access(packed, p.y.dtype, [&]<class Access>(Access) {
    parallel_for(p.cpu_work(),
                 [&](int64_t begin, int64_t end) { run_tiles<Access>(p, begin, end); });
  });
}

}  // namespace tvm_kernels::cpu
