// The launch of operators that treat every element alike: one vector per thread, numbered across
// rows, so that no width leaves threads idle.
#pragma once

#include <algorithm>

#include "core/rows.h"
#include "cuda/runtime.h"
#include "cuda/unaligned.cuh"

namespace tvm_kernels::cuda {

constexpr int kElementwiseThreads = 256;

/// `f(access)` for the fastest access that `is_aligned(elements)` allows. `dtype` is the widest of
/// the activations.
template <class IsAligned, class F>
void with_elementwise_access(DType dtype, int64_t width, IsAligned is_aligned, F f) {
  const bool packed = dtype != DType::kFloat32;
  const int elements = vector_size(packed);
  if (is_aligned(elements)) return with_aligned_access(packed, dtype, f);
  if (width <= elements || !is_aligned(1)) return f(Strided{width});
  with_aligned_access(packed, dtype, [&]<class Aligned>(Aligned) { f(Unaligned<Aligned>{}); });
}

template <class Access>
std::string elementwise_variant(const char* kernel) {
  return concat(kernel, kIsUnaligned<Access> ? "<unaligned " : "<", Access::kName, ">");
}

/// The most vectors that a row overlaps.
template <class Access>
TK_INLINE uint64_t row_vectors(const RowSpace& rows) {
  return ceil_div<uint64_t>(rows.width + kIsUnaligned<Access> * (Access::kSize - 1), Access::kSize);
}

template <class Access>
LaunchShape elementwise_shape(const RowSpace& rows) {
  const int64_t vectors = rows.count * row_vectors<Access>(rows);
  return {ceil_div<int64_t>(vectors, kElementwiseThreads), kElementwiseThreads};
}

/// This thread's vector.
template <class Access>
struct Place {
  /// `find_rows(index)` finds the row of each array, and returns the output's.
  template <class F>
  TK_DEVICE Place(const RowSpace& rows, F find_rows) {
    const uint64_t vector = uint64_t(blockIdx.x) * kElementwiseThreads + threadIdx.x;
    row = vector / row_vectors<Access>(rows);
    column = (vector - row * row_vectors<Access>(rows)) * Access::kSize;
    inside = row < rows.count;
    const Row output = rows.at_row(row, find_rows);
    if constexpr (kIsUnaligned<Access>) {
      column -= Access::misalignment(output, 0);
      inside &= column < rows.width;
      column = std::clamp<int64_t>(column, 0, rows.width - Access::kSize);
    }
  }

  int64_t row, column;
  bool inside;
};

}  // namespace tvm_kernels::cuda
