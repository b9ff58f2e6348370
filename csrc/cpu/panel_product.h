// The register-blocked matrix product of the CPU back end. One operand is read a number at a time,
// so it needs no packing, and the other is a panel: a matrix that is a few vectors wide.
#pragma once

#include "cpu/vector.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// Four rows of sums, a row of the panel and one number fill the 16 registers of AVX2.
constexpr int kPanelVectors = 3;
constexpr int kPanelWidth = kPanelVectors * kLanes;

/// A product's rows are a multiple of this.
constexpr int kProductRows = 8;

/// A product pauses for other work after so much of its depth, which takes 100 to 200 cycles.
constexpr int kTurnDepth = 16;

/// `c = a b`, or `c = c * keep + a b`, where `a` is [rows, depth], and the panels `b` and `c` are
/// [depth] and [rows] rows of vectors. Each element of `a b` is one chain of multiply-adds in the
/// order of the depth, so its bits depend neither on its place nor on the other sizes.
struct PanelProduct {
  const float* a;
  int64_t row_stride, depth_stride;  ///< Of `a`, in floats.
  const Floats* b;
  Floats* c;
  int rows, depth;
  const Floats* keep = nullptr;  ///< A factor for each column.

  /// The panels are 1 to kPanelVectors wide. Each `aside` gets `turns(vectors)` calls of its
  /// `take_turn`, evenly spread. With one, the depth is a multiple of kTurnDepth.
  void run(int vectors, auto&... aside) const {
    static_assert(kPanelVectors == 3);
    vectors == 3 ? blocks<3>(aside...) : vectors == 2 ? blocks<2>(aside...) : blocks<1>(aside...);
  }

  int turns(int vectors) const { return rows / block_rows(vectors) * (depth / kTurnDepth); }

 private:
  /// Eight chains or more hide the latency of a multiply-add.
  static constexpr int block_rows(int vectors) {
    return vectors == 1 || kIsa == Isa::kAvx512 ? kProductRows : 4;
  }

  template <int kVectors>
  [[gnu::noinline]] void blocks(auto&... aside) const {
    constexpr int kRows = block_rows(kVectors);
    for (int row = 0; row < rows; row += kRows) block<kRows, kVectors>(row, aside...);
  }

  template <int kRows, int kVectors>
  TK_INLINE void block(int first_row, auto&... aside) const {
    Floats sums[kRows * kVectors];
#pragma GCC unroll 24
    for (Floats& sum : sums) sum = Floats{};
    const float* numbers = a + first_row * row_stride;
    for (const Floats *row = b, *end = b + int64_t(depth) * kVectors; row != end;) {
      (aside.take_turn(), ...);
      const Floats* const pause = sizeof...(aside) ? row + kTurnDepth * kVectors : end;
      do {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i) {
          const Floats number = splat(numbers[i / kVectors * row_stride]);
          sums[i] = multiply_add(number, row[i % kVectors], sums[i]);
        }
        numbers += depth_stride, row += kVectors;
      } while (row != pause);
    }
    Floats* const results = c + int64_t(first_row) * kVectors;
    const Floats* const factors = keep;
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      results[i] = factors ? multiply_add(results[i], factors[i % kVectors], sums[i]) : sums[i];
    }
  }
};

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
