// The passes that make a quantised weight, and take one apart.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "core/pass.h"
#include "cpu/runtime.h"
#include "matmul/weight.h"

namespace tvm_kernels {

static_assert(Chunk::kSize == kChunkInputs);

/// A chunk's codes, one to a byte.
struct Codes {
  uint8_t at[kChunkInputs];
};

TK_INLINE Row row_at(const Matrices& m, int64_t expert, int64_t row, int64_t column) {
  return {m.address(expert, row, column), m.step, m.dtype};
}

TK_INLINE uint8_t& byte_at(const Matrices& m, int64_t expert, int64_t row, int64_t column) {
  return *reinterpret_cast<uint8_t*>(m.address(expert, row, column));
}

/// Entry i of an expert's row of int32, or without that array i itself.
TK_INLINE int64_t mapped(const Matrices& indices, int64_t expert, int64_t i) {
  return indices ? read_element<int32_t>(indices.address(expert, 0, i)) : i;
}

/// A float, or in a byte the exponent of a power of two.
template <class Chunks>
TK_INLINE float load_scale(const Row& at) {
  if (at.dtype != DType::kUInt8 && at.dtype != DType::kFloat8E8M0) return Chunks::load(at, 1)[0];
  const uint32_t byte = uint8_t(*at.data);
  return byte == 255 ? NAN : std::bit_cast<float>(byte ? byte << 23 : 1 << 22);
}

/// To nearest-even, below 2^22.
TK_INLINE float nearest_integer(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

/// NaN becomes 0.
TK_INLINE uint8_t int4_code(float integer) { return integer > 15 ? 15 : integer > 0 ? integer : 0; }

/// A tie goes to the even code, and a value past 6 saturates.
TK_INLINE uint8_t e2m1_code(float value) {
  const float size = fabsf(value);
  return (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
         (size >= 3.5f) + (size > 5) + 8 * (value < 0);
}

TK_INLINE float e2m1_value(uint32_t code) {
  const uint32_t size = code % 8, bits = size < 2 ? size * (126 << 23) : (size + 252) << 22;
  return std::bit_cast<float>(bits | code / 8 << 31);
}

/// A quantised weight, and its values as floats.
struct WeightAndValues {
  Weight weight;
  Matrices values;
  int64_t experts, outputs, columns;

  TK_INLINE bool has_bytes() const { return weight.codes.dtype != DType::kUInt8; }
  TK_INLINE int64_t chunks() const { return ceil_div<int64_t>(columns, kChunkInputs); }
  int64_t items() const { return experts * outputs * chunks(); }
  cpu::Work cpu_work() const { return {items(), 4 * kChunkInputs}; }

  /// The chunk of an item, with what its codes share.
  struct Place {
    int64_t expert, output, first;
    int count;
    float scale, zero;
  };

  template <class Chunks>
  TK_INLINE Place locate(int64_t item) const {
    const int64_t first = take_axis(item, chunks()) * kChunkInputs, n = take_axis(item, outputs);
    const int64_t group = weight.group_size ? uint32_t(first) / weight.group_size : 0;
    const Row scale = row_at(weight.scales, item, group, weight.scale_column(n));
    const float zero = weight.zeros ? byte_at(weight.zeros, item, group, n) : 8;
    return {item, n, first, Chunk::count(first, columns), load_scale<Chunks>(scale), zero};
  }
};

/// An item is one scale and its zero. Those that pad a row come out as for a group of zeros.
struct FindScales : WeightAndValues {
  static constexpr const char* kName = "find scales";

  int64_t groups, scale_columns;

  int64_t items() const { return experts * groups * scale_columns; }
  cpu::Work cpu_work() const { return {items(), group_width() * group_height()}; }

  template <class Chunks>
  TK_INLINE void run(int64_t item) const {
    const int64_t group = take_axis(item, groups), column = take_axis(item, scale_columns);
    const auto [below, above] = find_reach<Chunks>(item, column * group_height(), group);
    const uint32_t largest = std::max(below, above);
    Chunk scale;
    if (weight.format == WeightFormat::kMxfp4) {
      // The largest power of two of e2m1 is 4.
      const int exponent = largest >> 23;
      byte_at(weight.scales, item, group, column) =
          exponent == 255 ? 255 : std::max(exponent - 2, 0);
      return;
    } else if (weight.format == WeightFormat::kInt4) {
      const float low = std::bit_cast<float>(below), high = std::bit_cast<float>(above);
      scale[0] = rounded_up((low / 2 + high / 2) / 7.5f);
      byte_at(weight.zeros, item, group, column) = int4_code(nearest_integer(low / scale[0]));
    } else {
      scale[0] = std::bit_cast<float>(largest) / largest_quantized(weight.codes.dtype);
      if (scale[0] < FLT_MIN) scale[0] = FLT_MIN;
    }
    Chunks::store(row_at(weight.scales, item, group, column), 1, scale);
  }

 private:
  /// How far values lie below and above 0, as the bits of floats. NaN is then the farthest.
  struct Reach {
    uint32_t below, above;
  };

  TK_INLINE int64_t group_width() const { return weight.group_size ? weight.group_size : columns; }
  TK_INLINE int group_height() const {
    return weight.has_blocks ? 1 << Weight::kBlockOutputsLog2 : 1;
  }

  template <class Chunks>
  TK_INLINE Reach find_reach(int64_t expert, int64_t first_output, int64_t group) const {
    constexpr uint32_t kSign = 0x80000000;
    uint32_t as_unsigned = kSign;
    int32_t as_signed = 0;
    const int64_t begin = group * group_width(), end = std::min(begin + group_width(), columns);
    for (int64_t n = first_output; n < std::min(first_output + group_height(), outputs); ++n) {
      for (int64_t k = begin; k < end; k += Chunk::kSize) {
        const Chunk chunk = Chunks::load(row_at(values, expert, n, k), Chunk::count(k, end));
        for (const float value : chunk.values) {
          as_unsigned = std::max(as_unsigned, std::bit_cast<uint32_t>(value));
          as_signed = std::max(as_signed, std::bit_cast<int32_t>(value));
        }
      }
    }
    return {as_unsigned - kSign, uint32_t(as_signed)};
  }

  /// To a positive number of the scales' dtype, so that the codes still span the group.
  TK_INLINE float rounded_up(float scale) const {
    const DType dtype = weight.scales.dtype;
    const bool is_half = dtype == DType::kFloat16;
    const float least = is_half ? 0x1p-24f : FLT_MIN;
    if (scale <= least) return least;
    if (dtype == DType::kFloat32) return scale;
    const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & 0x7f800000);
    const float step = is_half ? fmaxf(power * 0x1p-10f, least) : power * 0x1p-7f;
    return ceilf(scale / step) * step;
  }
};

/// Writes `count` bytes of a chunk of four-bit codes, in the order of the kernels or in pairs.
TK_INLINE void store_nibbles(const Row& to, int count, const Codes& codes, bool is_tuned) {
  Codes placed = codes;
  if (is_tuned) {
    for (int i = 0; i < kChunkInputs; ++i) placed.at[nibble_of(i)] = codes.at[i];
  }
  for (int i = 0; i < count; ++i) *to.address(i) = placed.at[2 * i] | placed.at[2 * i + 1] << 4;
}

/// Rounds values to codes, once the scales are there.
struct EncodeWeight : WeightAndValues {
  static constexpr const char* kName = "encode weight";

  int64_t code_bytes;  ///< Of a row, with its padding.

  template <class Chunks>
  TK_INLINE void run(int64_t item) const {
    const auto [expert, n, first, count, scale, zero] = locate<Chunks>(item);
    Chunk v = Chunks::load(row_at(values, expert, n, first), count);
    for (float& value : v.values) value /= scale;
    if (has_bytes()) {
      const Row to = row_at(weight.codes, expert, n, first);
      return Chunks::store(to, Chunk::count(first, code_bytes), v);
    }
    Codes codes;
    if (weight.format == WeightFormat::kInt4) {
      for (int i = 0; i < kChunkInputs; ++i) codes.at[i] = int4_code(nearest_integer(v[i]) + zero);
    } else {
      for (int i = 0; i < kChunkInputs; ++i) codes.at[i] = e2m1_code(v[i]);
    }
    store_nibbles(row_at(weight.codes, expert, n, first / 2), kChunkInputs / 2, codes, true);
  }
};

struct DecodeWeight : WeightAndValues {
  static constexpr const char* kName = "decode weight";

  Matrices order;
  int64_t inputs;

  template <class Chunks>
  TK_INLINE void run(int64_t item) const {
    const auto [expert, n, first, count, scale, zero] = locate<Chunks>(item);
    Chunk v;
    if (has_bytes()) {
      v = Chunks::load(row_at(weight.codes, expert, n, first), count);
    } else {
      const Row bytes = row_at(weight.codes, expert, n, first / 2);
      for (int i = 0; i < kChunkInputs; ++i) {
        const int code = *bytes.address(nibble_of(i) / 2) >> nibble_of(i) % 2 * 4 & 15;
        v[i] = weight.format == WeightFormat::kInt4 ? code - zero : e2m1_value(code);
      }
    }
    for (float& value : v.values) value *= scale;
    if (!order) return Chunks::store(row_at(values, expert, n, first), count, v);
    TK_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const int64_t input = mapped(order, expert, first + i);
      v[0] = v[i];
      if (uint64_t(input) < uint64_t(inputs)) Chunks::store(row_at(values, expert, n, input), 1, v);
    }
  }
};

/// A matrix of codes that may be packed, several to an element.
struct Fields {
  enum class Order : uint8_t { kPlain, kEvenFirst, kTuned };

