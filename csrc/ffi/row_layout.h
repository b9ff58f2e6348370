// Turns arrays of any rank and strides into the RowSpace and Rows of a kernel's parameters.
#pragma once

#include "ffi/tensor.h"

namespace tvm_kernels {

class RowLayout {
 public:
  /// `leading` has no empty axis. `space` and each bound Rows must outlive the layout.
  RowLayout(RowSpace& space, Extents leading, int64_t width)
      : space_(space), leading_(leading), width_(width) {}

  /// For an operator that treats every element of `like` alike: rows may be joined end to end.
  RowLayout(RowSpace& space, const Tensor& like)
      : RowLayout(space, like.rank() ? like.leading_shape() : Extents(),
                  like.rank() ? like.size(-1) : 1) {
    allow_longer_rows_ = true;
  }

  /// Binds an array whose last `row_rank` axes lie within a row, and whose others broadcast to the
  /// leading shape. Rows are visited in the memory order of the first array bound.
  void bind(Rows& rows, const Tensor& tensor, int row_rank = 1);

  /// Fills in the parameters and calls `run`: once, unless more than kRowAxes axes remain.
  template <class Run>
  void for_each_launch(Run run) {
    merge_axes();
    int64_t launches = 1;
    for (int axis = kRowAxes; axis < axis_count_; ++axis) launches *= axes_[axis].extent;
    for (int64_t launch = 0; launch < launches; ++launch) {
      point_at(launch);
      run();
    }
  }

 private:
  static constexpr int kMaxArrays = 10;

  struct Bound {
    Rows* rows;
    const Tensor* tensor;
    int leading_rank;
  };
  struct Axis {
    int64_t extent;
    int64_t stride[kMaxArrays];
  };

  void merge_axes();
  void point_at(int64_t launch);

  RowSpace& space_;
  Extents leading_;
  int64_t width_;
  bool allow_longer_rows_ = false;
  Bound bound_[kMaxArrays];
  int bound_count_ = 0;
  Axis axes_[kMaxRank + 1];
  int axis_count_ = 0;
};

}  // namespace tvm_kernels
