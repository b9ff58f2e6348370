// What turns the Hopper kernel's sums into results: `sum * scale * x_scale + bias`.
#pragma once

#include "cuda/activation.cuh"
#include "cuda/row_access.cuh"
#include "matmul/hopper_plan.cuh"

namespace tvm_kernels::cuda {

/// One output's, as they lie in memory. Only widening them waits for their loads.
struct OutputFactors {
  uint32 scale, bias;

  TK_DEVICE static OutputFactors of(const MatmulParams& p, const HopperPlan& plan, const Work& work,
                                    int half, int row) {
    const auto fetch = [&](const Matrices& array, int64_t column) -> uint32 {
      const char* address = array.address(work.expert, 0, column);
      return array.dtype == DType::kFloat32 ? *reinterpret_cast<const uint32*>(address)
                                            : *reinterpret_cast<const uint16*>(address);
    };
    const Weight& weight = p.weights[p.is_gated && half];
    const Matrices& biases = p.biases[p.is_gated && half];
    const int output = min(work.output(p, plan.tiling, half, row), int(p.outputs) - 1);
    return {plan.scales_outputs ? fetch(weight.scales, weight.scale_column(output)) : 0,
            biases ? fetch(biases, output) : 0};
  }

  TK_DEVICE Array<float, 2> widened(const MatmulParams& p, const HopperPlan& plan, int half) const {
    const auto widen = [](uint32 bits, DType dtype) { return Mixed::widen({{bits}}, dtype)[0]; };
    return {{plan.scales_outputs ? widen(scale, p.weights[p.is_gated && half].scales.dtype) : 1,
             widen(bias, p.biases[p.is_gated && half].dtype)}};
  }
};

TK_DEVICE float x_scale_of(const MatmulParams& p, const Work& work, int token) {
  if (!p.x_scale || p.x_has_groups || token >= work.tokens) return p.x_scale_number;
  return *reinterpret_cast<const float*>(p.x_scale.address(0, work.first_token + token, 0));
}

TK_DEVICE int y_row(const MatmulParams& p, const Work& work, int token) {
  const int slot = work.first_token + token;
  return p.routing.y_rows ? p.routing.y_rows[slot] : slot;
}

template <class Shape>
TK_DEVICE float value_of(float sum) {
  if constexpr (Shape::kIsInt4) return sum * (1 / kInt4Unit<typename Shape::T>);
  return kSame<typename Shape::T, int8> && Shape::kGroup == 0 ? float(__float_as_int(sum)) : sum;
}

}  // namespace tvm_kernels::cuda
