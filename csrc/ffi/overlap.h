// Whether arrays share memory.
#pragma once

#include "ffi/tensor.h"

namespace tvm_kernels {

/// Whether the two name the same bytes for every index.
bool same_view(const Tensor& a, const Tensor& b);

/// Exact for equal strides, and by address range otherwise.
bool overlap(const Tensor& a, const Tensor& b);

/// Whether two indices of the array share a byte.
bool overlaps_itself(const Tensor& tensor);

}  // namespace tvm_kernels