  Matrices elements;
  int64_t rows, columns;
  int bits = 8, per_element_log2 = 0;
  bool packs_rows = false;  ///< An element holds neighbouring rows, and not columns.
  Order order = Order::kPlain;

  /// 0 outside the matrix.
  TK_INLINE uint8_t get(int64_t expert, int64_t row, int64_t column) const {
    if (uint64_t(row) >= uint64_t(rows) || uint64_t(column) >= uint64_t(columns)) return 0;
    uint64_t at = packs_rows ? row : column;
    if (order == Order::kEvenFirst) at = at / 8 * 8 + at % 8 / 2 + at % 2 * 4;
    if (order == Order::kTuned)
      at = at / kChunkInputs * kChunkInputs + nibble_of(at % kChunkInputs);
    const int64_t element = at >> per_element_log2;
    const int bit = (at - (element << per_element_log2)) * bits;
    const char* bytes =
        elements.address(expert, packs_rows ? element : row, packs_rows ? column : element);
    return uint8_t(bytes[bit >> 3]) >> (bit & 7) & ((1 << bits) - 1);
  }
};

/// Copies codes, zeros or exponents from one layout to another. An item writes a chunk.
struct MoveCodes {
  static constexpr const char* kName = "move codes";

  Fields from;
  Matrices to;  ///< Bytes.
  int64_t experts, rows, columns, to_bytes;
  bool has_nibbles = false, is_tuned = false;  ///< Of `to`.
  Matrices row_map = {}, column_map = {};      ///< Where in `from` each row and column lies.
  int added = 0;                               ///< It wraps around within the bits of `from`.

