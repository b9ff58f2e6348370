#include "ffi/row_layout.h"

namespace tvm_kernels {

void RowLayout::bind(Rows& rows, const Tensor& tensor, int row_rank) {
  if (!tensor) return;
  static_cast<Row&>(rows) = tensor.row();
  if (width_ > 1 && (tensor.rank() == 0 || tensor.size(-1) == 1)) rows.step = 0;
  bound_[bound_count_++] = {&rows, &tensor, std::max(tensor.rank() - row_rank, 0)};
}

void RowLayout::merge_axes() {
  const int rank = leading_.size();
  Axis* end = axes_;
  axis_count_ = 0;
  for (int from_end = 1; from_end <= rank; ++from_end) {
    if (leading_[rank - from_end] == 1) continue;
    end->extent = leading_[rank - from_end];
    for (int i = 0; i < bound_count_; ++i) {
      const int own_axis = bound_[i].leading_rank - from_end;
      end->stride[i] = own_axis < 0 ? 0 : bound_[i].tensor->stride(own_axis);
    }
    ++end;
  }
  std::sort(axes_, end, [](const Axis& a, const Axis& b) {
    return std::abs(a.stride[0]) < std::abs(b.stride[0]);
  });

  Axis columns{width_, {}};
  for (int i = 0; i < bound_count_; ++i) columns.stride[i] = bound_[i].rows->step;
  const auto absorb = [&](Axis& inner, const Axis& outer) {
    for (int i = 0; i < bound_count_; ++i) {
      if (outer.stride[i] != inner.stride[i] * inner.extent) return false;
    }
    inner.extent *= outer.extent;
    return true;
  };
  for (const Axis* axis = axes_; axis != end; ++axis) {
    const bool merged = axis_count_ > 0 ? absorb(axes_[axis_count_ - 1], *axis)
                                        : allow_longer_rows_ && absorb(columns, *axis);
    if (!merged) axes_[axis_count_++] = *axis;
  }

  space_ = {
      .count = 1, .width = columns.extent, .axes = std::min(axis_count_, kRowAxes), .extent = {}};
  for (int axis = 0; axis < space_.axes; ++axis) {
    space_.count *= space_.extent[axis] = axes_[axis].extent;
    for (int i = 0; i < bound_count_; ++i) bound_[i].rows->stride[axis] = axes_[axis].stride[i];
  }
  for (int axis = 0; axis < kRowAxes - 2 && space_.is_compact(); ++axis) {
    space_.compact_extent[axis] =
        Divisor::of(axis + 1 < space_.axes ? space_.extent[axis] : 1 << 30);
  }
}

void RowLayout::point_at(int64_t launch) {
  for (int i = 0; i < bound_count_; ++i) bound_[i].rows->data = bound_[i].tensor->data();
  for (int axis = kRowAxes; axis < axis_count_; ++axis) {
    const int64_t index = launch % axes_[axis].extent;
    launch /= axes_[axis].extent;
    for (int i = 0; i < bound_count_; ++i) bound_[i].rows->data += index * axes_[axis].stride[i];
  }
}

}  // namespace tvm_kernels
