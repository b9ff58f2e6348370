// A paged cache of keys and values, and the small arrays that go with it.
#pragma once

#ifdef __CUDACC__
#include <tvm_kernels/device/global.cuh>
#endif

#include <algorithm>
#include <cstring>

#include "core/divisor.h"
#include "core/rows.h"

namespace tvm_kernels {

/// One element. Only on the CPU can an array be misaligned for its type.
template <class T>
TK_INLINE T read_element(const char* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
#endif
}

/// An element of an int32 or int64 array.
TK_INLINE int64_t read_index(const Row& row, int64_t i) {
  const char* address = row.address(i);
  return row.dtype == DType::kInt32 ? read_element<int32_t>(address)
                                    : read_element<int64_t>(address);
}

/// The same, saturated to 32 bits, or `fallback` if the array is absent. On the GPU it has no
/// branch, so that several are in flight together.
TK_INLINE int read_small_index(const Row& row, int i, int fallback) {
#ifdef __CUDA_ARCH__
  const int* words = reinterpret_cast<const int*>(row.data + uint32_t(i) * row.step);
  device::Array<int, 1> low{{fallback}}, high{};
  device::load_if(bool(row), low, words);
  device::load_if(row.dtype == DType::kInt64, high, words + 1);
  return row.dtype != DType::kInt64 || high[0] == low[0] >> 31 ? low[0] : INT32_MAX ^ high[0] >> 31;
#else
  return row ? std::clamp<int64_t>(read_index(row, i), INT32_MIN, INT32_MAX) : fallback;
#endif
}

/// Either of K and V. Strides are in bytes, and a head's elements are contiguous.
struct Cache4d {
  char* data;
  int64_t page_stride, token_stride, head_stride;
  Row scales;  ///< Per head, if they are an array.
  float scale;

  TK_INLINE char* address(int64_t page, int token, int head) const {
    return data + page * page_stride + token * token_stride + head * head_stride;
  }
  TK_INLINE float scale_of(int head) const {
    return scales ? read_element<float>(scales.address(head)) : scale;
  }
  bool is_aligned(int bytes) const {
    return ((uintptr_t(data) | page_stride | token_stride | head_stride) & (bytes - 1)) == 0;
  }
};

struct PagedKv {
  Cache4d k, v;
  DType dtype;  ///< A uint8 cache counts as float8_e4m3fn.
  int element_size;
  int pages;
  Divisor page_size;  ///< 1 when pages are empty, and `pages` is then 0.
  int heads, head_size;

  TK_INLINE int64_t slots() const { return int64_t(pages) * page_size.value; }
};

}  // namespace tvm_kernels
