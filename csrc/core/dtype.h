// The element types that kernels can read or write.
#pragma once

#include "core/common.h"

namespace tvm_kernels {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,    ///< A power of two, which scales a block.
  kFloat4E2M1x2,  ///< An element is a byte of two values, the first in its low bits.
  kBool,
  kNone,  ///< Absent, or none of the above.
};

constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {
      "float16",       "bfloat16",    "float32",        "float64",          "int8",   "int16",
      "int32",         "int64",       "uint8",          "uint16",           "uint32", "uint64",
      "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2", "bool",   "none"};
  return kNames[int(dtype)];
}

/// kNone for any other text.
constexpr DType dtype_named(std::string_view name) {
  DType dtype{};
  while (dtype != DType::kNone && name != name_of(dtype)) dtype = DType(int(dtype) + 1);
  return dtype;
}

/// The size of an activation dtype.
TK_INLINE constexpr int float_size(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

/// The wider of two activation dtypes, which are equal or include float32.
TK_INLINE constexpr DType wider(DType a, DType b) { return a == b ? a : DType::kFloat32; }

/// The largest magnitude that quantisation to an 8-bit dtype produces.
TK_INLINE constexpr float largest_quantized(DType dtype) {
  return dtype == DType::kInt8 ? 127.0f : dtype == DType::kFloat8E4M3 ? 448.0f : 57344.0f;
}

class DTypeSet {
 public:
  constexpr DTypeSet(DType dtype) : bits_(1u << int(dtype)) {}
  constexpr DTypeSet(std::initializer_list<DTypeSet> sets) {
    for (DTypeSet set : sets) bits_ |= set.bits_;
  }

  constexpr DTypeSet() = default;

  constexpr bool contains(DType dtype) const { return bits_ >> int(dtype) & 1; }

  /// As in "float16, bfloat16 or float32".
  std::string text() const {
    std::string text;
    for (uint32_t rest = bits_; rest != 0; rest &= rest - 1) {
      if (!text.empty()) text += (rest & (rest - 1)) != 0 ? ", " : " or ";
      text += name_of(DType(__builtin_ctz(rest)));
    }
    return text;
  }

 private:
  uint32_t bits_ = 0;
};

consteval DTypeSet dtypes_named(std::initializer_list<std::string_view> names) {
  DTypeSet set;
  for (std::string_view name : names) set = {set, dtype_named(name)};
  return set;
}

constexpr DTypeSet kActivations{DType::kFloat16, DType::kBFloat16, DType::kFloat32};
constexpr DTypeSet kFloat8s{DType::kFloat8E4M3, DType::kFloat8E5M2};
constexpr DTypeSet kQuantized{DType::kInt8, kFloat8s};
constexpr DTypeSet kIntegers{DType::kInt8,  DType::kInt16,  DType::kInt32,  DType::kInt64,
                             DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64};

/// What may be added to an activation of `dtype`: either side may be a float32 residual stream.
constexpr DTypeSet addable_to(DType dtype) {
  return dtype == DType::kFloat32 ? kActivations : DTypeSet{dtype, DType::kFloat32};
}

}  // namespace tvm_kernels
