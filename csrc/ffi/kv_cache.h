// The arguments that describe a KV cache, checked once for every operator that takes one.
#pragma once

#include "core/kv_cache.h"
#include "ffi/call.h"

namespace tvm_kernels {

constexpr DTypeSet kIndices{DType::kInt32, DType::kInt64};

struct CacheArrays {
  const Tensor &k, &v, &k_scale, &v_scale;
};

/// Reads the next three arguments, which are the layout and the two scales as numbers.
/// `activation` is the array whose dtype a 16- or 32-bit cache must have, and whose last axis is
/// the head size.
PagedKv read_paged_kv(Call& call, const CacheArrays& arrays, const Tensor& activation);

}  // namespace tvm_kernels
