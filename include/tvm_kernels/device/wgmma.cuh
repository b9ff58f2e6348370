// Hopper's asynchronous matrix products (`wgmma`). A warpgroup, of four warps from a multiple of
// four, calls each function together. Needs sm_90a: for any other target the header declares
// nothing.
//
// A product has 64 rows, of which each warp holds 16 as a Tile. It runs from `begin_products` until
// `wait_for_products`, and meanwhile no other instruction may touch its registers.
#pragma once

#include "shared_tile.cuh"
#include "tile.cuh"

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)

namespace tvm_kernels::device {

constexpr int kWarpgroupSize = 4 * kWarpSize;

namespace detail {

// Of a matrix with the 128-byte swizzle, in which 8 rows take 1024 bytes. In a cluster, the high
// bits of an address hold the block's rank.
TK_DEVICE uint64 descriptor(uint32 address, uint32 panel_bytes) {
  return uint64(0x40000040) << 32 | (address % (1 << 18) >> 4) + (panel_bytes >> 4 << 16);
}

// clang-format off
#define TK_WG_NAMES_8 "%0,%1,%2,%3"
#define TK_WG_NAMES_16 TK_WG_NAMES_8 ",%4,%5,%6,%7"
#define TK_WG_NAMES_32 TK_WG_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TK_WG_NAMES_64 TK_WG_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TK_WG_NAMES_80 TK_WG_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TK_WG_NAMES_96 TK_WG_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TK_WG_NAMES_128 TK_WG_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TK_WG_NAMES_160 TK_WG_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TK_WG_NAMES_176 TK_WG_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TK_WG_NAMES_192 TK_WG_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TK_WG_NAMES_224 TK_WG_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TK_WG_NAMES_256 TK_WG_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define TK_WG_FLOAT(i, j) "+f"(d[i][j])
#define TK_WG_INT(i, j) "+r"(reinterpret_cast<int&>(d[i][j]))
#define TK_WG_SUMS_8(sum, i) sum(i, 0), sum(i, 1), sum(i, 2), sum(i, 3)
#define TK_WG_SUMS_16(sum, i) TK_WG_SUMS_8(sum, i), TK_WG_SUMS_8(sum, i + 1)
#define TK_WG_SUMS_32(sum, i) TK_WG_SUMS_16(sum, i), TK_WG_SUMS_16(sum, i + 2)
#define TK_WG_SUMS_64(sum, i) TK_WG_SUMS_32(sum, i), TK_WG_SUMS_32(sum, i + 4)
#define TK_WG_SUMS_80(sum, i) TK_WG_SUMS_64(sum, i), TK_WG_SUMS_16(sum, i + 8)
#define TK_WG_SUMS_96(sum, i) TK_WG_SUMS_64(sum, i), TK_WG_SUMS_32(sum, i + 8)
#define TK_WG_SUMS_128(sum, i) TK_WG_SUMS_64(sum, i), TK_WG_SUMS_64(sum, i + 8)
#define TK_WG_SUMS_160(sum, i) TK_WG_SUMS_128(sum, i), TK_WG_SUMS_32(sum, i + 16)
#define TK_WG_SUMS_176(sum, i) TK_WG_SUMS_160(sum, i), TK_WG_SUMS_16(sum, i + 20)
#define TK_WG_SUMS_192(sum, i) TK_WG_SUMS_128(sum, i), TK_WG_SUMS_64(sum, i + 16)
#define TK_WG_SUMS_224(sum, i) TK_WG_SUMS_192(sum, i), TK_WG_SUMS_32(sum, i + 24)
#define TK_WG_SUMS_256(sum, i) TK_WG_SUMS_128(sum, i), TK_WG_SUMS_128(sum, i + 16)
#define TK_WGMMA(n, sum, types, a, adds, b, flags, ...)                                        \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #adds ", 0;\n"                         \
               "wgmma.mma_async.sync.aligned.m64n" #n types                                    \
               " {" TK_WG_NAMES_##n "}, " a ", %" #b ", adds" flags "; }"                      \
               : TK_WG_SUMS_##n(sum, 0)                                                        \
               : "r"(int(accumulates)), "l"(right), "n"(int(kRightIsTransposed)), __VA_ARGS__  \
               : "memory");
#define TK_WG_16_BIT(n, types, adds, b, t, a0, a1, a2, a3)                                     \
  if constexpr (kSame<Left, uint64>)                                                           \
    TK_WGMMA(n, TK_WG_FLOAT, types, "%" #a0, adds, b, ", 1, 1, %" #a1 ", %" #t, "l"(left),     \
             "n"(int(kLeftIsTransposed)))                                                      \
  else                                                                                         \
    TK_WGMMA(n, TK_WG_FLOAT, types, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}", adds, b,          \
             ", 1, 1, %" #t, "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]))
