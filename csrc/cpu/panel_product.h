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

  /// The panels are 1 to kPanelVectors wide.
  void run(int vectors) const {
    static_assert(kPanelVectors == 3);
    vectors == 3 ? run<3>() : vectors == 2 ? run<2>() : run<1>();
  }

 private:
  template <int kVectors>
  [[gnu::noinline]] void run() const {
    // Eight chains or more hide the latency of a multiply-add.
    constexpr int kRows = kVectors == 1 || kIsa == Isa::kAvx512 ? kProductRows : 4;
    for (int row = 0; row < rows; row += kRows) block<kRows, kVectors>(row);
  }

  template <int kRows, int kVectors>
  TK_INLINE void block(int first_row) const {
    Floats sums[kRows * kVectors];
#pragma GCC unroll 24
    for (Floats& sum : sums) sum = Floats{};
    const float* numbers = a + first_row * row_stride;
    for (const Floats *row = b, *end = b + int64_t(depth) * kVectors; row != end; row += kVectors) {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        const Floats number = splat(numbers[i / kVectors * row_stride]);
        sums[i] = multiply_add(number, row[i % kVectors], sums[i]);
      }
      numbers += depth_stride;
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
