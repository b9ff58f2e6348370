// Three ways to move a vector of a row's elements between memory and float registers. Kernels are
// written once over the interface that they share: `load`, `store`, `store_bytes` and `round`.
// A load can be split into `fetch` and `widen`, so that many are in flight before the first is
// used. A vector that is not `wanted` is fetched as zeros. unaligned.cuh and staged_rows.cuh adapt
// the first two to any alignment.
#pragma once

#include <tvm_kernels/device/cast.cuh>
#include <tvm_kernels/device/global.cuh>

#include "core/rows.h"

namespace tvm_kernels::cuda {

using namespace device;

/// Sixteen bytes as they lie in memory.
using Raw = Array<uint32, 4>;

/// N 8-bit values, in words.
template <int N>
using Bytes = Array<uint32, N / 4>;

/// Aligned rows whose activations all have the 16-bit type T. Parameters may be float32.
template <class T>
struct Packed {
  static constexpr int kSize = 8;
  static constexpr DType kDType = kSame<T, float16> ? DType::kFloat16 : DType::kBFloat16;
  static constexpr const char* kName = name_of(kDType);
  using Floats = Array<float, kSize>;

  TK_DEVICE static DType dtype_of(const Row&) { return kDType; }
  TK_DEVICE static bool can_fetch(const Row& row, int64_t = 0) {
    return row.dtype != DType::kFloat32;
  }
  TK_DEVICE static char* address(const Row& row, int64_t column) { return row.data + 2 * column; }

  TK_DEVICE static Raw fetch(const Row& row, int64_t column, bool wanted = true) {
    Raw raw{};
    load_if(wanted, raw, reinterpret_cast<const uint32*>(row.data + 2 * column));
    return raw;
  }
  TK_DEVICE static void put(const Row& row, int64_t column, const Raw& raw) {
    device::store(reinterpret_cast<uint32*>(row.data + 2 * column), raw);
  }
  TK_DEVICE static Floats widen(const Raw& raw, DType) {
    return cast<float>(bit_cast<Array<T, kSize>>(raw));
  }
  TK_DEVICE static Raw narrow(const Floats& values, DType) {
    return bit_cast<Raw>(cast<T>(values));
  }
  /// The sum in the wider of the two dtypes.
  TK_DEVICE static Raw add(const Raw& a, DType, const Raw& b, DType) {
    return each_pair(a, b, [](Pair x, Pair y) { return __hadd2_rn(x, y); });
  }
  TK_DEVICE static Raw multiply(const Raw& a, const Raw& b) {
    return each_pair(a, b, [](Pair x, Pair y) { return __hmul2_rn(x, y); });
  }

  TK_DEVICE static Floats load(const Row& row, int64_t column) {
    if (can_fetch(row)) return widen(fetch(row, column), row.dtype);
    return device::load<kSize>(reinterpret_cast<const float*>(row.data) + column);
  }
  TK_DEVICE static void store(const Row& row, int64_t column, const Floats& values) {
    put(row, column, narrow(values, row.dtype));
  }
  TK_DEVICE static void store_bytes(const Row& row, int64_t column, const Bytes<kSize>& bytes) {
    device::store(reinterpret_cast<uint32*>(row.data + column), bytes);
  }
  TK_DEVICE static Floats round(const Floats& values, DType dtype) {
    return widen(narrow(values, dtype), dtype);
  }
  TK_DEVICE static Floats within_row(const Floats& values, int64_t) { return values; }

 private:
  using Pair = std::conditional_t<kSame<T, float16>, __half2, __nv_bfloat162>;

  template <class F>
  TK_DEVICE static Raw each_pair(const Raw& a, const Raw& b, F f) {
    Raw result;
#pragma unroll
    for (int i = 0; i < Raw::kSize; ++i)
      result[i] = bit_cast<uint32>(f(bit_cast<Pair>(a[i]), bit_cast<Pair>(b[i])));
    return result;
  }
};

/// Aligned rows in any mix of activation dtypes, which are told apart at run time. The 16-bit ones
/// fill half of a Raw.
struct Mixed {
  static constexpr int kSize = 4;
  static constexpr const char* kName = "mixed";
  using Floats = Array<float, kSize>;

