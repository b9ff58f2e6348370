// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct TimestepEmbeddingArgs {
  Call& call;
  const Tensor& t = call.input("t");
  const Tensor& out = call.output("out");
  std::optional<int64_t> dim = call.integer("dim");
  bool flip_sin_to_cos = call.flag("flip_sin_to_cos").value_or(false);
  double downscale_freq_shift = call.number("downscale_freq_shift").value_or(1.0);
  double scale = call.number("scale").value_or(1.0);
  double max_period = call.number("max_period").value_or(10000.0);
  std::optional<DType> dtype = call.dtype("dtype", dtypes_named({"float16", "bfloat16", "float32"}));
};

}  // namespace tvm_kernels
