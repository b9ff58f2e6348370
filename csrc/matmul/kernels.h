// The CUDA kernels of a product.
#pragma once

#include "cuda/runtime.h"
#include "matmul/params.h"

namespace tvm_kernels::cuda {

/// The most slots that an ExpertTile of this product may have. Of `p.routing` it reads nothing.
int expert_tile_slots(const MatmulParams& p, const Device& device);

/// Of x.
inline int element_size(DType dtype) {
  return kActivations.contains(dtype) ? float_size(dtype) : 1;
}

inline bool holds_vectors(const Matrices& array, int size, int bytes) {
  const auto bits = uintptr_t(array.data) | array.expert_stride | array.row_stride;
  return !array || (array.step == size && bits % bytes == 0);
}

inline bool has_tensor_map(const Matrices& array, int size) {
  return holds_vectors(array, size, 16) &&
         uint64_t(array.expert_stride | array.row_stride) >> 40 == 0;
}

// Only for what `hopper_takes`.
template <class T>
void run_hopper(const MatmulParams& p, const Launcher& launcher);
void run_hopper_8_bit(const MatmulParams& p, const Launcher& launcher);

/// It takes every product, on every GPU.
void run_portable(const MatmulParams& p, const Launcher& launcher);
bool portable_uses_scratch(const MatmulParams& p, const Device& device);

}  // namespace tvm_kernels::cuda
