// Where a piece's result goes: to the output, or to a slot of the scratch memory.
#pragma once

#include <tvm_kernels/device/math.cuh>
#include <tvm_kernels/device/reduce.cuh>

#include "attention/schedule.cuh"
#include "cuda/quantize.cuh"
#include "cuda/row_access.cuh"

namespace tvm_kernels::cuda {

/// Eight normalised outputs of one query row, over some of its keys.
struct Attended {
  Array<float, 8> values;
  float lse;
};

/// A weighted sum of partial results, relative to the largest lse so far.
struct Merger {
  Array<float, 8> sum{};
  float weight = 0, top = -FLT_MAX;

  TK_DEVICE void raise_to(float lse) {
    const float raised = Max{}(top, lse), factor = fast_exp2(top - raised);
    sum *= factor, weight *= factor, top = raised;
  }
  TK_DEVICE void add(const Attended& part) {
    const float factor = fast_exp2(part.lse - top);
    // An empty part may hold anything.
    if (part.lse != -INFINITY) sum += part.values * factor, weight += factor;
  }

  /// Parts are loaded this many at a time, so that their latencies overlap.
  static constexpr int kBatch = 4;
  TK_DEVICE void add(const Array<Array<float, 8>, kBatch>& values,
                     const Array<float, kBatch>& lse) {
    raise_to(fold(lse, Max{}));
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      // Fused, these are few enough to need no branch. `join` cannot fuse: it must commute.
      const float factor = fast_exp2(lse[k] - top);
      weight += factor;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sum[i] = lse[k] != -INFINITY ? fmaf(values[k][i], factor, sum[i]) : sum[i];
    }
  }

  /// Joins the lanes whose numbers differ by multiples of `stride`.
  TK_DEVICE void join_lanes(int stride) {
    const auto other = [](float v, int step) { return __shfl_xor_sync(kAllLanes, v, step); };
    float highest = top;
    for (int step = stride; step < kWarpSize; step *= 2) {
      highest = Max{}(highest, other(highest, step));
    }
    raise_to(highest);
    for (int step = stride; step < kWarpSize; step *= 2) {
      sum += map(sum, [&](float v) { return other(v, step); });
      weight += other(weight, step);
    }
  }

  TK_DEVICE Attended result() const {
    return {sum * (weight == 0 ? 0 : fast_reciprocal(weight)), top + __log2f(weight)};
  }
};

/// The same bits in either order, and exactly the other if one is empty.
TK_DEVICE Attended join(const Attended& a, const Attended& b) {
  if (b.lse == -INFINITY) return a;
  if (a.lse == -INFINITY) return b;
  const float top = Max{}(a.lse, b.lse), of_a = fast_exp2(a.lse - top),
              of_b = fast_exp2(b.lse - top);
  const float weight = of_a + of_b, inverse = fast_reciprocal(weight);
  Attended both{a.values * (of_a * inverse), top + __log2f(weight)};
  both.values += b.values * (of_b * inverse);
  return both;
}

/// Eight outputs' place in a slot, or none for slot -1. It can be found before they are there.
class SlotVector {
 public:
  SlotVector() = default;
  TK_DEVICE SlotVector(const AttentionParams& p, int slot, int slot_row, int column) {
    if (slot < 0) return;
    values_ = p.layout.output(p.scratch, slot, slot_row) + column;
    lse_ = p.layout.lse(p.scratch, slot, slot_row);
  }

  /// Empty for no slot. The loads bypass L1: a line there would also hold other workers' results as
  /// they once were, and a merge that started early could find it.
  TK_DEVICE Attended read() const {
    Attended result{{}, -INFINITY};
    if (values_) result.values = load<8, Cache::kL2Only>(values_);
    if (lse_) result.lse = load<1, Cache::kL2Only>(lse_)[0];
    return result;
  }

 private:
  const float *values_ = nullptr, *lse_ = nullptr;
};

/// Eight outputs, from `address` in the result.
TK_DEVICE void store_output(const AttentionParams& p, char* address,
                            const Array<float, 8>& values) {
  const Row out{address, p.out.step, p.out.dtype};
  if (__builtin_expect(p.has_packed_out, 1)) {
    out.dtype == DType::kFloat16 ? Packed<float16>::store(out, 0, values)
                                 : Packed<bfloat16>::store(out, 0, values);
  } else if (out.dtype == DType::kFloat8E4M3) {
    Strided{8}.store_bytes(out, 0, quantize(values, DType::kFloat8E4M3));
  } else {
    Strided{8}.store(out, 0, values);
  }
}

