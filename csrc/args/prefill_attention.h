// Written by `./run generate`, from tvm_kernels/_ops.
// clang-format off
#pragma once

#include "args/choices.h"
#include "ffi/call.h"

namespace tvm_kernels {

struct AttentionArgs {
  Call& call;
  const Tensor& q = call.input("q");
  const Tensor& k = call.input("k");
  const Tensor& v = call.input("v");
  const Tensor& mask = call.optional_input("mask");
  const Tensor& sinks = call.optional_input("sinks");
  const Tensor& out = call.output("out");
  const Tensor& lse = call.optional_output("lse");
  bool causal = call.flag("causal").value_or(false);
  std::optional<double> scale = call.number("scale");
  std::optional<int64_t> window = call.integer("window");
  std::optional<double> softcap = call.number("softcap");
};

struct VarlenAttentionArgs {
  Call& call;
  const Tensor& q = call.input("q");
  const Tensor& k = call.input("k");
  const Tensor& v = call.input("v");
  const Tensor& q_offsets = call.input("q_offsets");
  const Tensor& k_offsets = call.optional_input("k_offsets");
  const Tensor& sinks = call.optional_input("sinks");
  const Tensor& out = call.output("out");
  const Tensor& lse = call.optional_output("lse");
  const Tensor& scratch = call.scratch("scratch");
  bool causal = call.flag("causal").value_or(false);
  std::optional<double> scale = call.number("scale");
  std::optional<int64_t> window = call.integer("window");
  std::optional<double> softcap = call.number("softcap");
};

struct PagedAttentionArgs {
  Call& call;
  const Tensor& q = call.input("q");
  const Tensor& k_cache = call.input("k_cache");
  const Tensor& v_cache = call.input("v_cache");
  const Tensor& page_table = call.optional_input("page_table");
  const Tensor& seq_lens = call.input("seq_lens");
  const Tensor& q_offsets = call.input("q_offsets");
  const Tensor& k_scale = call.optional_input("k_scale");
  const Tensor& v_scale = call.optional_input("v_scale");
  const Tensor& sinks = call.optional_input("sinks");
  const Tensor& out = call.output("out");
  const Tensor& lse = call.optional_output("lse");
  const Tensor& scratch = call.scratch("scratch");
  bool causal = call.flag("causal").value_or(true);
  std::optional<double> scale = call.number("scale");
  CacheLayout layout = call.choice<CacheLayout>("layout", kCacheLayoutTexts).value_or(CacheLayout::kNhd);
  std::optional<double> k_scale_value = call.number("k_scale");
  std::optional<double> v_scale_value = call.number("v_scale");
  std::optional<int64_t> window = call.integer("window");
  std::optional<double> softcap = call.number("softcap");
  bool batch_invariant = call.flag("batch_invariant").value_or(false);
};

}  // namespace tvm_kernels
