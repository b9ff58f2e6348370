// The results of a narrow tile. Its sums pass through a board in shared memory, which transposes
// them, brings gate and up together, and joins the sums of those who divided the steps. Memory
// idles meanwhile, so all that can be is done before the products.
#pragma once

#include "matmul/hopper_factors.cuh"

namespace tvm_kernels::cuda {

template <class Shape>
class BoardResults {
 public:
  /// By token, each warpgroup's slab of sums. The padding is against bank conflicts.
  using Shared = float[Shape::kTokens][64 * Shape::kWarpgroups + 4];
  struct alignas(16) Factors {
    float scales[2][64], biases[2][64], x_scales[Shape::kTokens];
    char* rows[Shape::kTokens];
  };

  /// With a split, one thread calls it before the cluster's barrier. Blocks own tokens in turns.
  TK_DEVICE static void open(const Tiling& tiling, int tokens) {
    const int split = 1 << tiling.split_log2;
    const int own_tokens = tokens + split - 1 - cluster_rank() >> tiling.split_log2;
    mailbox().open(own_tokens * (split - 1) * 2 * tiling.half_rows * 4);
  }

  TK_DEVICE BoardResults(const MatmulParams& p, const HopperPlan& plan, const Work& work, int,
                         int round)
      : p_(p),
        plan_(plan),
        tiling_(plan.tiling),
        work_(work),
        is_first_(round == 0),
        factors_(in_shared<Factors[2]>(plan.layout.factors_at)[round % 2]) {
    if (thread() < 128) {
      if (plan.has_factors)
        output_ = OutputFactors::of(p, plan, work, thread() / 64, thread() % 64);
    } else if (own_token() < work.tokens) {
      token_ = {x_scale_of(p, work, own_token()), y_row(p, work, own_token())};
    }
    // Only before its first stage has a warp the time to wait for those loads.
    if (is_first_) share_factors();
    __syncwarp();
  }

  TK_DEVICE void write(Array<Tile<1, Shape::kTokens / 8>, 1>& sums, int warp_column) const {
    if (!is_first_) share_factors();
    sync_consumers();
    Shared& board = in_shared<Shared>(plan_.layout.results_at);
    sums[0].each([&](float sum, int i, int j) {
      board[j / 2 * 8 + Shape::token_of(sums[0].column(j % 2))][warp_column + sums[0].row(i)] =
          value_of<Shape>(sum);
    });
    sync_consumers();
    // A thread takes four rows of each half, of every so many tokens.
    const int row = 4 * thread() & tiling_.half_pitch - 1, shift = tiling_.is_folded ? 3 : 4;
    Tokens tokens{row < tiling_.half_rows ? thread() >> shift : Shape::kTokens, kThreads >> shift,
                  shared_address(board[thread() >> shift] + row),
                  int(sizeof(board[0])) * (kThreads >> shift), plan_.ways};
    if (tiling_.split_log2 > 0) tokens = exchange(tokens, row);
    finish(tokens, row);
    __syncwarp();
  }

  TK_DEVICE static void end() {}

 private:
  using Floats = Array<float, 4>;
  using Halves = Array<Floats, 2>;
  static constexpr int kThreads = Shape::kWarpgroups * kWarpgroupSize;
  /// So many tokens are under way together.
  static constexpr int kBatch = Shape::kTokens == 128 ? 4 : 1;

  /// A thread's tokens, and where their sums lie: in `parts` that follow each other.
  struct Tokens {
    int first, step;
    uint32 address;
    int stride, parts;

    TK_DEVICE void advance() { first += kBatch * step, address += kBatch * stride; }
  };

  TK_DEVICE static int thread() { return threadIdx.x - kWarpgroupSize; }
  TK_DEVICE static int own_token() { return thread() - 128; }
  TK_DEVICE static void sync_consumers() { sync_warps(1, kThreads / kWarpSize); }
  TK_DEVICE static Mailbox& mailbox() { return in_shared<HopperBarriers>(0).mailbox; }

  TK_DEVICE void share_factors() const {
    if (const int half = thread() / 64, row = thread() % 64; half < 2) {
      const Array<float, 2> own =
          plan_.has_factors ? output_.widened(p_, plan_, half) : Array<float, 2>{{1, 0}};
      factors_.scales[half][row] = own[0], factors_.biases[half][row] = own[1];
    } else if (own_token() < work_.tokens) {
      factors_.x_scales[own_token()] = token_.x_scale;
      factors_.rows[own_token()] = p_.y.address(0, token_.y_row, 0);
    }
    __syncwarp();
  }

  TK_DEVICE static Halves halves_at(uint32 address, int pitch) {
    return {{load_shared<float, 4>(address), load_shared<float, 4>(address + 4 * pitch)}};
  }

