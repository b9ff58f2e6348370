#pragma once

#include <type_traits>

#include "args/choices.h"
#include "core/rows.h"
#include "cpu/tiles.h"

namespace tvm_kernels {

struct ActivationParams {
  RowSpace rows;
  Rows gate, up, y;
  Activation activation;
  bool stepwise;

  cpu::Work cpu_work() const { return cpu::tile_work(rows, 2); }
};

/// `f(std::integral_constant<Activation>)`.
template <class F>
auto with_activation_kind(Activation kind, F f) {
  using enum Activation;
  return kind == kSilu   ? f(std::integral_constant<Activation, kSilu>{})
         : kind == kGelu ? f(std::integral_constant<Activation, kGelu>{})
                         : f(std::integral_constant<Activation, kGeluTanh>{});
}

/// The formulas, for a float or a vector of them. Each is x times a probability, which is found
/// without cancellation, so that the negative tail keeps its relative accuracy.
template <Activation kKind, class Math, class V>
TK_INLINE V activate(V x) {
  constexpr float kLog2E = 1.44269504f;
  if constexpr (kKind == Activation::kGelu) {
    // The normal distribution's tail is exp(-x^2 / 2) * t * P(t). P is a fit on |x| < 13, whose
    // relative error is below 1e-7 * (1 + x^2 / 2).
    const V t = Math::reciprocal(Math::multiply_add(Math::magnitude(x), 0.25f, 1));
    V sum = Math::multiply_add(t, -0.0158199888f, -0.0159413555f);
    const auto horner = [&](auto... next) { ((sum = Math::multiply_add(sum, t, next)), ...); };
    horner(0.190453982f, -0.104146611f, 0.179531257f, 0.0612936575f, 0.105284722f, 0.0993442959f);
    const V tail = Math::exp2(x * x * (-kLog2E / 2)) * (t * sum);
    return x * (x < 0 ? tail : 1 - tail);
  } else {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    constexpr float kLinear = -kLog2E * 1.59576912f, kCubic = kLinear * 0.044715f;
    const V exponent =
        kKind == Activation::kSilu ? x * -kLog2E : x * Math::multiply_add(x * x, kCubic, kLinear);
    return x * Math::reciprocal(1 + Math::exp2(exponent));
  }
}

}  // namespace tvm_kernels
