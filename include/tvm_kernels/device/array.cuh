// A fixed-size array that lives in registers, with element-wise arithmetic.
#pragma once

#include "base.cuh"

namespace tvm_kernels::device {

namespace detail {
// The largest power of two, at most 16, that divides `bytes`.
template <int bytes>
constexpr int kVectorAlignment = (bytes & -bytes) < 16 ? (bytes & -bytes) : 16;
}  // namespace detail

/// N values of T, which may itself be an Array. Index it with constants only (unroll the loop):
/// a run-time index moves it to local memory.
template <class T, int N>
struct alignas(detail::kVectorAlignment<sizeof(T) * N>) Array {
  static_assert(N > 0, "an Array needs at least one element");
  using Element = T;
  static constexpr int kSize = N;

  T values[N];

  TK_DEVICE T& operator[](int i) { return values[i]; }
  TK_DEVICE const T& operator[](int i) const { return values[i]; }
};

namespace detail {
template <class T>
struct Innermost {
  using Type = T;
};
template <class T, int N>
struct Innermost<Array<T, N>> : Innermost<T> {};
}  // namespace detail

/// The scalar type of a possibly nested Array.
template <class A>
using ScalarOf = typename detail::Innermost<A>::Type;

/// Sets every scalar to `value`.
template <class T, int N>
TK_DEVICE void fill(Array<T, N>& array, ScalarOf<T> value) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (kSame<T, ScalarOf<T>>) {
      array[i] = value;
    } else {
      fill(array[i], value);
    }
  }
}

/// An array of type A with every scalar equal to `value`.
template <class A>
TK_DEVICE A filled(ScalarOf<A> value) {
  A array;
  fill(array, value);
  return array;
}

/// Sets every bit to zero.
template <class T, int N>
TK_DEVICE void clear(Array<T, N>& array) {
  if constexpr (sizeof(array) % 4 == 0) {
    array = bit_cast<Array<T, N>>(Array<uint32, sizeof(array) / 4>{});
  } else {
    array = bit_cast<Array<T, N>>(Array<uint8, sizeof(array)>{});
  }
}

/// Copies all of `from` into `to`, starting at `to[kOffset]`.
template <int kOffset = 0, class T, int N, int M>
TK_DEVICE void copy(Array<T, N>& to, const Array<T, M>& from) {
  static_assert(kOffset >= 0 && kOffset + M <= N, "the copy does not fit");
#pragma unroll
  for (int i = 0; i < M; ++i) to[kOffset + i] = from[i];
}

/// The array of `f(array[i])`.
template <class T, int N, class F>
TK_DEVICE auto map(const Array<T, N>& array, F f) {
  Array<decltype(f(array[0])), N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = f(array[i]);
  return result;
}

// Each operator takes two arrays of one type, or an array and a scalar in either order.
#define TK_ARRAY_OPERATOR(op)                                                      \
  template <class T, int N>                                                        \
  TK_DEVICE Array<T, N>& operator op## = (Array<T, N> & a, const Array<T, N>& b) { \
    _Pragma("unroll") for (int i = 0; i < N; ++i) a[i] op## = b[i];                \
    return a;                                                                      \
  }                                                                                \
  template <class T, int N>                                                        \
  TK_DEVICE Array<T, N>& operator op## = (Array<T, N> & a, ScalarOf<T> b) {        \
    return a op## = filled<Array<T, N>>(b);                                        \
  }                                                                                \
  template <class T, int N>                                                        \
  TK_DEVICE Array<T, N> operator op(const Array<T, N>& a, const Array<T, N>& b) {  \
    Array<T, N> result = a;                                                        \
    return result op## = b;                                                        \
  }                                                                                \
  template <class T, int N>                                                        \
  TK_DEVICE Array<T, N> operator op(const Array<T, N>& a, ScalarOf<T> b) {         \
    return a op filled<Array<T, N>>(b);                                            \
  }                                                                                \
  template <class T, int N>                                                        \
  TK_DEVICE Array<T, N> operator op(ScalarOf<T> a, const Array<T, N>& b) {         \
    return filled<Array<T, N>>(a) op b;                                            \
  }

TK_ARRAY_OPERATOR(+)
TK_ARRAY_OPERATOR(-)
TK_ARRAY_OPERATOR(*)
TK_ARRAY_OPERATOR(/)
#undef TK_ARRAY_OPERATOR

template <class T, int N>
TK_DEVICE Array<T, N> operator-(const Array<T, N>& a) {
  return map(a, [](const T& value) { return T(-value); });
}

}  // namespace tvm_kernels::device
