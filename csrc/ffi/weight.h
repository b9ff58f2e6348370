// The arguments that describe a weight, checked once for every operator that takes one.
#pragma once

#include "args/weight_choices.h"
#include "ffi/call.h"
#include "matmul/weight.h"

namespace tvm_kernels {

/// Rows of codes, and of scales and zeros, may be padded to a multiple of so many elements.
constexpr int kWeightPadding = 16;

struct WeightArgs {
  const Tensor &codes, &scales, &zeros, &order;
  std::optional<Format> format;  ///< Without one, `codes` is a plain weight.
  std::optional<int64_t> group_size, inputs;
};

/// The WeightArgs of a parameter that is declared as a `Weight`.
#define TK_WEIGHT_ARGS(a, name)                                                                    \
  WeightArgs {                                                                                     \
    a.name, a.name##_scales, a.name##_zeros, a.name##_order, a.name##_format, a.name##_group_size, \
        a.name##_inputs                                                                            \
  }

struct CheckedWeight : Weight {
  const Tensor* array;  ///< Of the codes.
  int64_t experts, outputs, inputs;
  /// One row of int32 for each expert: the input of each column of codes, or -1 for padding.
  /// Without it, they are in order.
  Matrices order;
  int64_t columns;  ///< Of codes: the length of `order`, or else `inputs`.

  int64_t groups() const { return group_size ? ceil_div<int64_t>(columns, group_size) : 1; }

  /// Whether one gated product can serve both.
  bool is_like(const CheckedWeight& other) const;
};

/// An array of up to three axes, which are the last ones.
Matrices matrices_of(const Tensor& array);

/// An array with one row, or with one for each expert.
Matrices expert_rows_of(const Tensor& array);

/// The number that kernels take for this option, with the format's default for None.
int checked_group_size(Format format, std::optional<int64_t> group_size);

/// `[N, K]`, or with experts `[E, N, K]`.
CheckedWeight check_weight(const WeightArgs& a, bool has_experts);

/// That it can multiply values of `dtype`, which `whose` has.
void check_weight_dtype(const CheckedWeight& weight, DType dtype, const char* whose);

/// That it holds only inputs and padding. It reads the array, so it is for the CPU.
void check_order(const CheckedWeight& weight);
void check_expert_order(const CheckedWeight& weight, int64_t expert);

}  // namespace tvm_kernels
