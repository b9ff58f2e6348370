// A strip of a weight is 16 outputs by some inputs, with its scales at hand as floats.
#pragma once

#include <span>

#include "cpu/transpose.h"
#include "matmul/cpu_codes.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

constexpr int kStripOutputs = 16;

class Strip {
 public:
  static constexpr int kMostInputs = 4096;

  /// Of `outputs`, it takes the first 16, and repeats the last of fewer. `first_input` is a
  /// multiple of 128.
  Strip(const Weight& weight, int64_t expert, int64_t first_output, int64_t outputs,
        int64_t first_input, int inputs)
      : weight_(weight),
        outputs_(std::min<int64_t>(outputs, kStripOutputs)),
        inputs_(inputs),
        chunks_log2_(std::countr_zero(unsigned(weight.group_size ?: kMostInputs) / kChunkInputs)) {
    const int64_t column = has_nibbles(weight) ? first_input / 2 : first_input;
    for (int row = 0; row < kStripOutputs; ++row) {
      rows_[row] = weight.codes.address(expert, first_output + std::min(row, outputs_ - 1), column);
    }
    const int64_t first_group = weight.group_size ? first_input / weight.group_size : 0;
    const std::span groups(groups_, ((inputs - 1) / kChunkInputs >> chunks_log2_) + 1);
    const auto from_here = [&](Matrices array) {
      array.data = array.address(expert, first_group, weight.scale_column(first_output));
      if (weight.has_blocks) array.step = 0;
      return array;
    };
    load_scales(groups, from_here(weight.scales));
    if (has_nibbles(weight)) load_windows(groups, from_here(weight.zeros));
  }

  /// Whether `decode` can read this weight's whole chunks.
  static bool is_contiguous(const Weight& weight) {
    const bool has_bytes = has_nibbles(weight) || kQuantized.contains(element_dtype(weight));
    return weight.codes.step == (has_bytes ? 1 : float_size(weight.codes.dtype));
  }

  /// It also prefetches the codes that lie `ahead` bytes on.
  template <class Codes>
  TK_INLINE void decode(int row, int chunk, int64_t ahead, auto use) const {
    const char* codes = rows_[row] + chunk * Codes::kChunkBytes;
    for (int line = 0; line < Codes::kChunkBytes; line += 64) {
      __builtin_prefetch(codes + ahead + line, 0, 2);
    }
    const Group& group = groups_[chunk >> chunks_log2_];
    Codes::decode(codes, group.scales[row], group.windows[row], use);
  }

  /// Writes 16 rows of floats, `stride` apart, with zeros to the end of the last chunk. It may
  /// prefetch as many further inputs.
  void widen(float* target, int stride, bool prefetches_next) const {
    const int whole = is_contiguous(weight_) ? inputs_ / kChunkInputs : 0;
    with_codes(weight_, [&]<class Codes>(Codes) {
      const int64_t ahead = prefetches_next ? whole * Codes::kChunkBytes : 0;
      for (int row = 0; row < kStripOutputs; ++row) {
        for (int chunk = 0; chunk < whole; ++chunk) {
          float* const floats = target + row * stride + chunk * kChunkInputs;
          decode<Codes>(row, chunk, ahead, [&](int i, Floats v) { write(floats + i * kLanes, v); });
        }
      }
      for (int input = whole * kChunkInputs; input < inputs_; input += kChunkInputs) {
        gather_chunk(Codes{}, input, target + input, stride);
      }
    });
  }

 private:
  struct Group {
    float scales[kStripOutputs];
    uint8_t windows[kStripOutputs];  ///< See Nibbles.
  };

  /// `f(group, its row of the array)`.
  TK_INLINE static void each_row(std::span<Group> groups, const Matrices& array, auto f) {
    Row row{array.data, array.step};
    for (Group& group : groups) {
      __builtin_prefetch(row.data + 64, 0, 2);  // For a later strip.
      f(group, row);
      row.data += array.row_stride;
    }
  }

