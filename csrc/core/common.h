// Small things that every layer uses.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define TK_INLINE __host__ __device__ __forceinline__
#else
#define TK_INLINE inline __attribute__((always_inline))
#endif

/// Keeps a rare loop small on the GPU, where it would crowd the instruction cache.
#ifdef __CUDA_ARCH__
#define TK_NO_UNROLL _Pragma("unroll 1")
#else
#define TK_NO_UNROLL
#endif

namespace tvm_kernels {

template <class Int>
TK_INLINE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

template <class Int>
TK_INLINE constexpr Int round_up(Int a, Int multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// Carries a type into a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// `kind` names the Python exception. The exported function puts the operator's name in front.
struct Error : std::runtime_error {
  Error(const char* kind, const std::string& message) : runtime_error(message), kind(kind) {}
  const char* kind;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void type_error(const Parts&... parts) {
  throw Error("TypeError", concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void value_error(const Parts&... parts) {
  throw Error("ValueError", concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void runtime_error(const Parts&... parts) {
  throw Error("RuntimeError", concat(parts...));
}

}  // namespace tvm_kernels
