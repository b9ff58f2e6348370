// Stores that bypass the caches, so that a line of a large result is not read before it is written.
#pragma once

#include "core/rows.h"
#include "cpu/vector.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// `target` is aligned to the vector's size.
template <class Vector>
TK_INLINE void write_streaming(void* target, const Vector& vector) {
#if defined(__AVX512F__)
  if constexpr (sizeof vector == 64)
    return _mm512_stream_si512(static_cast<__m512i*>(target), __m512i(vector));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof vector == 32)
    return _mm256_stream_si256(static_cast<__m256i*>(target), __m256i(vector));
  if constexpr (sizeof vector == 16)
    return _mm_stream_si128(static_cast<__m128i*>(target), __m128i(vector));
#endif
  write(target, vector);
}

/// A thread calls this after its last streaming store, which other threads could miss otherwise.
TK_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

/// Whether to stream `result`: it is too large to stay in cache, is not there already as one of
/// the `inputs`, and its rows are aligned for their stores, which take bfloat16 in pairs.
template <class... Inputs>
bool should_stream(const RowSpace& rows, const Rows& result, const Inputs&... inputs) {
  constexpr int64_t kLeastBytes = 16 << 20;
  uint64_t offsets = uintptr_t(result.data);
  for (int64_t stride : result.stride) offsets |= stride;
  const int store_bytes = sizeof(Floats) / (result.dtype == DType::kFloat16 ? 2 : 1);
  return rows.count * rows.width >= kLeastBytes / float_size(result.dtype) &&
         offsets % store_bytes == 0 && ((result.data != inputs.data) && ...);
}

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
