// How kernels see arrays that are handled row by row, whatever their rank and strides.
#pragma once

#include "core/divisor.h"
#include "core/dtype.h"

namespace tvm_kernels {

/// Leading axes that a kernel can address, after those that are contiguous together have been
/// merged. Further ones become a loop of launches.
constexpr int kRowAxes = 4;

/// A row's position on each leading axis, the fastest first.
struct RowIndex {
  int64_t at[kRowAxes];
  bool flat;  ///< Only the first is in use.
};

/// The same in 32 bits, for a compact space.
struct CompactIndex {
  uint32_t at[kRowAxes - 1];
};

/// The rows that all arrays of a call have in common.
struct RowSpace {
  int64_t count;
  int64_t width;
  int axes;
  int64_t extent[kRowAxes];
  Divisor compact_extent[kRowAxes - 2];

  /// Fast GPU kernels take only such spaces, where a row is found without a branch.
  bool is_compact() const { return axes < kRowAxes && count < (1 << 30); }

  TK_INLINE CompactIndex locate_compact(int row) const {
    const int outer = compact_extent[0].divide(row), outermost = compact_extent[1].divide(outer);
    return {{uint32_t(row - outer * compact_extent[0].value),
             uint32_t(outer - outermost * compact_extent[1].value), uint32_t(outermost)}};
  }

  TK_INLINE RowIndex locate(int64_t row) const {
    RowIndex index{{row}, axes <= 1};
    for (int axis = 0; axis + 1 < kRowAxes; ++axis) {
      if (axis + 1 >= axes) break;
      index.at[axis + 1] = uint64_t(index.at[axis]) / uint64_t(extent[axis]);
      index.at[axis] -= index.at[axis + 1] * extent[axis];
    }
    return index;
  }

  /// `f(locate(row))`, compiled apart for the usual flat space. It saves a branch per array, which
  /// counts where a thread moves only a few vectors.
  template <class F>
  TK_INLINE auto at_row(int64_t row, F f) const {
    return axes <= 1 ? f(RowIndex{{row}, true}) : f(locate(row));
  }
};

/// One row of an array, or a one-dimensional array. An absent one has no dtype.
struct Row {
  char* data = nullptr;
  int64_t step = 0;  ///< Bytes between elements.
  DType dtype = DType::kNone;

  TK_INLINE explicit operator bool() const { return dtype != DType::kNone; }
  TK_INLINE char* address(int64_t column) const { return data + column * step; }

  /// Whether `elements` values of `size` bytes can move as vectors.
  bool holds_vectors(int size, int elements) const {
    return !*this || (step == size && (uintptr_t(data) & vector_mask(size, elements)) == 0);
  }

  static int vector_mask(int size, int elements) {
    return (size * elements < 16 ? size * elements : 16) - 1;
  }
};

/// An array over a RowSpace: its first row, and byte strides that are 0 where it is broadcast.
struct Rows : Row {
  int64_t stride[kRowAxes] = {};

  TK_INLINE Row operator[](const RowIndex& index) const {
    int64_t offset = index.at[0] * stride[0];
    if (!index.flat) {
      for (int axis = 1; axis < kRowAxes; ++axis) offset += index.at[axis] * stride[axis];
    }
    return {data + offset, step, dtype};
  }

  TK_INLINE Row operator[](const CompactIndex& index) const {
    return {data + index.at[0] * stride[0] + index.at[1] * stride[1] + index.at[2] * stride[2],
            step, dtype};
  }

  bool holds_vectors(int size, int elements) const {
    int64_t strides = 0;
    for (int64_t bytes : stride) strides |= bytes;
    return Row::holds_vectors(size, elements) && (strides & vector_mask(size, elements)) == 0;
  }
};

/// Whether every one of these that is present has `dtype`.
template <class... Arrays>
bool all_have(DType dtype, const Arrays&... arrays) {
  return ((!arrays || arrays.dtype == dtype) && ...);
}

/// The same, or float32: the weights and the like that kernels for one dtype can read.
template <class... Arrays>
bool all_suit(DType dtype, const Arrays&... arrays) {
  return ((all_have(dtype, arrays) || arrays.dtype == DType::kFloat32) && ...);
}

}  // namespace tvm_kernels
