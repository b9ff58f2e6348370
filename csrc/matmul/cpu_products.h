// The ways to multiply a tile of tokens by a block of one weight's outputs. Each has a layout
// of x as floats, whose inputs are in the order of the weight's chunks and padded with zeros.
#pragma once

#include <vector>

#include "cpu/panel_product.h"
#include "matmul/cpu_lookahead.h"
#include "matmul/cpu_strip.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

constexpr int kMostBlockOutputs = 128;

struct Block {
  const Weight& weight;
  int64_t expert, first_output;
  int outputs, tokens;
  int64_t inputs;
  const Floats* x;
  Floats* sums;  ///< For each token, kMostBlockOutputs floats.

  Strip strip(int output, int64_t first_input, int count) const {
    return {weight, expert, first_output + output, outputs - output, first_input, count};
  }
  Floats* sums_at(int token, int output) const {
    return sums + (token * kMostBlockOutputs + output) / kLanes;
  }
};

/// Memory of this thread for each `Use`, which lasts until its next call.
template <class Use>
Floats* thread_memory(int vectors) {
  static thread_local std::vector<Floats> memory;
  memory.resize(std::max<size_t>(memory.size(), vectors));
  return memory.data();
}

/// For few tokens, where lanes run along the inputs and x lies in rows. Each lane of a sum is one
/// chain of multiply-adds, so its bits do not depend on how the work is cut.
class RowProducts {
 public:
  /// In vectors. The gap keeps the rows of x in different sets of the cache.
  static int64_t x_stride(int64_t inputs) {
    return ceil_div<int64_t>(inputs, kChunkInputs) * kChunkVectors + 64 / sizeof(Floats);
  }

  explicit RowProducts(const Block& block)
      : b_(block),
        x_stride_(x_stride(block.inputs)),
        widened_(thread_memory<RowProducts>(kStripOutputs * (kWidenedStride + block.tokens))),
        lanes_(widened_ + kStripOutputs * kWidenedStride) {}

  void run() {
    // With so few tokens, weights go from memory to the registers where they are used.
    const bool streams = b_.tokens <= kMostStreamedTokens && Strip::is_contiguous(b_.weight);
    const int64_t streamed = streams ? b_.inputs / kGroupInputs * kGroupInputs : 0;
    for (int output = 0; output < b_.outputs; output += kStripOutputs) {
      std::fill_n(lanes_, kStripOutputs * b_.tokens, Floats{});
      for (int64_t input = 0; input < streamed; input += Strip::kMostInputs) {
        add_streamed(output, input, std::min<int64_t>(streamed - input, Strip::kMostInputs));
      }
      for (int64_t input = streamed; input < b_.inputs; input += kWidenedInputs) {
        add_widened(output, input, std::min<int64_t>(b_.inputs - input, kWidenedInputs));
      }
      for (int i = 0; i < kStripOutputs * b_.tokens; ++i) {
        auto* const sums = reinterpret_cast<float*>(b_.sums_at(i / kStripOutputs, output));
        sums[i % kStripOutputs] = sum_of_lanes(lanes_[i]);
      }
    }
  }

 private:
  static constexpr int kGroupInputs = 128;
  /// The sums of so many rows and tokens stay in registers.
  static constexpr int kRows = 4, kMostTokens = kIsa == Isa::kAvx512 ? 4 : 3;
  /// Up to here, decoding weights again for further tokens costs less than storing them as floats.
  static constexpr int kMostStreamedTokens = 3 * kMostTokens;
  /// A strip of so many inputs, as floats, takes half or two thirds of L1.
  static constexpr int kWidenedInputs = 32 * kLanes, kWidenedStride = kWidenedInputs / kLanes + 2;

