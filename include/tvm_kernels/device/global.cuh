// Vector loads and stores in global memory, with cache policies.
#pragma once

#include "array.cuh"

namespace tvm_kernels::device {

enum class Cache {
  kDefault,
  kReadOnly,   ///< Loads only. Nothing may write the data while the kernel runs.
  kStreaming,  ///< Used once: first in line for eviction.
  kL2Only,     ///< Bypasses L1, and leaves it to data that is used again.
};

namespace detail {

// The type that moves a `Vector` in one instruction, or in several of 16 bytes.
template <int kBytes>
struct WordFor {
  static_assert(kBytes % 16 == 0, "a vector has 1, 2, 4 or 8 bytes, or a multiple of 16");
  using Type = uint4;
};
// clang-format off
template <> struct WordFor<1> { using Type = uint8; };
template <> struct WordFor<2> { using Type = uint16; };
template <> struct WordFor<4> { using Type = uint32; };
template <> struct WordFor<8> { using Type = uint2; };
// clang-format on

template <class Vector>
using Word = typename WordFor<sizeof(Vector)>::Type;
template <class Vector>
using Words = Array<Word<Vector>, sizeof(Vector) / sizeof(Word<Vector>)>;

}  // namespace detail

/// N elements from `source`, which is aligned to their size or to 16 bytes, whichever is less.
template <int N, Cache kCache = Cache::kDefault, class T>
TK_DEVICE Array<T, N> load(const T* source) {
  using Vector = Array<T, N>;
  const auto* from = reinterpret_cast<const detail::Word<Vector>*>(source);
  detail::Words<Vector> words;
#pragma unroll
  for (int i = 0; i < words.kSize; ++i) {
    if constexpr (kCache == Cache::kReadOnly) {
      words[i] = __ldg(from + i);
    } else if constexpr (kCache == Cache::kStreaming) {
      words[i] = __ldcs(from + i);
    } else if constexpr (kCache == Cache::kL2Only) {
      words[i] = __ldcg(from + i);
    } else {
      __builtin_assume(__isGlobal(from));
      words[i] = from[i];
    }
  }
  return bit_cast<Vector>(words);
}

/// As `load`, for 4, 8 or 16 bytes, if `condition` holds; else `vector` keeps its value. It needs
/// no branch, so several in a row are all in flight before the first is used.
template <class T, int N>
TK_DEVICE void load_if(bool condition, Array<T, N>& vector, const T* source) {
  static_assert(sizeof(vector) == 4 || sizeof(vector) == 8 || sizeof(vector) == 16,
                "load_if moves 4, 8 or 16 bytes");
  auto w = bit_cast<Array<uint32, sizeof(vector) / 4>>(vector);
  if constexpr (sizeof(vector) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
                 : "+r"(w[0])
                 : "l"(source), "r"(int(condition))
                 : "memory");
  } else if constexpr (sizeof(vector) == 8) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(w[0]), "+r"(w[1])
                 : "l"(source), "r"(int(condition))
                 : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
        : "l"(source), "r"(int(condition))
        : "memory");
  }
  vector = bit_cast<Array<T, N>>(w);
}

/// Writes `vector` to `target`, which is aligned as for `load`.
template <Cache kCache = Cache::kDefault, class T, int N>
TK_DEVICE void store(T* target, const Array<T, N>& vector) {
  static_assert(kCache != Cache::kReadOnly, "a store cannot be read-only");
  using Vector = Array<T, N>;
  auto* to = reinterpret_cast<detail::Word<Vector>*>(target);
  const auto words = bit_cast<detail::Words<Vector>>(vector);
#pragma unroll
  for (int i = 0; i < words.kSize; ++i) {
    if constexpr (kCache == Cache::kStreaming) {
      __stcs(to + i, words[i]);
    } else if constexpr (kCache == Cache::kL2Only) {
      __stcg(to + i, words[i]);
    } else {
      __builtin_assume(__isGlobal(to));
      to[i] = words[i];
    }
  }
}

/// Starts bringing the line at `address` into L2. It reads no value, and L2 is where all writes
/// meet, so it is safe before `wait_for_previous_kernel`.
TK_DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace tvm_kernels::device
