// How a warp of the Hopper kernel reads its operands and scales from a stage.
#pragma once

#include "matmul/hopper_plan.cuh"

namespace tvm_kernels::cuda {

template <class Shape>
class StageReader {
  using T = typename Shape::T;

 public:
  static constexpr int kChunks = Shape::kInputs / kChunkInputs;
  /// Of one chunk.
  using Operands = Array<FragmentA, 2>;

  /// A chunk in a lane's two rows. Four bits come as a word for each, with the byte that unpacks
  /// it: a zero point or an exponent. Eight bits come as pairs, in the places of their operands.
  struct Codes {
    Array<uint32, 2> words, keys;
    Operands pairs;
  };

  TK_DEVICE StageReader(const MatmulParams& p, int first_row)
      : has_float16_scales_(p.weights[0].scales.dtype == DType::kFloat16),
        row_(kept(first_row + lane_index() / 4)),
        codes_at_(kept(codes_at(first_row))),
        x_at_(kept(x_at())) {}

  TK_DEVICE Array<Codes, kChunks> codes(const Stage<Shape>& stage, int slab) const {
    const uint32 first = stage.weights(128 * slab).panel(0);
    Array<Codes, kChunks> chunks;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if constexpr (Shape::kIs4Bit) {
        if (c % 2 == 0) {
          const auto words = load_matrices<4>(first + (codes_at_ ^ 16 * c));
          chunks[c].words = {{words[0], words[1]}}, chunks[c + 1].words = {{words[2], words[3]}};
        }
        chunks[c].keys = c % (kChunks / Shape::kGroups) ? chunks[c - 1].keys : keys(stage, slab, c);
      } else if constexpr (Shape::kTakesQuads) {
        const auto quads = load_matrices<4>(first + (codes_at_ ^ 32 * c));
#pragma unroll
        for (int i = 0; i < 8; ++i) chunks[c].pairs[i / 4][i % 4] = quads[i / 4 * 2 + i % 2];
      } else {
        // `wgmma` reads x in its own order, in which `ldmatrix` cannot deal out bytes.
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const uint32 address =
              first + (codes_at_ ^ 32 * c + i / 4 * 16) + i % 2 * 1024 + i / 2 % 2 * 8;
          chunks[c].pairs[i / 4][i % 4] = load_shared<uint16, 1>(address)[0];
        }
      }
    }
    return chunks;
  }

  /// Whether this warp's e2m1 codes may take their scales in the multiplication that widens them.
  TK_DEVICE static bool has_small_scales(const Array<Codes, kChunks>& chunks) {
    if (Shape::kFormat != WeightFormat::kMxfp4 || Shape::kGroup) return false;
    uint32 bits = 0;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) bits |= chunks[i / 2].keys[i % 2];
    return __all_sync(kAllLanes, bits < 128);
  }

  template <bool kHasSmallScales = false>
  TK_DEVICE static Operands unpack(const Codes& codes) {
    if constexpr (Shape::kIs4Bit) {
      const auto row = [&](int i) {
        const uint32 word = codes.words[i], key = codes.keys[i];
        if constexpr (Shape::kIsInt4) {
          return int4_operands<T>(word, zero_operand<T>(key));
        } else if constexpr (Shape::kGroup) {
          return e2m1_operands<T>(word);
        } else if constexpr (kHasSmallScales) {
          return e2m1_operands<T>(word, as_pair<T>((key + 126) * 0x00800080));
        } else {
          return map(e2m1_operands<T>(word),
                     [&](uint32 pair) { return bits_of(as_pair<T>(pair) * e8m0_pair(key)); });
        }
      };
      return as_steps(row(0), row(1));
    } else {
      using Code = std::conditional_t<Shape::kFormat == WeightFormat::kInt8, int8, float8_e4m3>;
      Operands operands;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        operands[i / 4][i % 4] =
            byte_operands<T, Code>(codes.pairs[i / 4][i % 4], Shape::kTakesQuads ? i / 2 % 2 : 0);
      return operands;
    }
  }

  /// For `mma.sync`, a chunk of 8 tokens.
  TK_DEVICE Array<FragmentB, 2> x_operands(const Stage<Shape>& stage, int first_token,
                                           int chunk) const {
    const auto at = [&](int input) {
      return stage.x().panel(0) +
             Shape::Tokens::moved(x_at_, first_token, chunk * kChunkInputs + input);
    };
    if constexpr (Shape::kTakesQuads) {
      return {{load_shared<uint32, 2>(at(0)), load_shared<uint32, 2>(at(16))}};
    } else {
      return bit_cast<Array<FragmentB, 2>>(load_matrices<4>(at(0)));
    }
  }

  /// A group's scales in a lane's two rows, which are outputs.
  TK_DEVICE Array<float, 2> weight_scales(const Stage<Shape>& stage, int slab, int group) const {
    if constexpr (Shape::kIsInt4) {
      return map(of_rows<uint16>(stage, slab, group), [&](uint16 bits) {
        return has_float16_scales_ ? __half2float(__ushort_as_half(bits))
                                   : __uint_as_float(bits << 16);
      });
    } else if constexpr (Shape::kIs4Bit) {
      return map(of_rows<uint8>(stage, slab, group), [](uint8 byte) { return e8m0_value(byte); });
    } else {
      return of_rows<float>(stage, slab, group);
    }
  }

  /// The same where the rows are tokens.
  TK_DEVICE Array<float, 2> x_scales(const Stage<Shape>& stage) const {
    return of_rows<float>(stage, 0, 0, Shape::kXScalesAt);
  }

 private:
  TK_DEVICE static uint32 codes_at(uint32 first_row) {
    const uint32 lane = lane_index(), row = first_row + lane % 16;
    if (Shape::kTakesQuads) return 128 * row + 16 * (lane / 16 ^ row % 8);
    // Rows of 64 bytes have a swizzle of their own.
    return Shape::kIs4Bit ? 64 * row + 16 * (lane / 16 ^ row / 2 % 4)
                          : 128 * (first_row + lane / 4) + 16 * (lane / 4) + 2 * (lane % 4);
  }

  TK_DEVICE static uint32 x_at() {
    const uint32 lane = lane_index(),
                 row = Shape::kTakesQuads ? Shape::token_of(lane / 4) : lane % 8;
    return 128 * row + ((Shape::kTakesQuads ? lane % 4 * 8 : lane / 8 * 16) ^ 16 * row);
  }

  template <class Value>
  TK_DEVICE Array<Value, 2> of_rows(const Stage<Shape>& stage, int slab, int group,
                                    int offset = 0) const {
    const uint32 address = stage.scales() + row_ * sizeof(Value) +
                           (group * Shape::kGroupBytes + offset + 128 * slab * sizeof(Value));
    return {
        {load_shared<Value, 1>(address)[0], load_shared<Value, 1>(address + 8 * sizeof(Value))[0]}};
  }

  TK_DEVICE Array<uint32, 2> keys(const Stage<Shape>& stage, int slab, int group) const {
    if (!Shape::kIsInt4 && Shape::kGroup) return {};
    return map(of_rows<uint8>(stage, slab, group, Shape::kIsInt4 ? Shape::kZerosAt : 0),
               [](uint8 byte) { return uint32(byte); });
  }

  const bool has_float16_scales_;
  const uint32 row_, codes_at_, x_at_;
};

}  // namespace tvm_kernels::cuda