  TK_DEVICE static DType dtype_of(const Row& row) { return row.dtype; }
  TK_DEVICE static bool can_fetch(const Row&, int64_t = 0) { return true; }
  TK_DEVICE static char* address(const Row& row, int64_t column) { return row.address(column); }

  TK_DEVICE static Raw fetch(const Row& row, int64_t column, bool wanted = true) {
    const bool is_wide = row.dtype == DType::kFloat32;
    const auto* source = reinterpret_cast<const uint32*>(row.data + (column << (is_wide ? 2 : 1)));
    Array<uint32, 2> half{};
    load_if(wanted && !is_wide, half, source);
    Raw raw{{half[0], half[1]}};
    load_if(wanted && is_wide, raw, source);
    return raw;
  }
  TK_DEVICE static void put(const Row& row, int64_t column, const Raw& raw) {
    if (row.dtype == DType::kFloat32) {
      device::store(reinterpret_cast<uint32*>(row.data + 4 * column), raw);
    } else {
      device::store(reinterpret_cast<uint32*>(row.data + 2 * column), low_half(raw));
    }
  }
  TK_DEVICE static Floats widen(const Raw& raw, DType dtype) {
    if (dtype == DType::kFloat32) return bit_cast<Floats>(raw);
    return dtype == DType::kFloat16 ? cast<float>(bit_cast<Array<float16, 4>>(low_half(raw)))
                                    : cast<float>(bit_cast<Array<bfloat16, 4>>(low_half(raw)));
  }
  TK_DEVICE static Raw narrow(const Floats& values, DType dtype) {
    if (dtype == DType::kFloat32) return bit_cast<Raw>(values);
    const auto half = dtype == DType::kFloat16 ? bit_cast<Array<uint32, 2>>(cast<float16>(values))
                                               : bit_cast<Array<uint32, 2>>(cast<bfloat16>(values));
    return {{half[0], half[1]}};
  }
  TK_DEVICE static Raw add(const Raw& a, DType a_dtype, const Raw& b, DType b_dtype) {
    return narrow(widen(a, a_dtype) + widen(b, b_dtype), wider(a_dtype, b_dtype));
  }

  TK_DEVICE static Floats load(const Row& row, int64_t column) {
    return widen(fetch(row, column), row.dtype);
  }
  TK_DEVICE static void store(const Row& row, int64_t column, const Floats& values) {
    put(row, column, narrow(values, row.dtype));
  }
  TK_DEVICE static void store_bytes(const Row& row, int64_t column, const Bytes<kSize>& bytes) {
    device::store(reinterpret_cast<uint32*>(row.data + column), bytes);
  }
  TK_DEVICE static Floats round(const Floats& values, DType dtype) {
    return widen(narrow(values, dtype), dtype);
  }
  TK_DEVICE static Floats within_row(const Floats& values, int64_t) { return values; }

 private:
  TK_DEVICE static Array<uint32, 2> low_half(const Raw& raw) { return {{raw[0], raw[1]}}; }
};

/// Rows of any dtype, step, alignment and width. Elements past the width load as zero and are not
/// stored. A vector still moves in the widest words that its address allows.
struct Strided {
  static constexpr int kSize = 8;
  static constexpr const char* kName = "strided";
  using Floats = Array<float, kSize>;

  int64_t width;