  template <int kTokens = kMostTokens>
  TK_INLINE static void with_tokens(int tokens, auto f) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return with_tokens<kTokens - 1>(tokens, f);
    }
    f(std::integral_constant<int, kTokens>{});
  }

  /// Adds the products of kRows rows and kTokens tokens to their `lanes`. `decode(row, step, use)`
  /// gives `use` the kVectors vectors of each step.
  template <int kTokens, int kVectors, class Decode>
  [[gnu::noinline, gnu::flatten]] static void add(Floats* lanes, const Floats* x, int64_t x_stride,
                                                  int steps, Decode decode) {
    Floats sums[kTokens * kRows];
#pragma GCC unroll 16
    for (int i = 0; i < kTokens * kRows; ++i)
      sums[i] = lanes[i / kRows * kStripOutputs + i % kRows];
    for (int step = 0; step < steps; ++step, x += kVectors) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        decode(row, step, [&](int i, Floats weights) {
#pragma GCC unroll 4
          for (int token = 0; token < kTokens; ++token) {
            Floats& sum = sums[token * kRows + row];
            sum = multiply_add(weights, x[token * x_stride + i], sum);
          }
        });
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTokens * kRows; ++i)
      lanes[i / kRows * kStripOutputs + i % kRows] = sums[i];
  }

  void add_streamed(int output, int64_t input, int count) {
    const Strip strip = b_.strip(output, input, count);
    const int64_t ahead = kRows * b_.weight.codes.row_stride;
    with_codes(b_.weight, [&]<class Codes>(Codes) {
      for (int first = 0; first < std::min(kStripOutputs, b_.outputs - output); first += kRows) {
        const auto decode = [&strip, first, ahead](int row, int chunk, auto use) {
          strip.decode<Codes>(first + row, chunk, ahead, use);
        };
        for (int token = 0; token < b_.tokens; token += kMostTokens) {
          with_tokens(b_.tokens - token, [&](auto tokens) {
            add<tokens, kChunkVectors>(lanes_ + token * kStripOutputs + first,
                                       b_.x + token * x_stride_ + input / kLanes, x_stride_,
                                       count / kChunkInputs, decode);
          });
        }
      }
    });
  }

  void add_widened(int output, int64_t input, int count) {
    b_.strip(output, input, count)
        .widen(reinterpret_cast<float*>(widened_), kWidenedStride * kLanes,
               /*prefetches_next=*/true);
    for (int token = 0; token < b_.tokens; token += kMostTokens) {
      with_tokens(b_.tokens - token, [&](auto tokens) {
        for (int first = 0; first < std::min(kStripOutputs, b_.outputs - output); first += kRows) {
          add<tokens, 1>(lanes_ + token * kStripOutputs + first,
                         b_.x + token * x_stride_ + input / kLanes, x_stride_,
                         ceil_div(count, kChunkInputs) * kChunkVectors,
                         [rows = widened_ + first * kWidenedStride](int row, int step, auto use) {
                           use(0, rows[row * kWidenedStride + step]);
                         });
        }
      });
    }
  }

  const Block& b_;
  int64_t x_stride_;
  Floats* widened_;
  Floats* lanes_;  ///< Tokens by the strip's outputs.
};

/// For few tokens and a transposed plain weight, where lanes run along the outputs. x lies as for
/// RowProducts, and each sum is one chain of multiply-adds.
template <class Format>
class ColumnProducts {
 public:
  explicit ColumnProducts(const Block& block) : b_(block) {}

  [[gnu::flatten]] void run() const {
    std::fill(b_.sums, b_.sums_at(b_.tokens, 0), Floats{});
    int64_t input = 0;
    for (; input + kStep <= b_.inputs; input += kStep) add<kStep>(input);
    for (; input < b_.inputs; ++input) add<1>(input);
  }

 private:
  /// So many inputs are added to a sum between its load and its store.
  static constexpr int kStep = 8;

  template <int kInputs>
  void add(int64_t input) const {
    const Matrices codes = b_.weight.codes;
    const int64_t x_stride = RowProducts::x_stride(b_.inputs) * kLanes;
    for (int output = 0; output < b_.outputs; output += kLanes) {
      char* const first = codes.address(b_.expert, b_.first_output + output, input);
      Floats weights[kInputs];
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
        __builtin_prefetch(first + (i + 2 * kStep) * codes.step);
        weights[i] = load_outputs(Format{}, {first + i * codes.step, codes.row_stride},
                                  std::min(b_.outputs - output, kLanes));
      }
      const float* x = reinterpret_cast<const float*>(b_.x) + input;
      for (int token = 0; token < b_.tokens; ++token, x += x_stride) {
        Floats sum = *b_.sums_at(token, output);
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i) sum = multiply_add(weights[i], splat(x[i]), sum);
        *b_.sums_at(token, output) = sum;
      }
    }
  }

  const Block b_;
};

