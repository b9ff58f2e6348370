// Copies of boxes between global and shared memory, which one thread starts (TMA). Needs compute
// capability 9.0: before it the header declares nothing but TensorMap.
#pragma once

#include "barrier.cuh"

namespace tvm_kernels::device {

/// A `CUtensorMap`: an array, and the box that one copy moves. The host makes it with
/// `cuTensorMapEncodeTiled`. It lies in a `__grid_constant__` parameter, or in global memory.
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900

// The instruction `text(rank, coordinates)`, whose other operands are the first three.
#define TK_FOR_RANK(text, ...)                                                       \
  static_assert(N >= 1 && N <= 5, "a tensor map has 1 to 5 axes");                   \
  Array<int, 5> c{};                                                                 \
  copy(c, corner);                                                                   \
  if constexpr (N == 1) TK_WITH_CORNER(text("1d", "{%3}"), __VA_ARGS__);             \
  if constexpr (N == 2) TK_WITH_CORNER(text("2d", "{%3, %4}"), __VA_ARGS__);         \
  if constexpr (N == 3) TK_WITH_CORNER(text("3d", "{%3, %4, %5}"), __VA_ARGS__);     \
  if constexpr (N == 4) TK_WITH_CORNER(text("4d", "{%3, %4, %5, %6}"), __VA_ARGS__); \
  if constexpr (N == 5) TK_WITH_CORNER(text("5d", "{%3, %4, %5, %6, %7}"), __VA_ARGS__);
#define TK_WITH_CORNER(text, shared, barrier, blocks, policy)                               \
  asm volatile(text::"l"(&map), "r"(shared), "r"(barrier), "r"(c[0]), "r"(c[1]), "r"(c[2]), \
               "r"(c[3]), "r"(c[4]), "h"(uint16(blocks)), "l"(uint64(policy))               \
               : "memory")

/// Tells L2 whether to give up a copy's lines before all others.
TK_DEVICE uint64 eviction_policy(bool evicts_first) {
  // An explicit `evict_normal` is not the default, and streams about a tenth slower.
  uint64 first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(usual));
  return evicts_first ? first : usual;
}

/// Starts copying the box at `corner`, innermost axis first, to the shared address `target`. What
/// lies outside the array arrives as zeros. All of the box counts among `arrived`'s bytes.
template <int N>
TK_DEVICE void load_box(uint32 target, const TensorMap& map, const Array<int, N>& corner,
                        Barrier& arrived) {
#define TK_LOAD(rank, at)                                 \
  "cp.async.bulk.tensor." rank                            \
  ".shared::cluster.global.mbarrier::complete_tx::bytes " \
  "[%1], [%0, " at "], [%2];"
  TK_FOR_RANK(TK_LOAD, target, arrived.address(), 0, 0)
#undef TK_LOAD
}

/// The same with an `eviction_policy`.
template <int N>
TK_DEVICE void load_box(uint32 target, const TensorMap& map, const Array<int, N>& corner,
                        Barrier& arrived, uint64 policy) {
#define TK_LOAD(rank, at)                                                \
  "cp.async.bulk.tensor." rank                                           \
  ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint " \
  "[%1], [%0, " at "], [%2], %9;"
  TK_FOR_RANK(TK_LOAD, target, arrived.address(), 0, policy);
#undef TK_LOAD
}

/// The same for each block of the cluster whose bit is set in `blocks`, with one read. Each gets
/// the box at its own `target`, and counts it at its own `arrived`.
template <int N>
TK_DEVICE void broadcast_box(uint32 target, const TensorMap& map, const Array<int, N>& corner,
                             Barrier& arrived, int blocks, uint64 policy = eviction_policy(false)) {
#define TK_BROADCAST(rank, at)                                                              \
  "cp.async.bulk.tensor." rank                                                              \
  ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint " \
  "[%1], [%0, " at "], [%2], %8, %9;"
  TK_FOR_RANK(TK_BROADCAST, target, arrived.address(), blocks, policy);
#undef TK_BROADCAST
}

/// Spares the first copy the wait for its map.
TK_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts bringing that box into L2.
template <int N>
TK_DEVICE void prefetch_box(const TensorMap& map, const Array<int, N>& corner) {
#define TK_PREFETCH(rank, at) "cp.async.bulk.prefetch.tensor." rank ".L2.global [%0, " at "];"
  TK_FOR_RANK(TK_PREFETCH, 0, 0, 0, 0)
#undef TK_PREFETCH
}

/// Starts the opposite copy, after `publish_shared`. What lies outside the array is dropped.
template <int N>
TK_DEVICE void store_box(const TensorMap& map, const Array<int, N>& corner, uint32 source) {
#define TK_STORE(rank, at) \
  "cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%0, " at "], [%1];"
  TK_FOR_RANK(TK_STORE, source, 0, 0, 0);
#undef TK_STORE
}
#undef TK_WITH_CORNER
#undef TK_FOR_RANK

/// Closes this thread's stores since the last call into a group. Waits until all groups but the
/// newest kPending have read their shared memory.
template <int kPending = 0>
TK_DEVICE void wait_for_box_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read %0;" ::"n"(kPending)
               : "memory");
}

#endif

}  // namespace tvm_kernels::device
