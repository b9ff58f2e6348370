// A matrix in shared memory, in the layout that TMA writes and `wgmma` reads. It has no bank
// conflicts with `ldmatrix` either, so it serves every architecture.
#pragma once

#include "shared.cuh"

namespace tvm_kernels::device {

/// Its columns lie in panels of 128 bytes, one panel after another. Within a panel, chunk c of row
/// r, of 16 bytes, is stored in the place of chunk c ^ (r % 8): the "128-byte swizzle".
template <class T, int kRowCount, int kColumnCount>
struct alignas(1024) SharedTile {
  using Element = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kPanelColumns = 128 / sizeof(T), kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = 128 * kRows;
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0, "a tile is made of whole panels");

  /// The shared address where a panel's row begins.
  TK_DEVICE uint32 panel(int index, int row = 0) const {
    return shared_address(bytes) + index * kPanelBytes + 128 * row;
  }

  /// The shared address of an element.
  TK_DEVICE uint32 address(uint32 row, uint32 column) const {
    return panel(column / kPanelColumns, row) + (column % kPanelColumns * sizeof(T) ^ row % 8 * 16);
  }

  /// From the address of an element in the first 32 bytes of a row, that of the one `rows` and
  /// `columns` on. They are multiples of 8 rows and of 32 bytes. Constants cost at most one XOR.
  TK_DEVICE static uint32 moved(uint32 address, int rows, int columns) {
    return (address ^ columns % kPanelColumns * sizeof(T)) + 128 * rows +
           columns / kPanelColumns * kPanelBytes;
  }

  uint8 bytes[kPanels * kPanelBytes];
};

}  // namespace tvm_kernels::device
