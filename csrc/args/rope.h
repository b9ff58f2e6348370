// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct RopeArgs {
  Call& call;
  const Tensor& x = call.input("x");
  const Tensor& cos = call.input("cos");
  const Tensor& sin = call.input("sin");
  const Tensor& positions = call.optional_input("positions");
  const Tensor& norm_weight = call.optional_input("norm_weight");
  const Tensor& out = call.output("out");
  bool interleaved = call.flag("interleaved").value_or(false);
  double eps = call.number("eps").value_or(1e-06);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
  std::optional<Rounding> norm_rounding = call.choice<Rounding>("norm_rounding", kRoundingTexts);
};

struct AppendKvArgs {
  Call& call;
  const Tensor& k_cache = call.updated("k_cache");
  const Tensor& v_cache = call.updated("v_cache");
  const Tensor& k = call.input("k");
  const Tensor& v = call.input("v");
  const Tensor& slots = call.input("slots");
  const Tensor& k_scale = call.optional_input("k_scale");
  const Tensor& v_scale = call.optional_input("v_scale");
  CacheLayout layout = call.choice<CacheLayout>("layout", kCacheLayoutTexts).value_or(CacheLayout::kNhd);
  std::optional<double> k_scale_value = call.number("k_scale");
  std::optional<double> v_scale_value = call.number("v_scale");
};

struct RopeAppendKvArgs {
  Call& call;
  const Tensor& q = call.input("q");
  const Tensor& k = call.input("k");
  const Tensor& v = call.input("v");
  const Tensor& cos = call.input("cos");
  const Tensor& sin = call.input("sin");
  const Tensor& positions = call.optional_input("positions");
  const Tensor& k_cache = call.updated("k_cache");
  const Tensor& v_cache = call.updated("v_cache");
  const Tensor& slots = call.input("slots");
  const Tensor& q_norm_weight = call.optional_input("q_norm_weight");
  const Tensor& k_norm_weight = call.optional_input("k_norm_weight");
  const Tensor& k_scale = call.optional_input("k_scale");
  const Tensor& v_scale = call.optional_input("v_scale");
  const Tensor& out = call.output("out");
  CacheLayout layout = call.choice<CacheLayout>("layout", kCacheLayoutTexts).value_or(CacheLayout::kNhd);
  std::optional<double> k_scale_value = call.number("k_scale");
  std::optional<double> v_scale_value = call.number("v_scale");
  bool interleaved = call.flag("interleaved").value_or(false);
  double eps = call.number("eps").value_or(1e-06);
  Rounding rounding = call.choice<Rounding>("rounding", kRoundingTexts).value_or(Rounding::kOnce);
  std::optional<Rounding> norm_rounding = call.choice<Rounding>("norm_rounding", kRoundingTexts);
};

}  // namespace tvm_kernels
