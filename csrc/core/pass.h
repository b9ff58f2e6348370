// Passes: simple kernels that are written once for both back ends, where speed matters little.
//
// A pass has a `kName`, a count of independent `items()`, and `run<Chunks>(item)`. An item moves
// chunks of floats through the back end's `Chunks`, whose functions are:
//
//   load(row, count)           the first `count` values of a row of a float or 8-bit dtype, then 0
//   store(row, count, chunk)   rounds to nearest-even, and saturates an 8-bit dtype
//   gated(kind, gate, up)      the activation
#pragma once

#include <algorithm>

#include "core/kv_cache.h"

namespace tvm_kernels {

struct Chunk {
  static constexpr int kSize = 32;

  /// How many of `width` values the chunk that starts at `first` has.
  TK_INLINE static int count(int64_t first, int64_t width) {
    return std::clamp<int64_t>(width - first, 0, int64_t(kSize));
  }

  TK_INLINE float& operator[](int i) { return values[i]; }
  TK_INLINE float operator[](int i) const { return values[i]; }

  float values[kSize];
};

/// The rest of a row.
TK_INLINE Row from_column(const Row& row, int64_t column) {
  return {row.address(column), row.step, row.dtype};
}

/// Takes the fastest axis, of `extent` positions, off an item's number.
TK_INLINE int64_t take_axis(int64_t& item, int64_t extent) {
  const int64_t whole = item;
  item = uint64_t(item) / uint64_t(extent);
  return whole - item * extent;
}

}  // namespace tvm_kernels
