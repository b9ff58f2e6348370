// The tokens are cut into tiles, which go through in passes of bounded memory. A pass turns its x
// into floats, and threads then take a tile and a block of outputs at a time.
#include <atomic>
#include <memory>
#include <span>

#include "cpu/activation.h"
#include "matmul/cpu_products.h"
#include "matmul/params.h"

namespace tvm_kernels::cpu {
namespace {

using Params = MatmulParams;

// A weight is converted once for each tile. A larger one's sums would leave an L2 of 512 KB.
constexpr int kMostTileTokens = 288;
// Below this, too many lanes of a panel would idle.
constexpr int kFewestPanelTokens = kLanes + kLanes / 2;
constexpr int64_t kPassBytes = 16 << 20;

struct Tile {
  int64_t expert, first_token;
  int tokens;
  bool has_panels;
  int64_t x_offset = 0;  ///< In vectors, within its pass.

  int64_t x_vectors(int64_t inputs) const {
    return has_panels ? ceil_div(tokens, kLanes) * round_up<int64_t>(inputs, kChunkInputs)
                      : tokens * RowProducts::x_stride(inputs);
  }
};

std::vector<Tile> cut_into_tiles(const Params& p) {
  std::vector<Tile> tiles;
  const auto cut = [&](int64_t expert, int64_t first, int64_t count) {
    for (int64_t left = ceil_div<int64_t>(count, kMostTileTokens); left > 0; --left) {
      const int tokens = std::min(round_up<int64_t>(ceil_div(count, left), kPanelWidth), count);
      tiles.push_back(
          {expert, first, tokens, p.tokens > kInvariantTokens && tokens >= kFewestPanelTokens});
      first += tokens, count -= tokens;
    }
  };
  if (!p.routing) {
    cut(0, 0, p.tokens);
    return tiles;
  }
  for (const ExpertTile& tile : std::span(p.routing.tiles, *p.routing.tile_count)) {
    cut(tile.expert, tile.first_slot, tile.slots);
  }
  return tiles;
}

// `count` inputs of a token, with its scale, in whole chunks of the weights' order.
void widen_x(const Params& p, int64_t token, int64_t input, int count, Floats* target) {
  const Routing& routing = p.routing;
  const Row x{p.x.address(0, routing && routing.x_rows ? routing.x_rows[token] : token, input),
              p.x.step, p.x.dtype};
  const int64_t group = p.x_has_groups ? input / kXGroupSize : 0;
  const float scale =
      p.x_scale ? read<float>(p.x_scale.address(0, token, group)) : p.x_scale_number;
  const int padded = round_up(count, kChunkInputs);
  with_cache_format(x.dtype, [&](auto format) {
    for (int at = 0; at < padded; at += kLanes) {
      const Strided access{std::clamp(count - at, 0, kLanes)};
      target[at / kLanes] = access.within_row(access.load_as(format, x, at) * scale);
    }
  });
  if (!has_nibbles(p.weights[0])) return;
  for (int at = 0; at < padded; at += kChunkInputs) {
    float plain[kChunkInputs], *const chunk = reinterpret_cast<float*>(target) + at;
    std::memcpy(plain, chunk, sizeof plain);
#pragma GCC unroll 32
    for (int place = 0; place < kChunkInputs; ++place)
      chunk[place] = plain[Nibbles::kInputAt[place]];
  }
}

// Up to kLanes tokens of a tile from `first` on, in the layout of its products.
void pack_x(const Params& p, const Tile& tile, int first, Floats* x) {
  const int tokens = std::min(tile.tokens - first, kLanes);
  if (!tile.has_panels) {
    for (int token = first; token < first + tokens; ++token) {
      for (int64_t input = 0; input < p.inputs; input += kXGroupSize) {
        widen_x(p, tile.first_token + token, input,
                std::min<int64_t>(p.inputs - input, kXGroupSize),
                x + token * RowProducts::x_stride(p.inputs) + input / kLanes);
      }
    }
    return;
  }
  const auto column =
      PanelProducts::column_of(first, tile.tokens, round_up<int64_t>(p.inputs, kChunkInputs));
  Floats rows[kLanes][kXGroupSize / kLanes] = {};
  for (int64_t input = 0; input < p.inputs; input += kXGroupSize) {
    const int count = std::min<int64_t>(p.inputs - input, kXGroupSize);
    for (int i = 0; i < tokens; ++i)
      widen_x(p, tile.first_token + first + i, input, count, rows[i]);
    for (int at = 0; at < round_up(count, kChunkInputs); at += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = rows[i][at / kLanes];
      transpose(square);
      for (int i = 0; i < kLanes; ++i)
        x[column.offset + (input + at + i) * column.stride] = square[i];
    }
  }
}

// Adds the biases to the sums of one product or two, applies the activation, and writes y.
void finish(const Params& p, const Tile& tile, const Block& first, const Block& second) {
  // The runs of y are too short for the hardware to prefetch, so those of later tokens are.
  constexpr int kTokensAhead = 4;
  const Routing& routing = p.routing;
  const auto y_of = [&](int token) {
    const int64_t slot = tile.first_token + token;
    const int64_t row = routing && routing.y_rows ? routing.y_rows[slot] : slot;
    return Row{p.y.address(0, row, first.first_output), p.y.step, p.y.dtype};
  };
  Floats biases[2][kMostBlockOutputs / kLanes] = {};
  for (int i = 0; i <= p.is_gated; ++i) {
    const Matrices& bias = p.biases[i];
    if (!bias) continue;
    const Row row{bias.address(tile.expert, 0, first.first_output), bias.step, bias.dtype};
    each_vector(Strided{}, 0, first.outputs, [&](Strided access, int output) {
      biases[i][output / kLanes] = access.load(row, output);
    });
  }
  for (int token = 0; token < tile.tokens; ++token) {
    const Row y = y_of(token), later = y_of(std::min(token + kTokensAhead, tile.tokens - 1));
    each_vector(Strided{}, 0, first.outputs, [&](Strided access, int output) {
      __builtin_prefetch(later.address(output));
      Floats v = *first.sums_at(token, output) + biases[0][output / kLanes];
      if (p.is_gated) {
        v = gated(p.activation, v, *second.sums_at(token, output) + biases[1][output / kLanes]);
      }
      access.store(y, output, v);
    });
  }
}

void multiply(const Params& p, const Tile& tile, const Floats* x, int64_t output, int outputs) {
  const int vectors = tile.tokens * kMostBlockOutputs / kLanes;
  Floats* const sums = thread_memory<Block>(2 * vectors);
  const auto block = [&](int i) {
    return Block{p.weights[i], tile.expert, output, outputs,
                 tile.tokens,  p.inputs,    x,      sums + i * vectors};
  };
  const Block blocks[] = {block(0), block(1)};
  for (const Block& each : std::span(blocks, 1 + p.is_gated)) {
    if (tile.has_panels) {
      PanelProducts(each).run();
    } else if (kActivations.contains(each.weight.codes.dtype) && is_transposed(each.weight)) {
      with_activation(each.weight.codes.dtype,
                      [&]<class Format>(Format) { ColumnProducts<Format>(each).run(); });
    } else {
      RowProducts(each).run();
    }
  }
  finish(p, tile, blocks[0], blocks[1]);
}

// Wide blocks read x less often. Narrower ones give all threads the same number.
int block_outputs(const Params& p, int64_t tiles) {
  const int64_t threads = threads_for(p.cpu_work());
  const int64_t fewest = tiles * ceil_div<int64_t>(p.outputs, kMostBlockOutputs);
  const int64_t per_tile = round_up(fewest, threads) / tiles;
  return round_up<int64_t>(ceil_div(p.outputs, per_tile), kStripOutputs);
}

void run_pass(const Params& p, std::span<const Tile> tiles, int64_t x_vectors) {
  const auto x = std::make_unique_for_overwrite<Floats[]>(x_vectors);
  std::vector<std::pair<const Tile*, int>> parts;
  int64_t tokens = 0;
  for (const Tile& tile : tiles) {
    for (int first = 0; first < tile.tokens; first += kLanes) parts.emplace_back(&tile, first);
    tokens += tile.tokens;
  }
  parallel_for({std::ssize(parts), tokens * p.inputs / std::ssize(parts)},
               [&](int64_t begin, int64_t end) {
                 for (const auto& [tile, first] : std::span(parts).subspan(begin, end - begin)) {
                   pack_x(p, *tile, first, x.get() + tile->x_offset);
                 }
               });

  const int64_t width = block_outputs(p, tiles.size()), blocks = ceil_div(p.outputs, width);
  std::atomic<int64_t> next = 0;
  parallel_for(p.cpu_work(), [&](int64_t, int64_t) {
    for (int64_t i;
         (i = next.fetch_add(1, std::memory_order_relaxed)) < blocks * std::ssize(tiles);) {
      const Tile& tile = tiles[i / blocks];
      const int64_t output = i % blocks * width;
      multiply(p, tile, x.get() + tile.x_offset, output, std::min(p.outputs - output, width));
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const Params& p) {
  if (p.outputs == 0) return;
  std::vector<Tile> tiles = cut_into_tiles(p);
  for (auto tile = tiles.begin(); tile != tiles.end();) {
    const auto first = tile;
    int64_t x_vectors = 0;
    for (; tile != tiles.end() && x_vectors * int64_t(sizeof(Floats)) < kPassBytes; ++tile) {
      tile->x_offset = x_vectors;
      x_vectors += tile->x_vectors(p.inputs);
    }
    run_pass(p, {first, tile}, x_vectors);
  }
}

}  // namespace tvm_kernels::cpu