  /// Past the last token, the first is repeated.
  TK_DEVICE Array<Halves, kBatch> sums_of(const Tokens& tokens) const {
    const int pitch = tiling_.half_pitch;
    Array<uint32, kBatch> addresses;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      addresses[i] = tokens.address + (has(tokens, i) ? i * tokens.stride : 0);
    const auto part = [&](int i) {
      return map(addresses,
                 [&](uint32 address) { return halves_at(address + 8 * pitch * i, pitch); });
    };
    auto sums = part(0);
#pragma unroll 1
    for (int i = 1; i < tokens.parts; ++i) sums += part(i);
    return sums;
  }
  TK_DEVICE bool has(const Tokens& tokens, int i) const {
    return i == 0 || tokens.first + i * tokens.step < work_.tokens;
  }

  /// Sends each token's sums to its owner. Returns this block's own.
  TK_DEVICE Tokens exchange(Tokens tokens, int row) const {
    const int split = 1 << tiling_.split_log2, rank = cluster_rank(),
              width = 2 * tiling_.half_pitch;
    float* inbox = &in_shared<float>(plan_.layout.inbox_at) + row;
    const Tokens own{tokens.first * split + rank, tokens.step * split,
                     shared_address(inbox + tokens.first * split * width),
                     4 * tokens.step * split * width, split};
    const int owner = tokens.first & split - 1;
    // No sooner: under racecheck this lasts until the producers, who never wait, have ended.
    cluster_wait();
#pragma unroll 1
    for (; tokens.first < work_.tokens; tokens.advance()) {
      const auto sums = sums_of(tokens);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!has(tokens, i)) continue;
        float* target = inbox + (tokens.first + i * tokens.step - owner + rank) * width;
#pragma unroll
        for (int half = 0; half < 2; ++half, target += tiling_.half_pitch)
          owner == rank ? store_shared(shared_address(target), sums[i][half])
                        : mailbox().send(owner, target, sums[i][half]);
      }
    }
    __syncwarp();
    sync_consumers();
    mailbox().wait();
    return own;
  }

  TK_DEVICE void finish(Tokens tokens, int row) const {
    const Halves scales = halves_at(shared_address(factors_.scales[0] + row), 64);
    const Halves biases = halves_at(shared_address(factors_.biases[0] + row), 64);
    const int first = work_.first_output + row, second = work_.output(p_, tiling_, 1, row);
    const bool is_whole = plan_.y_is_aligned && second + 4 <= int(p_.outputs);
#pragma unroll 1
    for (; tokens.first < work_.tokens; tokens.advance()) {
      const auto sums = sums_of(tokens);
      Array<Array<Floats, kBatch>, 2> values;
      Array<char*, kBatch> rows;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = tokens.first + (has(tokens, i) ? i * tokens.step : 0);
        const Halves both = sums[i] * scales * factors_.x_scales[token] + biases;
        values[0][i] = both[0], values[1][i] = both[1], rows[i] = factors_.rows[token];
      }
      if (p_.is_gated) {
        using Flat = Array<float, 4 * kBatch>;
        values[0] = bit_cast<Array<Floats, kBatch>>(
            gated(p_.activation, bit_cast<Flat>(values[0]), bit_cast<Flat>(values[1])));
      }
      with_float_type(p_.y.dtype, [&]<class Y>(Tag<Y>) {
        if (!is_whole) {
          put_each<Y>(rows, first, values[0]);
          if (!p_.is_gated) put_each<Y>(rows, second, values[1]);
          return;
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const auto narrow = cast<Y>(Halves{{values[0][i], values[1][i]}});
          if (has(tokens, i)) store(reinterpret_cast<Y*>(rows[i]) + first, narrow[0]);
          if (has(tokens, i) && !p_.is_gated)
            store(reinterpret_cast<Y*>(rows[i]) + second, narrow[1]);
        }
      });
    }
  }

  template <class Y>
  TK_DEVICE void put_each(const Array<char*, kBatch>& rows, int output,
                          Array<Floats, kBatch> values) const {
#pragma unroll 1
    for (const int end = min(output + 4, int(p_.outputs)); output < end; ++output) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        *reinterpret_cast<Y*>(rows[i] + output * p_.y.step) = cast<Y>(values[i][0]);
        values[i] = {{values[i][1], values[i][2], values[i][3]}};
      }
    }
  }

  const MatmulParams& p_;
  const HopperPlan& plan_;
  const Tiling& tiling_;
  const Work& work_;
  const bool is_first_;
  Factors& factors_;
  union {
    OutputFactors output_;
    struct {
      float x_scale;
      int y_row;
    } token_;
  };
};

}  // namespace tvm_kernels::cuda
