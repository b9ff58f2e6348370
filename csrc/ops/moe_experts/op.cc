#include <tvm/ffi/function.h>

#include <bitset>

#include "args/moe.h"
#include "ffi/attention.h"
#include "ffi/row_layout.h"
#include "ffi/weight.h"
#include "ops/moe_experts/params.h"

namespace tvm_kernels {
namespace {

using Params = ExpertsParams;

constexpr int64_t kMostWidth = 1 << 30;

void check_choices(const MoeExpertsArgs& a) {
  a.ids.dtype(kIndices)
      .rank_between(a.x.rank(), a.x.rank(), "the leading axes of x, then k")
      .shape(Shape(a.x.leading_shape(), {a.ids.size(-1)}), "the leading axes of x, then k");
  if (a.ids.size(-1) > Params::kMostChoices) {
    value_error("ids has shape ", to_text(a.ids.shape()), ", expected at most ",
                Params::kMostChoices, " choices on its last axis");
  }
  a.weights.dtype(kActivations).shape(a.ids.shape(), "the shape of ids");
}

Params::Layer checked_layer(const CheckedWeight& w, const Tensor& bias, const Tensor& x,
                            const Shape& expected, const char* why) {
  check_weight_dtype(w, x.dtype(), "x");
  const Shape shape{w.experts, w.outputs, w.inputs};
  if (!std::ranges::equal(Extents(shape), Extents(expected))) {
    value_error(w.array->name(), " has shape ", to_text(shape), ", expected ", to_text(expected),
                " (", why, ")");
  }
  if (w.experts > Params::kMostExperts || std::max({w.outputs, w.inputs, w.columns}) > kMostWidth) {
    value_error(w.array->name(), " has shape ", to_text(shape), ", expected at most ",
                Params::kMostExperts, " experts, and ", kMostWidth, " on the other axes");
  }
  bias.dtype(kActivations).shape(Shape{w.experts, w.outputs}, "one per expert and output");
  return {w, expert_rows_of(bias), w.order, w.columns};
}

using ExpertSet = std::bitset<Params::kMostExperts>;

// Those from `axis` on, at the position `index` of the axes before it. They are added to `chosen`.
void check_ids(const Tensor& ids, int experts, ExpertSet& chosen, const char* data, int64_t* index,
               int axis = 0) {
  for (int64_t& i = index[axis] = 0; i < ids.size(axis); ++i) {
    if (axis + 1 < ids.rank()) {
      check_ids(ids, experts, chosen, data + i * ids.stride(axis), index, axis + 1);
      continue;
    }
    const int64_t id = read_index({const_cast<char*>(data), ids.stride(axis), ids.dtype()}, i);
    if (id < -1 || id >= experts) {
      value_error("ids", to_text(Extents(index, ids.rank())), " is ", id, ", expected -1 to ",
                  experts - 1, " (the experts of gate)");
    }
    if (id >= 0) chosen.set(id);
  }
}

void moe_experts(Call& call, const MoeExpertsArgs& a) {
  const Tensor& x = a.x.dtype(kActivations).rank_between(1, kMaxRank, "[..., H]");
  const CheckedWeight gate = check_weight(TK_WEIGHT_ARGS(a, gate), true),
                      up = check_weight(TK_WEIGHT_ARGS(a, up), true),
                      down = check_weight(TK_WEIGHT_ARGS(a, down), true);
  const int64_t experts = gate.experts, hidden = x.size(-1), intermediate = gate.outputs;
  const Shape shape{experts, intermediate, hidden};
  Params p{.intermediate = intermediate,
           .gate = checked_layer(gate, a.gate_bias, x, shape, "[E, I, H], with the H of x"),
           .up = checked_layer(up, a.up_bias, x, shape, "the shape of gate"),
           .down = checked_layer(down, a.down_bias, x, {experts, hidden, intermediate},
                                 "[E, H, I], as in gate"),
           .are_alike = gate.is_like(up),
           .activation = a.activation};
  check_choices(a);
  a.out.dtype(x.dtype(), "the dtype of x").shape(x.shape(), "the shape of x");
  Choices& c = p.choices;
  c.k = a.ids.size(-1), c.experts = experts, c.weight_input = a.weight_input;
  p.layout = ExpertsScratch::of(
      hidden > 0 ? x.elements() / hidden : 0, c.k, std::max({hidden, gate.columns, up.columns}),
      std::max(intermediate, down.columns), x.element_size(), p.holds_sums());
  check_scratch(a.scratch, p.layout.bytes, "moe_experts_scratch_bytes");
  call.forbid_all_in_place();
  call.finish_checks();
  if (a.out.elements() == 0) return;
  if (call.can_read_data()) {
    int64_t index[kMaxRank];
    ExpertSet chosen;
    if (c.k > 0) check_ids(a.ids, experts, chosen, a.ids.data(), index);
    // Reading the orders of all experts could take longer than a token's products.
    for (int expert = 0; expert < experts; ++expert) {
      if (!chosen[expert]) continue;
      for (const CheckedWeight* weight : {&gate, &up, &down}) check_expert_order(*weight, expert);
    }
  }

  p.scratch = a.scratch ? a.scratch.data() : call.borrow_scratch(p, p.layout.bytes);
  RowLayout layout(c.tokens, x.leading_shape(), hidden);
  layout.bind(c.x, x);
  layout.bind(c.y, a.out);
  layout.bind(c.ids, a.ids);
  layout.bind(c.weights, a.weights);
  layout.for_each_launch([&] { call.run(p); });
}

// Sizes that moe_experts refuses need no scratch.
int64_t scratch_bytes(int64_t tokens, int64_t k, int64_t hidden, int64_t intermediate,
                      int64_t x_size, bool holds_sums) {
  if (std::min({tokens, k, hidden, intermediate, x_size}) < 0) {
    TVM_FFI_THROW(ValueError) << "moe_experts_scratch_bytes: a size is negative";
  }
  if (k > Params::kMostChoices || std::max(hidden, intermediate) > kMostWidth || x_size > 4)
    return 0;
  return ExpertsScratch::of(tokens, k, hidden, intermediate, x_size, holds_sums).bytes;
}

}  // namespace

TK_EXPORT_OPERATOR(moe_experts)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(moe_experts_scratch_bytes, scratch_bytes)

}  // namespace tvm_kernels