/// For many tokens, which each have a lane. x lies in panels, of which the last may be narrower.
class PanelProducts {
 public:
  /// Where the vectors of the kLanes tokens from `token` on begin, and how far apart they are, in
  /// panels of `rows` rows that hold `tokens` in all.
  struct Column {
    int64_t offset;
    int stride;
  };
  static Column column_of(int token, int tokens, int64_t rows) {
    const int first = token / kPanelWidth * kPanelVectors;
    return {first * rows + token / kLanes - first,
            std::min(ceil_div(tokens, kLanes) - first, kPanelVectors)};
  }

  explicit PanelProducts(const Block& block)
      : b_(block),
        rows_(round_up(block.outputs, kStripOutputs)),
        widened_(thread_memory<PanelProducts>(rows_ * (kWidenedStride / kLanes + vectors()))),
        sums_(widened_ + rows_ * kWidenedStride / kLanes) {}

  void run() {
    std::fill_n(sums_, rows_ * vectors(), Floats{});
    for (int64_t input = 0; input < b_.inputs; input += kDepth) add(input);
    for (int token = 0; token < b_.tokens; token += kLanes) {
      const Column column = column_of(token, b_.tokens, rows_);
      for (int output = 0; output < rows_; output += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = sums_[column.offset + (output + i) * column.stride];
        transpose(square);
        for (int i = 0; i < std::min(kLanes, b_.tokens - token); ++i) {
          *b_.sums_at(token + i, output) = square[i];
        }
      }
    }
  }

 private:
  /// So many inputs of a panel of x stay in L1, while the weights pass by from L2.
  static constexpr int kDepth = kIsa == Isa::kAvx512 ? 128 : 256, kWidenedStride = kDepth + 16;

  int vectors() const { return ceil_div(b_.tokens, kLanes); }

  int count_from(int64_t input) const { return std::min<int64_t>(b_.inputs - input, kDepth); }
  int depth_from(int64_t input) const { return round_up(count_from(input), kChunkInputs); }

  /// The part of a panel of x that one product reads.
  std::span<const Floats> x_from(int token, int64_t input) const {
    const Column x = column_of(token, b_.tokens, round_up<int64_t>(b_.inputs, kChunkInputs));
    return {b_.x + x.offset + input * x.stride, size_t(depth_from(input) * x.stride)};
  }

  /// Of the codes that `add(input)` will widen.
  Lookahead weights_from(int64_t input, int turns) const {
    if (input >= b_.inputs || !Strip::is_contiguous(b_.weight)) return {};
    const Matrices& codes = b_.weight.codes;
    const int per_column = has_nibbles(b_.weight) ? 2 : 1;
    return {codes.address(b_.expert, b_.first_output, input / per_column),
            int(depth_from(input) / per_column * codes.step), b_.outputs, codes.row_stride, turns};
  }

  /// Of the x that follows this part. The first part comes last, for the thread's next block.
  Lookahead x_after(int token, int64_t input, int turns) const {
    const auto next = token + kPanelWidth < b_.tokens ? x_from(token + kPanelWidth, input)
                      : input + kDepth < b_.inputs    ? x_from(0, input + kDepth)
                                                      : x_from(0, 0);
    return {next.data(), int(next.size_bytes()), 1, 0, turns};
  }

  void add(int64_t input) {
    auto* const weights = reinterpret_cast<float*>(widened_);
    for (int output = 0; output < b_.outputs; output += kStripOutputs) {
      b_.strip(output, input, count_from(input))
          .widen(weights + output * kWidenedStride, kWidenedStride, /*prefetches_next=*/false);
    }
    const Floats ones[kPanelVectors] = {splat(1), splat(1), splat(1)};
    PanelProduct product{.a = weights,
                         .row_stride = kWidenedStride,
                         .depth_stride = 1,
                         .rows = round_up(b_.outputs, kProductRows),
                         .depth = depth_from(input),
                         .keep = ones};
    // Weights come from memory and x from L3, so the next of both are fetched under these products.
    const int turns =
        std::max(vectors() / kPanelVectors, 1) * product.turns(std::min(vectors(), kPanelVectors));
    Lookahead next_weights = weights_from(input + kDepth, turns);
    for (int token = 0; token < b_.tokens; token += kPanelWidth) {
      const Column column = column_of(token, b_.tokens, rows_);
      product.b = x_from(token, input).data(), product.c = sums_ + column.offset;
      Lookahead next_x = x_after(token, input, product.turns(column.stride));
      product.run(column.stride, next_x, next_weights);
    }
  }

  const Block& b_;
  int rows_;
  Floats* widened_;
  Floats* sums_;  ///< Panels of the outputs.
};

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