  TK_DEVICE Array<uint8, kSize> load_bytes(const Row& row, int64_t column) const {
    return gather<uint8>(row, column);
  }
  TK_DEVICE Floats load(const Row& row, int64_t column) const {
    if (row.dtype == DType::kFloat32) return gather<float>(row, column);
    const auto bits = gather<uint16>(row, column);
    return row.dtype == DType::kFloat16 ? cast<float>(bit_cast<Array<float16, kSize>>(bits))
                                        : cast<float>(bit_cast<Array<bfloat16, kSize>>(bits));
  }
  TK_DEVICE Floats fetch(const Row& row, int64_t column, bool wanted = true) const {
    return wanted ? load(row, column) : Floats{};
  }
  TK_DEVICE static bool can_fetch(const Row&, int64_t = 0) { return true; }
  TK_DEVICE static Floats widen(const Floats& values, DType) { return values; }
  TK_DEVICE void store(const Row& row, int64_t column, const Floats& values) const {
    if (row.dtype == DType::kFloat32) return scatter(row, column, values);
    using Bits = Array<uint16, kSize>;
    scatter(row, column,
            row.dtype == DType::kFloat16 ? bit_cast<Bits>(cast<float16>(values))
                                         : bit_cast<Bits>(cast<bfloat16>(values)));
  }
  TK_DEVICE void store_bytes(const Row& row, int64_t column, const Bytes<kSize>& bytes) const {
    scatter(row, column, bit_cast<Array<uint8, kSize>>(bytes));
  }
  template <int N>
  TK_DEVICE static Array<float, N> round(const Array<float, N>& values, DType dtype) {
    if (dtype == DType::kFloat32) return values;
    return dtype == DType::kFloat16 ? cast<float>(cast<float16>(values))
                                    : cast<float>(cast<bfloat16>(values));
  }
  /// `values` with zeros past the width.
  template <int N>
  TK_DEVICE Array<float, N> within_row(Array<float, N> values, int64_t column) const {
    if (column + N <= width) return values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i < int(width - column) ? values[i] : 0;
    return values;
  }

 private:
  // Whether the vector at `column` is whole, contiguous, and aligned for parts of kPart elements.
  template <class T, int kPart>
  TK_DEVICE bool moves_in_parts(const Row& row, int64_t column) const {
    return row.step == sizeof(T) && column + kSize <= width &&
           uintptr_t(row.address(column)) % alignof(Array<T, kPart>) == 0;
  }

  template <class T, int kPart = kSize>
  TK_DEVICE Array<T, kSize> gather(const Row& row, int64_t column) const {
    if (kPart == 1 || moves_in_parts<T, kPart>(row, column)) {
      Array<Array<T, kPart>, kSize / kPart> parts{};
#pragma unroll
      for (int i = 0; i < parts.kSize; ++i) {
        if (kPart == 1 && column + i >= width) continue;
        parts[i] = device::load<kPart>(reinterpret_cast<const T*>(row.address(column + i * kPart)));
      }
      return bit_cast<Array<T, kSize>>(parts);
    }
    if constexpr (kPart > 1) return gather<T, kPart / 2>(row, column);
    __builtin_unreachable();
  }

  template <class T, int kPart = kSize>
  TK_DEVICE void scatter(const Row& row, int64_t column, const Array<T, kSize>& values) const {
    if (kPart == 1 || moves_in_parts<T, kPart>(row, column)) {
      const auto parts = bit_cast<Array<Array<T, kPart>, kSize / kPart>>(values);
#pragma unroll
      for (int i = 0; i < parts.kSize; ++i) {
        if (kPart == 1 && column + i >= width) continue;
        device::store(reinterpret_cast<T*>(row.address(column + i * kPart)), parts[i]);
      }
    } else if constexpr (kPart > 1) {
      scatter<T, kPart / 2>(row, column, values);
    }
  }
};

/// Strided behind calls. In a kernel with many accesses, their cases would be most of the code, and
/// of the time to compile it.
struct StridedCalls : Strided {
  TK_DEVICE Floats load(const Row& row, int64_t column) const {
    return call_load(*this, row, column);
  }
  TK_DEVICE void store(const Row& row, int64_t column, const Floats& values) const {
    call_store(*this, row, column, values);
  }

