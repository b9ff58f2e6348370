// Device memory, for callers that bring no allocator.
#pragma once

#include <cstddef>

namespace tvm_kernels::cuda {

void* allocate(int id, size_t bytes);  ///< Null when the device is full.
void release(int id, void* data) noexcept;
void copy(int id, void* stream, void* to, const void* from, size_t bytes);

}  // namespace tvm_kernels::cuda
