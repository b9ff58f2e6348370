// An array argument, with the checks that a binding chains on it.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <span>

#include "core/rows.h"

namespace tvm_kernels {

constexpr int kMaxRank = 64;  // NumPy's limit.

using Extents = std::span<const int64_t>;

/// An expected shape: leading axes taken from another array, and then some more.
class Shape {
 public:
  Shape(Extents leading, std::initializer_list<int64_t> trailing = {});
  Shape(std::initializer_list<int64_t> extents) : Shape(Extents(), extents) {}
  operator Extents() const { return {extents_, rank_}; }

 private:
  int64_t extents_[kMaxRank + 4];
  size_t rank_;
};

std::string to_text(Extents shape);
std::string to_text(DLDataType dtype);
DType to_dtype(DLDataType dtype);
inline int element_size(DLDataType dtype) { return std::max(dtype.bits * dtype.lanes / 8, 1); }

class Tensor {
 public:
  Tensor() = default;

  /// Refuses descriptors that no array could have. A placeholder (null data) stands for a
  /// contiguous array of its own, and is accepted only where nothing runs.
  void assign(const char* name, const DLTensor& given, bool allow_placeholder);
  void assign_absent(const char* name);

  /// Stands for an array that one form of an operator does not take.
  static const Tensor& absent();

  explicit operator bool() const { return rank_ >= 0; }
  const char* name() const { return name_; }
  char* data() const { return data_; }
  DType dtype() const { return dtype_; }
  int element_size() const { return element_size_; }
  DLDevice device() const { return device_; }  ///< kDLCPU or kDLCUDA.
  int rank() const { return rank_; }
  int64_t elements() const { return elements_; }
  Extents shape() const { return {shape_, size_t(std::max(rank_, 0))}; }
  Extents leading_shape() const { return shape().first(rank_ - 1); }

  /// Negative axes count from the end.
  int64_t size(int axis) const { return shape_[axis < 0 ? axis + rank_ : axis]; }

  /// In bytes, and 0 for an axis of one element.
  int64_t stride(int axis) const { return strides_[axis < 0 ? axis + rank_ : axis]; }

  /// The bytes from the lowest to one past the highest that the array holds.
  uintptr_t begin() const { return uintptr_t(data_) + lowest_; }
  uintptr_t end() const { return uintptr_t(data_) + highest_ + element_size_; }

  /// The array as a vector along its last axis.
  Row row() const {
    if (!*this) return {};
    return {data_, rank_ > 0 && size(-1) > 1 ? stride(-1) : element_size_, dtype_};
  }

  // An absent array passes every check. `why` says where the expected value comes from.
  const Tensor& dtype(DTypeSet accepted, const char* why = nullptr) const;
  const Tensor& shape(Extents expected, const char* why) const;
  const Tensor& rank_between(int least, int most, const char* axes) const;
  const Tensor& sizes_below(int64_t limit) const;
  const Tensor& broadcasts_to(Extents target, const char* why) const;
  /// Its last axis is that of `rows`, and any others broadcast to theirs.
  const Tensor& holds_rows_of(const Tensor& rows) const;

 private:
  const char* name_;
  char* data_;
  const int64_t* shape_;
  int64_t elements_, lowest_, highest_;
  DLDevice device_;
  DLDataType given_dtype_;
  DType dtype_;
  int rank_, element_size_;
  int64_t strides_[kMaxRank];
};

}  // namespace tvm_kernels
