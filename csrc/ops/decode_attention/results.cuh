// Where a piece's result goes: to the output, or to a slot of the scratch memory.
#pragma once

#include <tvm_kernels/device/math.cuh>

#include "cuda/quantize.cuh"
#include "cuda/row_access.cuh"
#include "ops/decode_attention/schedule.cuh"

namespace tvm_kernels::cuda {

/// Eight normalised outputs of one query row, over some of its keys.
struct Attended {
  Array<float, 8> values;
  float lse;

  /// What is stored for a row that has no keys, and for a sequence that is invalid.
  TK_DEVICE void override(bool is_empty, bool is_invalid) {
    if (is_empty) clear(values), lse = -INFINITY;
    if (is_invalid) fill(values, NAN), lse = NAN;
  }
};

/// Eight outputs' place in the result. Finding it does not need their values.
class FinalVector {
 public:
  TK_DEVICE FinalVector(const AttentionParams& p, int sequence, int head, int row, int column)
      : p_(p),
        out_(p.row_of(p.out, sequence, head, row).address(column)),
        lse_(p.lse && column == 0
                 ? reinterpret_cast<float*>(p.row_of(p.lse, sequence, head, row).data)
                 : nullptr),
        factor_(p.kv.v.scale_of(head) * p.inverse_out_scale),
        sink_(p.sinks ? kLog2E * load_float(p.sinks.address(p.query_head(head, row)), p.sinks.dtype)
                      : 0) {}

  TK_DEVICE void store(Attended result) const {
    float factor = factor_;
    if (p_.sinks && result.lse != -INFINITY) {
      const float top = Max{}(sink_, result.lse), own = fast_exp2(result.lse - top);
      const float total = own + fast_exp2(sink_ - top);
      factor *= own * fast_reciprocal(total);
      result.lse = top + log2f(total);
    }
    const Row out{out_, p_.out.step, p_.out.dtype};
    const Array<float, 8> values = result.values * factor;
    if (__builtin_expect(p_.has_packed_out, 1)) {
      out.dtype == DType::kFloat16 ? Packed<float16>::store(out, 0, values)
                                   : Packed<bfloat16>::store(out, 0, values);
    } else if (out.dtype == DType::kFloat8E4M3) {
      Strided{8}.store_bytes(out, 0, quantize(values, DType::kFloat8E4M3));
    } else {
      Strided{8}.store(out, 0, values);
    }
    if (lse_) *lse_ = result.lse * kLn2;
  }

 private:
  const AttentionParams& p_;
  char* out_;
  float* lse_;
  float factor_, sink_;
};

}  // namespace tvm_kernels::cuda
