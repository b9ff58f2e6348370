// Sums and maxima over a warp or a block, of one value or of several at once. Every thread gets
// the result, with the same bits on every run.
#pragma once

#include "array.cuh"

namespace tvm_kernels::device {

struct Sum {
  TK_DEVICE static float identity() { return 0.0f; }
  TK_DEVICE float operator()(float a, float b) const { return a + b; }
};

/// The maximum, or NaN if either value is NaN, so that a reduction cannot hide one.
struct Max {
  TK_DEVICE static float identity() { return __uint_as_float(0xff800000u); }
  TK_DEVICE float operator()(float a, float b) const {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
  }
};

/// Reduces one thread's array to a value, as a tree that pairs neighbours first.
template <class Op, int N>
TK_DEVICE float fold(Array<float, N> values, Op op) {
#pragma unroll
  for (int step = 1; step < N; step *= 2) {
#pragma unroll
    for (int i = 0; i + step < N; i += 2 * step) values[i] = op(values[i], values[i + step]);
  }
  return values[0];
}

/// Reduces each element over every aligned run of `lanes` lanes (a power of two), as a tree that
/// pairs neighbours first. All 32 lanes must call it.
template <class Op, int N>
TK_DEVICE Array<float, N> warp_reduce(Array<float, N> values, Op op, int lanes = kWarpSize) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    if (step >= lanes) break;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = op(values[i], __shfl_xor_sync(kAllLanes, values[i], step));
    }
  }
  return values;
}

template <class Op>
TK_DEVICE float warp_reduce(float value, Op op, int lanes = kWarpSize) {
  return warp_reduce(Array<float, 1>{{value}}, op, lanes)[0];
}

/// Reduces each element over a block of any number of whole warps. All of its threads must call it.
template <class Op, int N>
TK_DEVICE Array<float, N> block_reduce(Array<float, N> values, Op op) {
  __shared__ float partial[N][kWarpSize];
  const int lane = lane_index();
  const int warps = blockDim.x * blockDim.y * blockDim.z / kWarpSize;
  values = warp_reduce(values, op);
  if (lane == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) partial[i][thread_index() / kWarpSize] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = lane < warps ? partial[i][lane] : Op::identity();
  __syncthreads();  // A following call writes `partial` again.
  return warp_reduce(values, op);
}

template <class Op>
TK_DEVICE float block_reduce(float value, Op op) {
  return block_reduce(Array<float, 1>{{value}}, op)[0];
}

// The four common cases. `Values` is float or Array<float, N>.
template <class Values>
TK_DEVICE Values warp_sum(const Values& values, int lanes = kWarpSize) {
  return warp_reduce(values, Sum{}, lanes);
}

template <class Values>
TK_DEVICE Values warp_max(const Values& values, int lanes = kWarpSize) {
  return warp_reduce(values, Max{}, lanes);
}

/// The largest absolute value in a warp, or NaN, in one instruction.
TK_DEVICE float warp_max_magnitude(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value) & 0x7fffffff));
}

template <class Values>
TK_DEVICE Values block_sum(const Values& values) {
  return block_reduce(values, Sum{});
}

template <class Values>
TK_DEVICE Values block_max(const Values& values) {
  return block_reduce(values, Max{});
}

}  // namespace tvm_kernels::device