  void load_scales(std::span<Group> groups, const Matrices& scales) const {
    if (!scales) return std::ranges::fill(groups[0].scales, 1), void();
    const auto load = [&](auto format) {
      each_row(groups, scales, [&, outputs = outputs_](Group& group, const Row& row) {
        for (int i = 0; i < kStripOutputs; i += kLanes) {
          const Strided access{row.step == 0 ? 1 : std::clamp(outputs - i, 0, kLanes)};
          const Floats values = access.load_as(format, row, i);
          write(group.scales + i, row.step == 0 ? splat(values[0]) : values);
        }
      });
    };
    weight_.format == WeightFormat::kMxfp4 ? load(Exponents{})
                                           : with_activation(scales.dtype, load);
  }

  void load_windows(std::span<Group> groups, const Matrices& zeros) const {
    if (!zeros) {
      const int window = weight_.format == WeightFormat::kMxfp4 ? Nibbles::kE2M1Window
                                                                : Nibbles::window_of_zero(8);
      for (Group& group : groups) std::ranges::fill(group.windows, window);
      return;
    }
    each_row(groups, zeros, [outputs = outputs_](Group& group, const Row& row) {
      std::array<uint8_t, kStripOutputs> own{};
      if (row.step == 1 && outputs == kStripOutputs) {
        own = read<decltype(own)>(row.data);
      } else {
        for (int i = 0; i < outputs; ++i) own[i] = *row.address(i);
      }
      std::ranges::transform(own, group.windows, Nibbles::window_of_zero);
    });
  }

  /// The scales of mxfp4. Their ends are 2^-127, which is subnormal, and NaN.
  struct Exponents {
    using Stored = Bytes;
    TK_INLINE static Floats widen(Stored v) {
      const Bits biased = extend(v);
      return Floats(biased << 23 | (Bits((biased == 0) | (biased == 255)) & 1 << 22));
    }
  };

  const Group& group_at(int input) const { return groups_[input / kChunkInputs >> chunks_log2_]; }

  // These two take a partial chunk, or one of any step, from all rows.
  void gather_chunk(Nibbles, int input, float* target, int stride) const {
    const Group& group = group_at(input);
    for (int row = 0; row < kStripOutputs; ++row, target += stride) {
      char codes[Nibbles::kChunkBytes];
      for (int i = 0; i < Nibbles::kChunkBytes; ++i) {
        codes[i] = rows_[row][(input / 2 + i) * weight_.codes.step];
      }
      Nibbles::decode(codes, group.scales[row], group.windows[row],
                      [&](int i, Floats v) { write(target + i * kLanes, v); });
      for (int place = 0; place < kChunkInputs; ++place) {
        if (input + Nibbles::kInputAt[place] >= inputs_) target[place] = 0;
      }
    }
  }

  template <class Format>
  void gather_chunk(Elements<Format>, int input, float* target, int stride) const {
    const Matrices& codes = weight_.codes;
    const float* scales = group_at(input).scales;
    for (int row = 0; row < kStripOutputs; row += kLanes) {
      for (int at = 0; at < kChunkInputs; at += kLanes) {
        const Strided along{std::clamp(inputs_ - input - at, 0, kLanes)};
        const Strided across{std::clamp(outputs_ - row, 0, kLanes)};
        Floats square[kLanes] = {};
        if (is_transposed(weight_)) {
          for (int i = 0; i < along.count; ++i) {
            const Row column{rows_[row] + (input + at + i) * codes.step, codes.row_stride};
            __builtin_prefetch(column.data + kChunkInputs * codes.step);
            square[i] = load_outputs(Format{}, column, across.count);
          }
          transpose(square);
        } else {
          for (int i = 0; i < across.count; ++i) {
            square[i] = along.load_as(Format{}, Row{rows_[row + i], codes.step}, input + at);
          }
        }
        for (int i = 0; i < kLanes; ++i) {
          write(target + (row + i) * stride + at, along.within_row(square[i] * scales[row + i]));
        }
      }
    }
  }

  const Weight& weight_;
  int outputs_, inputs_;
  int chunks_log2_;  ///< Of a group.
  char* rows_[kStripOutputs];
  Group groups_[kMostInputs / kChunkInputs];
};

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
