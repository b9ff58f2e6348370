// Fetches memory into L2 a few lines at a time, between a product's multiply-adds. A burst of
// prefetches would stall the core as the loads do, because it tracks only about 16 misses.
#pragma once

#include "cpu/vector.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

class Lookahead {
 public:
  Lookahead() = default;

  /// Of `rows` runs of `bytes`, which lie `stride` apart, within so many turns.
  Lookahead(const void* first, int bytes, int rows, int64_t stride, int turns)
      : row_(static_cast<const char*>(first)),
        stride_(stride),
        bytes_(bytes),
        rows_(rows),
        lines_per_turn_(ceil_div(rows * ceil_div(bytes, kLineBytes), turns)) {}

  TK_INLINE void take_turn() {
    for (int i = 0; i < lines_per_turn_ && rows_ > 0; ++i) {
      // Off alignment, a run shares its first line with the one before, which was already read.
      __builtin_prefetch(row_ + done_ + kLineBytes - 1, 0, 2);
      if ((done_ += kLineBytes) >= bytes_) row_ += stride_, done_ = 0, --rows_;
    }
  }

 private:
  static constexpr int kLineBytes = 64;

  const char* row_ = nullptr;
  int64_t stride_ = 0;
  int bytes_ = 0, done_ = 0, rows_ = 0, lines_per_turn_ = 0;
};

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
