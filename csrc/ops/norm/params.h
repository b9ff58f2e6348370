// Every norm is one row operation: a gated add, a normalisation, a modulation and a quantisation,
// of which all but the second are optional.
#pragma once

#include "core/quantizer.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

/// Kernels are compiled per family, so that each pays only for its own options.
enum class NormFamily { kPlain, kQuantized, kModulated, kModulatedQuantized };

TK_INLINE constexpr bool is_quantized(NormFamily family) { return int(family) & 1; }
TK_INLINE constexpr bool is_modulated(NormFamily family) { return int(family) & 2; }

struct NormParams {
  // These come first, in a line of the GPU's constant cache that a kernel has read by their turn.
  NormFamily family;
  float eps;
  float inverse_width;
  float weight_offset;
  bool rounds_norm;    ///< Before the weight.
  bool stepwise;       ///< After it, and after every later step.
  DType hidden_dtype;  ///< Of x + addend.
  DType result_dtype;  ///< Of the result before quantisation.

  RowSpace rows;
  Rows x, addend, y, sum_out;
  Rows weight;

  Quantizer quant;
  Rows unquantized, inv_rms;  ///< Only without modulation.

  // Modulated only: y = (norm * weight + bias) * (multiplier + multiplier_offset) + shift.
  bool centered;
  bool may_round_sum;   ///< Of a constant row on a GPU, which must then correct its mean.
  DType product_dtype;  ///< Of addend * gate.
  float multiplier_offset;
  Rows gate, multiplier, shift;
  Rows bias;

  cpu::Work cpu_work() const { return {rows.count, rows.width}; }
};

/// `f(std::integral_constant<NormFamily>, std::bool_constant<has an addend>)`.
template <class F>
auto with_family(const NormParams& p, F f) {
  const auto with_add = [&]<NormFamily kFamily>() {
    constexpr std::integral_constant<NormFamily, kFamily> family;
    return p.addend ? f(family, std::true_type{}) : f(family, std::false_type{});
  };
  using enum NormFamily;
  return p.family == kPlain       ? with_add.template operator()<kPlain>()
         : p.family == kQuantized ? with_add.template operator()<kQuantized>()
         : p.family == kModulated ? with_add.template operator()<kModulated>()
                                  : with_add.template operator()<kModulatedQuantized>();
}

}  // namespace tvm_kernels