/// Eight outputs' place in the result. Finding it does not need their values.
class FinalVector {
 public:
  TK_DEVICE FinalVector(const AttentionParams& p, int place, int head, int row, int column)
      : p_(p),
        place_(place),
        out_(p.row_of(p.out, place_, head, row).address(column)),
        lse_(p.lse && column == 0
                 ? reinterpret_cast<float*>(p.row_of(p.lse, place_, head, row).data)
                 : nullptr),
        factor_(p.kv.v.scale_of(head) * p.inverse_out_scale),
        sink_(p.sinks ? load_float(p.sinks.address(p.query_head(head, row)), p.sinks.dtype) : 0) {}

  TK_DEVICE RowResult result_for(float keys_lse) const {
    RowResult result{factor_, keys_lse * kLn2};
    if (__builtin_expect(bool(p_.sinks), 0)) result.join_sink(sink_);
    return result;
  }

  TK_DEVICE char* address() const { return out_; }
  TK_DEVICE void store_lse(float lse) const {
    if (lse_) *lse_ = lse;
  }

  TK_DEVICE void store(const Attended& result) const {
    if (place_ < 0) return;
    const auto [factor, lse] = result_for(result.lse);
    store_output(p_, out_, result.values * factor);
    store_lse(lse);
  }

 private:
  const AttentionParams& p_;
  int place_;
  char* out_;
  float* lse_;
  float factor_, sink_;
};

/// A query row's softmax over a piece, whose weights were 2^(logit - reference).
struct RowSoftmax {
  float sum, reference;
  bool is_invalid;
};

/// For a kernel that stores a piece's weighted sums itself: where a row's go, and what multiplies
/// them. A factor of 0 asks for zeros, whatever the sums hold.
struct RowTarget {
  char* address;  ///< In the piece's slot, or else in the result. Null for a row that q lacks.
  float factor;

  TK_DEVICE static RowTarget of(const AttentionParams& p, const Piece& piece, int head, int row,
                                const RowSoftmax& softmax, bool stores_lse) {
    if (row >= p.rows) return {nullptr, 1};
    const bool is_token = row < piece.sequence.drafts * p.group.value;
    const float sum = softmax.is_invalid ? NAN : is_token ? softmax.sum : 0;
    const float lse = sum == 0 ? -INFINITY : softmax.reference + __log2f(sum);
    const float inverse = sum == 0 ? 0 : fast_reciprocal(sum);
    if (piece.slot >= 0) {
      const int slot_row = head * p.rows + row;
      if (stores_lse) *p.layout.lse(p.scratch, piece.slot, slot_row) = lse;
      return {reinterpret_cast<char*>(p.layout.output(p.scratch, piece.slot, slot_row)), inverse};
    }
    const FinalVector first(p, piece.sequence.place, head, row, 0);
    const RowResult result = first.result_for(lse);
    if (stores_lse) first.store_lse(result.lse);
    return {first.address(), inverse * result.factor};
  }
};

/// Joins the newest piece of a run to the subtrees before it. Returns the slot for the result, or
/// -1 if that is the whole sequence.
TK_DEVICE int join_run(const AttentionParams& p, const Piece& piece, int slot_row, int column,
                       Attended& result) {
  const PieceRun& run = piece.run;
  int start = run.stop - 1;
  TK_NO_UNROLL
  for (; run.joins_at(start); start = run.sibling(start)) {
    const int slot = piece.slot + run.slot(p.layout, run.sibling(start), start);
    result = join(SlotVector(p, slot, slot_row, column).read(), result);
  }
  return start == 0 && run.ends_sequence ? -1 : piece.slot + run.slot(p.layout, start, run.stop);
}

/// The threads that store a row pass a barrier between one piece and the next.
TK_DEVICE void store_result(const AttentionParams& p, const Piece& piece, int head, int row,
                            int column, Attended result) {
  const int slot_row = head * p.rows + row;
  const int slot = __builtin_expect(piece.run.stop > 0, 0)
                       ? join_run(p, piece, slot_row, column, result)
                       : piece.slot;
  if (slot < 0) return FinalVector(p, piece.sequence.place, head, row, column).store(result);
  store(p.layout.output(p.scratch, slot, slot_row) + column, result.values);
  if (column == 0) *p.layout.lse(p.scratch, slot, slot_row) = result.lse;
}

}  // namespace tvm_kernels::cuda
