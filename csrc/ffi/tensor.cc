#include "ffi/tensor.h"

namespace tvm_kernels {
namespace {

// No machine has this much memory, and sums of a few such sizes cannot overflow.
constexpr int64_t kMaxBytes = int64_t(1) << 56;

bool multiply_within_limit(int64_t a, int64_t b, int64_t& product) {
  return !__builtin_mul_overflow(a, b, &product) && product > -kMaxBytes && product < kMaxBytes;
}

std::string because(const char* why) { return why ? concat(" (", why, ")") : ""; }

DLDevice back_end_device(const char* name, DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return {kDLCPU, 0};
    case kDLCUDA:
    case kDLCUDAManaged:
      return {kDLCUDA, device.device_id};
    default:
      value_error(name, " is on a device of DLPack type ", int(device.device_type),
                  ", expected the CPU or CUDA");
  }
}

}  // namespace

Shape::Shape(Extents leading, std::initializer_list<int64_t> trailing)
    : rank_(leading.size() + trailing.size()) {
  std::copy(trailing.begin(), trailing.end(), std::copy(leading.begin(), leading.end(), extents_));
}

std::string to_text(Extents shape) {
  std::string text;
  for (int64_t extent : shape) text += concat(text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

std::string to_text(DLDataType dtype) {
  if (const DType known = to_dtype(dtype); known != DType::kNone) return name_of(known);
  if (dtype.code == kDLComplex && dtype.lanes == 1) return concat("complex", int(dtype.bits));
  return concat("(DLPack code ", int(dtype.code), ", ", int(dtype.bits), " bits, ", dtype.lanes,
                " lanes)");
}

DType to_dtype(DLDataType dtype) {
  if (dtype.code == kDLFloat4_e2m1fn && dtype.bits == 4 && dtype.lanes == 2) {
    return DType::kFloat4E2M1x2;
  }
  if (dtype.lanes != 1) return DType::kNone;
  const auto by_bits = [&](DType bits8, DType bits16, DType bits32, DType bits64) {
    return dtype.bits == 8    ? bits8
           : dtype.bits == 16 ? bits16
           : dtype.bits == 32 ? bits32
           : dtype.bits == 64 ? bits64
                              : DType::kNone;
  };
  using enum DType;
  switch (dtype.code) {
    case kDLFloat:
      return by_bits(kNone, kFloat16, kFloat32, kFloat64);
    case kDLBfloat:
      return by_bits(kNone, kBFloat16, kNone, kNone);
    case kDLInt:
      return by_bits(kInt8, kInt16, kInt32, kInt64);
    case kDLUInt:
      return by_bits(kUInt8, kUInt16, kUInt32, kUInt64);
    case kDLFloat8_e4m3fn:
      return by_bits(kFloat8E4M3, kNone, kNone, kNone);
    case kDLFloat8_e5m2:
      return by_bits(kFloat8E5M2, kNone, kNone, kNone);
    case kDLFloat8_e8m0fnu:
      return by_bits(kFloat8E8M0, kNone, kNone, kNone);
    case kDLBool:
      return by_bits(kBool, kNone, kNone, kNone);
    default:
      return kNone;
  }
}

const Tensor& Tensor::absent() {
  static const Tensor none = [] {
    Tensor tensor{};
    tensor.assign_absent("");
    return tensor;
  }();
  return none;
}

void Tensor::assign_absent(const char* name) {
  name_ = name;
  data_ = nullptr;
  shape_ = nullptr;
  elements_ = 0;
  dtype_ = DType::kNone;
  rank_ = -1;
}

void Tensor::assign(const char* name, const DLTensor& given, bool allow_placeholder) {
  name_ = name;
  data_ = given.data ? static_cast<char*>(given.data) + given.byte_offset : nullptr;
  shape_ = given.shape;
  device_ = back_end_device(name, given.device);
  given_dtype_ = given.dtype;
  dtype_ = to_dtype(given.dtype);
  element_size_ = tvm_kernels::element_size(given.dtype);
  rank_ = given.ndim;
  if (rank_ < 0 || rank_ > kMaxRank) {
    value_error(name, " has ", rank_, " axes, expected 0 to ", kMaxRank);
  }
  if (rank_ > 0 && !shape_) value_error(name, " has ", rank_, " axes but a null shape");

  bool fits = true, empty = false;
  elements_ = 1;
  lowest_ = highest_ = 0;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    const int64_t extent = shape_[axis];
    if (extent < 0) value_error(name, " has shape ", to_text(shape()), ", with a negative size");
    empty |= extent == 0;
    strides_[axis] = 0;
    if (extent <= 1 || !fits) continue;
    int64_t reach = 0;
    fits = multiply_within_limit(given.strides ? given.strides[axis] : elements_, element_size_,
                                 strides_[axis]) &&
           multiply_within_limit(strides_[axis], extent - 1, reach) &&
           multiply_within_limit(elements_, extent, elements_);
    if (fits) (reach < 0 ? lowest_ : highest_) += reach;
  }
  if (!fits) {
    value_error(name, " has shape ", to_text(shape()), " and strides that span 2^56 bytes or more");
  }
  if (empty) elements_ = 0;
  if (!data_ && !empty && !allow_placeholder) value_error(name, " has a null data pointer");
  if (device_.device_type == kDLCUDA && !empty && uintptr_t(data_) % element_size_ != 0) {
    value_error(name, " is not aligned to its ", element_size_, "-byte elements, as CUDA needs");
  }
}

const Tensor& Tensor::dtype(DTypeSet accepted, const char* why) const {
  if (!*this || accepted.contains(dtype_)) return *this;
  type_error(name_, " has dtype ", to_text(given_dtype_), ", expected ", accepted.text(),
             because(why));
}

const Tensor& Tensor::shape(Extents expected, const char* why) const {
  if (!*this || std::ranges::equal(shape(), expected)) return *this;
  value_error(name_, " has shape ", to_text(shape()), ", expected ", to_text(expected),
              because(why));
}

const Tensor& Tensor::rank_between(int least, int most, const char* axes) const {
  if (!*this || (rank_ >= least && rank_ <= most)) return *this;
  value_error(name_, " has shape ", to_text(shape()), ", expected ", axes);
}

const Tensor& Tensor::sizes_below(int64_t limit) const {
  if (std::ranges::all_of(shape(), [&](int64_t size) { return size < limit; })) return *this;
  value_error(name_, " has shape ", to_text(shape()), ", expected every size below ", limit);
}

const Tensor& Tensor::broadcasts_to(Extents target, const char* why) const {
  const auto fits = [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; };
  if (!*this ||
      (size_t(rank_) <= target.size() && std::ranges::equal(shape(), target.last(rank_), fits))) {
    return *this;
  }
  value_error(name_, " has shape ", to_text(shape()), ", expected one that broadcasts to ",
              to_text(target), because(why));
}

const Tensor& Tensor::holds_rows_of(const Tensor& rows) const {
  if (!*this) return *this;
  if (rank_ == 0 || size(-1) != rows.size(-1)) {
    value_error(name_, " has shape ", to_text(shape()), ", expected [", rank_ > 1 ? "..., " : "",
                rows.size(-1), "] (the last axis of ", rows.name(), ")");
  }
  return broadcasts_to(rows.shape(), nullptr);
}

}  // namespace tvm_kernels