 private:
  __device__ __noinline__ static Floats call_load(Strided access, Row row, int64_t column) {
    return access.load(row, column);
  }
  __device__ __noinline__ static void call_store(Strided access, Row row, int64_t column,
                                                 Floats values) {
    access.store(row, column, values);
  }
};

/// `f(Tag<T>{})` for the type of an activation dtype.
template <class F>
TK_DEVICE void with_float_type(DType dtype, F f) {
  if (dtype == DType::kFloat32) return f(Tag<float>{});
  dtype == DType::kFloat16 ? f(Tag<float16>{}) : f(Tag<bfloat16>{});
}

/// A thread's vectors of several rows as its columns, or back. It moves no register.
template <int kRows, int kColumns>
TK_DEVICE auto swap_axes(const Array<Array<float, kColumns>, kRows>& rows) {
  Array<Array<float, kRows>, kColumns> columns;
#pragma unroll
  for (int i = 0; i < kColumns; ++i)
    columns[i] = map(rows, [&](const auto& row) { return row[i]; });
  return columns;
}

/// One element of an activation dtype.
TK_DEVICE float load_float(const char* address, DType dtype) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(address);
  const uint16 bits = *reinterpret_cast<const uint16*>(address);
  return dtype == DType::kFloat16 ? cast<float>(bit_cast<float16>(bits))
                                  : cast<float>(bit_cast<bfloat16>(bits));
}

TK_DEVICE void store_float(const Row& row, int64_t column, float value) {
  *reinterpret_cast<float*>(row.address(column)) = value;
}

/// A vector of a weight or the like, which may be absent, float32, or one value for all columns. In
/// the usual case its load starts at once; the others wait for `get`.
template <class Access>
class Operand {
 public:
  Operand() = default;
  TK_DEVICE Operand(Access access, const Row& row, int64_t column, bool wanted = true)
      : fetched_(access.fetch(row, column, wanted && is_early(access, row, column))) {}

  TK_DEVICE typename Access::Floats get(Access access, const Row& row, int64_t column) const {
    if (__builtin_expect(is_early(access, row, column), 1))
      return access.widen(fetched_, row.dtype);
    if (row.step == 0) return filled<typename Access::Floats>(load_float(row.data, row.dtype));
    return access.load(row, column);
  }

  /// For a caller that knows the case to be the usual one.
  TK_DEVICE const auto& fetched() const { return fetched_; }

 private:
  TK_DEVICE static bool is_early(Access access, const Row& row, int64_t column) {
    return (row.step != 0) & access.can_fetch(row, column);
  }
  decltype(Access{}.fetch(Row{}, 0)) fetched_;
};

/// Whether activations of these rows can move as aligned vectors of `elements`.
template <class... Arrays>
bool hold_vectors(int elements, const Arrays&... arrays) {
  return (arrays.holds_vectors(float_size(arrays.dtype), elements) && ...);
}

/// The same for an Operand.
template <class... Arrays>
bool hold_vectors_or_scalars(int elements, const Arrays&... arrays) {
  return ((arrays.step == 0 || hold_vectors(elements, arrays)) && ...);
}

/// An access to rows of `width`. The aligned ones need not know it.
template <class Access>
TK_INLINE Access access_to(int64_t width) {
  Access access{};
  if constexpr (!std::is_empty_v<Access>) access.width = width;
  return access;
}

constexpr int vector_size(bool packed) { return packed ? Packed<float16>::kSize : Mixed::kSize; }

/// `f(Access{})` for Packed of `dtype` if `packed`, else for Mixed.
template <class F>
void with_aligned_access(bool packed, DType dtype, F f) {
  if (!packed) return f(Mixed{});
  dtype == DType::kFloat16 ? f(Packed<float16>{}) : f(Packed<bfloat16>{});
}

/// `f(access)` for the fastest access that `is_aligned(elements)` allows. `dtype` is the widest of
/// the activations.
template <class IsAligned, class F>
void with_best_access(DType dtype, int64_t width, IsAligned is_aligned, F f) {
  const bool packed = dtype != DType::kFloat32 && is_aligned(Packed<float16>::kSize);
  if (packed || is_aligned(Mixed::kSize)) return with_aligned_access(packed, dtype, f);
  f(Strided{width});
}

}  // namespace tvm_kernels::cuda