  TK_INLINE int64_t chunks() const {
    return ceil_div<int64_t>(to_bytes << has_nibbles, kChunkInputs);
  }
  int64_t items() const { return experts * rows * chunks(); }
  cpu::Work cpu_work() const { return {items(), 8 * kChunkInputs}; }

  template <class Chunks>
  TK_INLINE void run(int64_t item) const {
    // Neighbouring items read neighbouring bytes.
    int64_t row, chunk;
    if (std::abs(from.elements.row_stride) < std::abs(from.elements.step)) {
      row = take_axis(item, rows), chunk = take_axis(item, chunks());
    } else {
      chunk = take_axis(item, chunks()), row = take_axis(item, rows);
    }
    const int64_t first = chunk * kChunkInputs, from_row = mapped(row_map, item, row);
    Codes codes{};
    TK_NO_UNROLL
    for (int i = 0; i < Chunk::count(first, columns); ++i) {
      const int code = from.get(item, from_row, mapped(column_map, item, first + i));
      codes.at[i] = (code + added) & ((1 << from.bits) - 1);
    }
    const Row target = row_at(to, item, row, first >> has_nibbles);
    const int bytes = Chunk::count(first, to_bytes << has_nibbles) >> has_nibbles;
    if (has_nibbles) return store_nibbles(target, bytes, codes, is_tuned);
    for (int i = 0; i < bytes; ++i) *target.address(i) = codes.at[i];
  }
};

/// The same for scales, which become floats. An item is one.
struct MoveScales {
  static constexpr const char* kName = "move scales";

  Fields from;  ///< Not packed.
  Matrices to;
  int64_t experts, rows, to_columns;
  Matrices row_map = {};

  int64_t items() const { return experts * rows * to_columns; }
  cpu::Work cpu_work() const { return {items(), Chunk::kSize}; }

  template <class Chunks>
  TK_INLINE void run(int64_t item) const {
    const int64_t column = take_axis(item, to_columns), row = take_axis(item, rows);
    const int64_t from_row = mapped(row_map, item, row);
    const bool is_inside = column < from.columns && uint64_t(from_row) < uint64_t(from.rows);
    Chunk scale;
    scale[0] = is_inside ? load_scale<Chunks>(row_at(from.elements, item, from_row, column)) : 0;
    Chunks::store(row_at(to, item, row, column), 1, scale);
  }
};

}  // namespace tvm_kernels
