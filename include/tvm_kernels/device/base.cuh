// The scalar types and helpers under all device headers. No standard header is included, because
// NVRTC has none.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "tvm_kernels' device headers need compute capability 8.0 or later"
#endif

#define TK_DEVICE __device__ __forceinline__

namespace tvm_kernels::device {

using int8 = signed char;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float8_e4m3 = __nv_fp8_e4m3;
using float8_e5m2 = __nv_fp8_e5m2;

constexpr int kWarpSize = 32;
constexpr uint32 kAllLanes = 0xffffffffu;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

/// The bits of `value` as a `To` of the same size.
template <class To, class From>
TK_DEVICE To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

/// A value of 32 bits, which the compiler must compute here and keep in a register. It might else
/// derive it again for each use, or put off deriving it.
template <class T>
TK_DEVICE T kept(T value) {
  if constexpr (kSame<T, float>) {
    asm volatile("" : "+f"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

/// This thread's index in its warp, for a block of any shape.
TK_DEVICE int lane_index() {
  int lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

/// This thread's index in its block, for a block of any shape.
TK_DEVICE int thread_index() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

}  // namespace tvm_kernels::device
