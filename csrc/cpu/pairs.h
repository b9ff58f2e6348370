// A faster way through bfloat16 rows, for passes that treat every element alike. Two neighbours
// share a 32-bit lane, so a shift and a mask widen them, and nothing moves between lanes.
#pragma once

#include <bit>
#include <type_traits>

#include "cpu/row_access.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// The elements in the even and in the odd columns of a run of 2 * kLanes.
struct Pair {
  Floats even, odd;
};

TK_INLINE Pair operator+(Pair a, Pair b) { return {a.even + b.even, a.odd + b.odd}; }
TK_INLINE Pair operator*(Pair a, Pair b) { return {a.even * b.even, a.odd * b.odd}; }
TK_INLINE Pair operator+(Pair a, float b) { return {a.even + b, a.odd + b}; }
TK_INLINE Pair operator-(Pair a, float b) { return {a.even - b, a.odd - b}; }
TK_INLINE Pair operator*(Pair a, float b) { return {a.even * b, a.odd * b}; }

/// `Packed<BFloat16>` on Pairs, with the same bits. Parameters are bfloat16 too.
struct Paired {
  static_assert(std::endian::native == std::endian::little);

  TK_INLINE static Pair load(const Row& row, int64_t column) {
    const Bits both = read<Bits>(address(row, column));
    return {Floats(both << 16), Floats(both & 0xffff0000)};
  }
  TK_INLINE static Pair load_parameter(const Row& row, int64_t column) { return load(row, column); }
  TK_INLINE static void store(const Row& row, int64_t column, Pair values, bool streams) {
    const Bits both = join(round(values, row.dtype));
    streams ? write_streaming(address(row, column), both) : write(address(row, column), both);
  }
  TK_INLINE static void store_exact(const Row& row, int64_t column, Pair values) {
    write(address(row, column), join(values));
  }
  TK_INLINE static Pair within_row(Pair values) { return values; }
  TK_INLINE static Pair round(Pair values, DType) {
    return {BFloat16::round(values.even), BFloat16::round(values.odd)};
  }
  TK_INLINE static Pair round_parameter(Pair values, DType dtype) { return round(values, dtype); }
  TK_INLINE static Pair round_own(Pair values, DType) {
    return {BFloat16::round_own(values.even), BFloat16::round_own(values.odd)};
  }
  TK_INLINE static char* address(const Row& row, int64_t column) { return row.data + 2 * column; }

 private:
  TK_INLINE static Bits join(Pair rounded) { return Bits(rounded.even) >> 16 | Bits(rounded.odd); }
};

/// `Packed<Float32>` whose parameters are float32 too, which spares the loop their branches.
struct AllFloat32 : Packed<Float32> {
  TK_INLINE static Floats load_parameter(const Row& row, int64_t column) {
    return load(row, column);
  }
  TK_INLINE static Floats round_parameter(Floats values, DType) { return values; }
};

/// `each_vector`, with Paired or AllFloat32 as far as they go, if `are_alike` says that the
/// parameters have the dtype of the packed rows.
template <class Access, class F>
TK_INLINE void each_pair_or_vector(Access access, bool are_alike, int64_t begin, int64_t end, F f) {
  if constexpr (std::is_same_v<Access, Packed<BFloat16>>) {
    if (are_alike) {
      for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) f(Paired{}, begin);
    }
  } else if constexpr (std::is_same_v<Access, Packed<Float32>>) {
    if (are_alike) {
      for (; begin + kLanes <= end; begin += kLanes) f(AllFloat32{}, begin);
    }
  }
  each_vector(access, begin, end, f);
}

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
