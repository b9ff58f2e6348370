// Copies from global to shared memory that pass through no register (`cp.async`).
#pragma once

#include "base.cuh"

namespace tvm_kernels::device {

/// Starts copying kBytes to the shared address `target`. Only the first `source_bytes` are read,
/// and the rest is filled with zeros. Both addresses are aligned to kBytes.
template <int kBytes>
TK_DEVICE void copy_async(uint32 target, const void* source, int source_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "cp.async moves 4, 8 or 16 bytes");
  if constexpr (kBytes == 16) {  // Only this size can bypass L1.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(kBytes), "r"(source_bytes)
                 : "memory");
  }
}

/// The same for all of kBytes or none, which takes fewer instructions.
template <int kBytes>
TK_DEVICE void copy_async_or_clear(uint32 target, const void* source, bool copies) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred clears;\n"
        "setp.eq.u32 clears, %2, 0;\n"
        "cp.async.cg.shared.global [%0], [%1], 16, clears; }" ::"r"(target),
        "l"(source), "r"(int(copies))
        : "memory");
  } else {
    copy_async<kBytes>(target, source, copies ? kBytes : 0);
  }
}

/// The same for 16 bytes of a long stream. L2 gives up their line before others, so the stream does
/// not push out what is needed again, such as the code of this kernel and the next.
TK_DEVICE void stream_async_or_clear(uint32 target, const void* source, bool copies) {
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred clears;\n"
      "setp.eq.u32 clears, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, clears, %3; }" ::"r"(target),
      "l"(source), "r"(int(copies)), "l"(policy)
      : "memory");
}

/// Starts copying 16 bytes if `condition` is not 0, without a branch. Else it writes nothing. The
/// whole line of 128 bytes comes into L2, for a caller that walks along rows in shorter steps.
TK_DEVICE void copy_async_if(uint32 condition, uint32 target, const void* source) {
  asm volatile(
      "{ .reg .pred copies;\n"
      "setp.ne.u32 copies, %2, 0;\n"
      "@copies cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(target),
      "l"(source), "r"(condition)
      : "memory");
}

/// Closes the copies that this thread started since its last commit into a group.
TK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups but the newest kPending. Other threads may read the data
/// after a barrier.
template <int kPending = 0>
TK_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace tvm_kernels::device
