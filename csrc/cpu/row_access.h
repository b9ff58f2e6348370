// Two ways to move a vector of a row's elements between memory and floats. Kernels are written once
// over the interface that they share, and give the same bits through either.
#pragma once

#include <algorithm>

#include "core/rows.h"
#include "cpu/convert.h"
#include "cpu/streaming.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// Rows of any dtype and step, of which a vector holds `count` elements. The other lanes load as
/// zero and are not stored.
struct Strided {
  int count = kLanes;

  // Rows pass by value to these two, which are kept out of line for the sake of code size.
  [[gnu::noinline]] Floats load(Row row, int64_t column) const {
    return with_activation(row.dtype, [&](auto format) { return load_as(format, row, column); });
  }
  [[gnu::noinline]] void store(Row row, int64_t column, Floats values) const {
    with_activation(row.dtype, [&](auto format) { store_as(format, row, column, values); });
  }
  TK_INLINE Floats load_parameter(const Row& row, int64_t column) const {
    return load(row, column);
  }
  TK_INLINE void store(const Row& row, int64_t column, Floats values, bool) const {
    store(row, column, values);
  }
  TK_INLINE static char* address(const Row& row, int64_t column) { return row.address(column); }
  TK_INLINE Floats within_row(Floats values) const {
    return lane_numbers() < count ? values : Floats{};
  }
  TK_INLINE static Floats round(Floats values, DType dtype) {
    return with_activation(dtype, [&](auto format) { return format.round(values); });
  }
  TK_INLINE static Floats round_own(Floats values, DType dtype) { return round(values, dtype); }
  /// To the 16-bit dtype of a parameter.
  TK_INLINE static Floats round_parameter(Floats values, DType dtype) {
    return round(values, dtype);
  }
  TK_INLINE void store_exact(const Row& row, int64_t column, Floats values) const {
    store(row, column, values);
  }

  template <class Format>
  TK_INLINE Floats load_as(Format, const Row& row, int64_t column) const {
    using Stored = typename Format::Stored;
    constexpr int kSize = sizeof(Stored) / kLanes;
    if (count == kLanes && row.step == kSize)
      return Format::widen(read<Stored>(row.address(column)));
    char staged[sizeof(Stored)] = {};
    copy_elements<kSize>(staged, kSize, row.address(column), row.step, count);
    return Format::widen(read<Stored>(staged));
  }

  template <class Format>
  TK_INLINE void store_as(Format, const Row& row, int64_t column, Floats values) const {
    const auto stored = Format::narrow(values);
    constexpr int kSize = sizeof(stored) / kLanes;
    if (count == kLanes && row.step == kSize) return write(row.address(column), stored);
    char staged[sizeof(stored)];
    write(staged, stored);
    copy_elements<kSize>(row.address(column), row.step, staged, kSize, count);
  }

 private:
  template <int kSize>
  [[gnu::noinline]] static void copy_elements(char* to, int64_t to_step, const char* from,
                                              int64_t from_step, int count) {
    for (int i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kSize);
  }
};

/// Whole vectors of contiguous rows whose activations all have one format. Parameters may be
/// float32, or beside float32 of any format.
template <class Format>
struct Packed {
  TK_INLINE static Floats load(const Row& row, int64_t column) {
    return load_as(Format{}, row, column);
  }
  TK_INLINE static Floats load_parameter(const Row& row, int64_t column) {
    if (row.dtype == DType::kFloat32) return load_as(Float32{}, row, column);
    return with_16_bits(row.dtype, [&](auto format) { return load_as(format, row, column); });
  }
  TK_INLINE static void store(const Row& row, int64_t column, Floats values) {
    store_as(Format{}, row, column, values);
  }
  /// `streams` is as `should_stream` gives it.
  TK_INLINE static void store(const Row& row, int64_t column, Floats values, bool streams) {
    const auto stored = Format::narrow(values);
    streams ? write_streaming(address(row, column), stored) : write(address(row, column), stored);
  }
  TK_INLINE static Floats within_row(Floats values) { return values; }
  TK_INLINE static Floats round(Floats values, DType) { return Format::round(values); }
  TK_INLINE static Floats round_own(Floats values, DType) { return Format::round_own(values); }
  TK_INLINE static Floats round_parameter(Floats values, DType dtype) {
    return with_16_bits(dtype, [&](auto format) { return format.round(values); });
  }
  TK_INLINE static void store_exact(const Row& row, int64_t column, Floats values) {
    write(address(row, column), Format::narrow_exact(values));
  }
  TK_INLINE static char* address(const Row& row, int64_t column) {
    return row.data + column * (sizeof(typename Format::Stored) / kLanes);
  }

  template <class Other>
  TK_INLINE static Floats load_as(Other, const Row& row, int64_t column) {
    using Stored = typename Other::Stored;
    return Other::widen(read<Stored>(row.data + column * (sizeof(Stored) / kLanes)));
  }
  template <class Other>
  TK_INLINE static void store_as(Other, const Row& row, int64_t column, Floats values) {
    write(row.data + column * (sizeof(typename Other::Stored) / kLanes), Other::narrow(values));
  }

 private:
  template <class F>
  TK_INLINE static Floats with_16_bits(DType dtype, F f) {
    if constexpr (!std::is_same_v<Format, Float32>) return f(Format{});
    return dtype == DType::kBFloat16 ? f(BFloat16{}) : f(Float16{});
  }
};

/// Whether Packed of `dtype` can read the dtypes of these parameters.
template <class... Arrays>
bool packed_reads(DType dtype, const Arrays&... parameters) {
  return dtype == DType::kFloat32 || all_suit(dtype, parameters...);
}

/// Whether every one of these activations that is present is contiguous.
template <class... Arrays>
bool are_contiguous(const Arrays&... arrays) {
  return ((!arrays || arrays.step == float_size(arrays.dtype)) && ...);
}

/// `f(access)` for Packed of `dtype` if `packed`, else for Strided.
template <class F>
void with_access(bool packed, DType dtype, F f) {
  if (!packed) return f(Strided{});
  with_activation(dtype, [&]<class Format>(Format) { f(Packed<Format>{}); });
}

/// `f(access, column)` for each vector in a range of columns. A last partial one is Strided.
template <class Access, class F>
TK_INLINE void each_vector(Access access, int64_t begin, int64_t end, F f) {
  int64_t column = begin;
  for (; column + kLanes <= end; column += kLanes) f(access, column);
  if (column < end) f(Strided{int(end - column)}, column);
}

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
