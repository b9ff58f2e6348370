// The checks that all attention operators share.
#pragma once

#include <optional>

#include "attention/softmax.h"
#include "ffi/kv_cache.h"

namespace tvm_kernels {

/// The array's last axis.
int checked_head_size(const Tensor& array, int limit);

/// The query heads to each of the `kv_heads` that `whose` describes. q has fewer than 2^31 heads.
Divisor checked_group(const Tensor& q, int64_t kv_heads, const char* whose);

/// The most tokens that a sequence's pages can hold, or `limit` if that is less.
int checked_capacity(const Tensor& page_table, const PagedKv& kv, const Tensor& k_cache,
                     int64_t batch, int64_t limit);

struct SoftmaxArgs {
  const Tensor &q, &sinks;
  std::optional<double> scale, softcap;
  std::optional<int64_t> window;
};

struct SoftmaxOptions {
  float scale;
  int window;  ///< 0 for none.
  SoftCap softcap;
  Row sinks;
};

SoftmaxOptions checked_softmax(const SoftmaxArgs& a, int64_t max_window);

/// Fills the members of `p` that are named as those of SoftmaxOptions.
void check_softmax(const auto& a, int64_t max_window, auto& p) {
  const SoftmaxOptions options =
      checked_softmax({a.q, a.sinks, a.scale, a.softcap, a.window}, max_window);
  p.scale = options.scale, p.window = options.window;
  p.softcap = options.softcap, p.sinks = options.sinks;
}

/// `query` is the exported function that gives `bytes`.
void check_scratch(const Tensor& scratch, int64_t bytes, const char* query);

}  // namespace tvm_kernels
