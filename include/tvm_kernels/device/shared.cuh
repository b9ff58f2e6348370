// Shared memory by 32-bit address, which takes one register where a pointer takes two.
#pragma once

#include "array.cuh"

namespace tvm_kernels::device {

/// The address in shared memory of `pointer`. Offsets from it are in bytes.
TK_DEVICE uint32 shared_address(const void* pointer) {
  return uint32(__cvta_generic_to_shared(pointer));
}

/// A barrier for `warps` whole warps of a block. Each such group has its own `id`, from 0 to 15;
/// `__syncthreads` uses 0.
TK_DEVICE void sync_warps(int id, int warps) {
  asm volatile("barrier.sync.aligned %0, %1;" ::"r"(id), "r"(warps * kWarpSize) : "memory");
}

/// Counts this warp among the `warps` of that barrier, without waiting for the others.
TK_DEVICE void arrive_at_warps(int id, int warps) {
  asm volatile("barrier.arrive.aligned %0, %1;" ::"r"(id), "r"(warps * kWarpSize) : "memory");
}

/// N elements at `address`, which is aligned to their size or to 16 bytes, whichever is less.
template <class T, int N>
TK_DEVICE Array<T, N> load_shared(uint32 address) {
  constexpr int kBytes = sizeof(T) * N;
  Array<uint32, (kBytes + 3) / 4> w;
  if constexpr (kBytes == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
    return bit_cast<Array<T, N>>(uint8(w[0]));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
    return bit_cast<Array<T, N>>(uint16(w[0]));
  } else {
    if constexpr (kBytes == 4) {
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
    } else if constexpr (kBytes == 8) {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(w[0]), "=r"(w[1])
                   : "r"(address)
                   : "memory");
    } else {
      static_assert(kBytes % 16 == 0, "a vector has 1, 2, 4 or 8 bytes, or a multiple of 16");
#pragma unroll
      for (int i = 0; i < w.kSize; i += 4) {
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[i]), "=r"(w[i + 1]), "=r"(w[i + 2]), "=r"(w[i + 3])
                     : "r"(address + 4 * i)
                     : "memory");
      }
    }
    return bit_cast<Array<T, N>>(w);
  }
}

/// Writes `vector` at `address`, which is aligned as for `load_shared`.
template <class T, int N>
TK_DEVICE void store_shared(uint32 address, const Array<T, N>& vector) {
  constexpr int kBytes = sizeof(T) * N;
  if constexpr (kBytes == 1) {
    asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "r"(uint32(bit_cast<uint8>(vector)))
                 : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(bit_cast<uint16>(vector))
                 : "memory");
  } else {
    const auto w = bit_cast<Array<uint32, kBytes / 4>>(vector);
    if constexpr (kBytes == 4) {
      asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(w[0]) : "memory");
    } else if constexpr (kBytes == 8) {
      asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(w[0]), "r"(w[1])
                   : "memory");
    } else {
      static_assert(kBytes % 16 == 0, "a vector has 1, 2, 4 or 8 bytes, or a multiple of 16");
#pragma unroll
      for (int i = 0; i < w.kSize; i += 4) {
        asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address + 4 * i), "r"(w[i]),
                     "r"(w[i + 1]), "r"(w[i + 2]), "r"(w[i + 3])
                     : "memory");
      }
    }
  }
}

}  // namespace tvm_kernels::device