#define TK_WG_CASE(n, adds, b, t, a0, ...)                                                     \
  if constexpr (8 * N == n && kSame<T, float16>) {                                             \
    TK_WG_16_BIT(n, "k16.f32.f16.f16", adds, b, t, a0, __VA_ARGS__)                            \
  } else if constexpr (8 * N == n && kSame<T, bfloat16>) {                                     \
    TK_WG_16_BIT(n, "k16.f32.bf16.bf16", adds, b, t, a0, __VA_ARGS__)                          \
  } else if constexpr (8 * N == n && kSame<T, float8_e4m3>) {                                  \
    TK_WGMMA(n, TK_WG_FLOAT, "k32.f32.e4m3.e4m3", "%" #a0, adds, b, ", 1, 1", "l"(left))       \
  } else if constexpr (8 * N == n && kSame<T, int8>) {                                         \
    TK_WGMMA(n, TK_WG_INT, "k32.s32.s8.s8", "%" #a0, adds, b, "", "l"(left))                   \
  } else

// One step of 32 bytes of terms. The left factor is a descriptor or, with 16 bits, a FragmentA.
template <class T, bool kRightIsTransposed, bool kLeftIsTransposed = false, int N, class Left>
TK_DEVICE void wgmma(Array<FragmentC, N>& d, const Left& left, uint64 right, bool accumulates) {
  TK_WG_CASE(8, 4, 5, 6, 7, 8, 9, 10)
  TK_WG_CASE(16, 8, 9, 10, 11, 12, 13, 14)
  TK_WG_CASE(32, 16, 17, 18, 19, 20, 21, 22)
  TK_WG_CASE(64, 32, 33, 34, 35, 36, 37, 38)
  TK_WG_CASE(80, 40, 41, 42, 43, 44, 45, 46)
  TK_WG_CASE(96, 48, 49, 50, 51, 52, 53, 54)
  TK_WG_CASE(128, 64, 65, 66, 67, 68, 69, 70)
  TK_WG_CASE(160, 80, 81, 82, 83, 84, 85, 86)
  TK_WG_CASE(176, 88, 89, 90, 91, 92, 93, 94)
  TK_WG_CASE(192, 96, 97, 98, 99, 100, 101, 102)
  TK_WG_CASE(224, 112, 113, 114, 115, 116, 117, 118)
  TK_WG_CASE(256, 128, 129, 130, 131, 132, 133, 134)
  static_assert(N < 0, "a product has float16, bfloat16, float8_e4m3 or int8 factors, and 8, 16, "
                       "32, 64, 80, 96, 128, 160, 176, 192, 224 or 256 columns");
}
// clang-format on

}  // namespace detail

/// Starts `sums = a * transpose(b)`, or adds that, for the 64 rows of `a` from `first_row`.
/// The sums of int8 factors are the bits of 32-bit integers.
template <int N, class T, int kRows, int kTerms>
TK_DEVICE void multiply_rows(Tile<1, N>& sums, const SharedTile<T, kRows, kTerms>& a, int first_row,
                             const SharedTile<T, 8 * N, kTerms>& b, bool accumulates) {
  const uint64 left = detail::descriptor(a.panel(0, first_row), 0);
  const uint64 right = detail::descriptor(b.panel(0), 0);
#pragma unroll
  for (int k = 0; k < kTerms * sizeof(T) / 32; ++k) {
    const auto step = [&](int panel_bytes) { return k / 4 * (panel_bytes >> 4) + k % 4 * 2; };
    detail::wgmma<T, false>(sums.fragments[0], left + step(a.kPanelBytes),
                            right + step(b.kPanelBytes), accumulates || k > 0);
  }
}

/// The same for the columns of `b` from `first_term`, a multiple of 16. Each warp has 16 rows of
/// `a` in its registers.
template <int N, class T, int K, int kTerms>
TK_DEVICE void multiply_rows(Tile<1, N>& sums, const Array<FragmentA, K>& a,
                             const SharedTile<T, 8 * N, kTerms>& b, int first_term,
                             bool accumulates) {
  const uint64 right = detail::descriptor(b.panel(0), 0);
#pragma unroll
  for (int i = 0; i < K; ++i) {
    const int k = first_term / 16 + i;
    detail::wgmma<T, false>(sums.fragments[0], a[i],
                            right + k / 4 * (b.kPanelBytes >> 4) + k % 4 * 2, accumulates || i > 0);
  }
}

/// Starts `sums = a * b`, or adds that. Each warp has 16 rows of `a` in its registers.
template <int N, class T, int K>
TK_DEVICE void multiply(Tile<1, N>& sums, const Array<FragmentA, K>& a,
                        const SharedTile<T, 16 * K, 8 * N>& b, bool accumulates) {
  const uint64 right = detail::descriptor(b.panel(0), b.kPanelBytes);
#pragma unroll
  for (int k = 0; k < K; ++k)
    detail::wgmma<T, true>(sums.fragments[0], a[k], right + 128 * k, accumulates || k > 0);
}

/// Keeps the compiler from moving a use of these registers across this point.
template <int N>
TK_DEVICE void pin(Tile<1, N>& tile) {
  tile.each([](float& element, int, int) { asm volatile("" : "+f"(element)::"memory"); });
}
template <int K>
TK_DEVICE void pin(Array<FragmentA, K>& fragments) {
#pragma unroll
  for (int i = 0; i < 4 * K; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

/// Comes before products, with the registers that they use.
template <class... Registers>
TK_DEVICE void begin_products(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Closes the products since the last commit into a group.
TK_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all groups but the newest kPending. Name the registers of those that end.
template <int kPending = 0, class... Registers>
TK_DEVICE void wait_for_products(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(registers), ...);
}

/// `sync_warps(id, 4)`, which also tells whether `condition` holds in any thread of the warpgroup.
TK_DEVICE bool warpgroup_any(int id, bool condition) {
  uint32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"
      "barrier.red.or.aligned.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(int(condition))
      : "memory");
  return any;
}

/// Lowers the registers of this warpgroup's threads, so that others may raise theirs. The kernel
/// needs `__launch_bounds__(threads, 1)`, and a branch for each role.
template <int kCount>
TK_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

/// Waits until they are free.
template <int kCount>
TK_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace tvm_kernels::device

#endif
