// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct DecodeAttentionArgs {
  Call& call;
  const Tensor& q = call.input("q");
  const Tensor& k_cache = call.input("k_cache");
  const Tensor& v_cache = call.input("v_cache");
  const Tensor& page_table = call.optional_input("page_table");
  const Tensor& seq_lens = call.input("seq_lens");
  const Tensor& k_scale = call.optional_input("k_scale");
  const Tensor& v_scale = call.optional_input("v_scale");
  const Tensor& sinks = call.optional_input("sinks");
  const Tensor& seq_starts = call.optional_input("seq_starts");
  const Tensor& q_lens = call.optional_input("q_lens");
  const Tensor& draft_mask = call.optional_input("draft_mask");
  const Tensor& out = call.output("out");
  const Tensor& lse = call.optional_output("lse");
  const Tensor& scratch = call.scratch("scratch");
  CacheLayout layout = call.choice<CacheLayout>("layout", kCacheLayoutTexts).value_or(CacheLayout::kNhd);
  std::optional<double> k_scale_value = call.number("k_scale");
  std::optional<double> v_scale_value = call.number("v_scale");
  std::optional<double> scale = call.number("scale");
  std::optional<int64_t> window = call.integer("window");
  std::optional<double> softcap = call.number("softcap");
  std::optional<DType> out_dtype = call.dtype("out_dtype", dtypes_named({"float16", "bfloat16", "float32", "float8_e4m3fn"}));
  double out_scale = call.number("out_scale").value_or(1.0);
  bool batch_invariant = call.flag("batch_invariant").value_or(false);
};

struct MergeAttentionArgs {
  Call& call;
  const Tensor& o_a = call.input("o_a");
  const Tensor& lse_a = call.input("lse_a");
  const Tensor& o_b = call.input("o_b");
  const Tensor& lse_b = call.input("lse_b");
  const Tensor& out = call.output("out");
  const Tensor& lse = call.output("lse");
};

}  // namespace tvm_kernels
