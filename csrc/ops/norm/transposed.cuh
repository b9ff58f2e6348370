// The norm of rows that lie side by side, as a channels-first array's pixels do. A thread holds one
// vector of each of four neighbouring rows, and a block holds whole rows, so each is read once. All
// stores follow the block's barriers, so the output may be the input.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/part_sums.cuh"
#include "ops/norm/steps.cuh"

namespace tvm_kernels::cuda {

/// Neighbouring threads hold neighbouring rows. Shared memory holds the rows' PartSums, and then
/// their sums.
struct TransposedPlan {
  static constexpr int kRows = 4;  ///< Per thread.
  static constexpr int kMaxThreads = 512;

  int beside_log2;  ///< Of the threads that hold the same vector of different rows.
  int vectors;      ///< Of a row.
  int sum_lanes;
  bool transposes_output;  ///< Its rows lie side by side too.
  int prefetching_blocks;
  int rows_ahead;
};

template <bool kModulated>
class TransposedNorm {
 public:
  TK_DEVICE TransposedNorm(const NormParams& p, const TransposedPlan& plan)
      : p_(p), plan_(plan), access_{{p.rows.width}}, column_(vector() * kSize) {
    const int row = ((blockIdx.x << plan.beside_log2) + beside()) * kRows;
    at_ = p.rows.locate_compact(row);
    held_ = row < int(p.rows.count) ? int(p.rows.width) - column_ : 0;
  }

  TK_DEVICE void prefetch(int ahead) const {
    const char* x = p_.x[at_].address(column_) + ahead * p_.x.stride[0];
    each_column([&](int i) { prefetch_l2(x + i * p_.x.step); });
  }

  TK_DEVICE void load() {
    with_float_type(p_.x.dtype, [&]<class T>(Tag<T>) {
      const char* x = p_.x[at_].address(column_);
      Array<Array<uint32, kRows * sizeof(T) / 4>, kSize> raw{};
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        load_if(i < held_, raw[i], reinterpret_cast<const uint32*>(x + i * p_.x.step));
      const int ahead = plan_.rows_ahead;
      if (ahead > 0 && at_.at[0] + ahead < p_.rows.extent[0]) prefetch(ahead);
      v_ = swap_axes(cast<float>(bit_cast<Array<Array<T, kRows>, kSize>>(raw)));
    });
  }

  TK_DEVICE void reduce() {
    const Width width{float(int(p_.rows.width)), p_.inverse_width};
    const auto total = [](const Floats& v) { return fold(v, Sum{}); };
    if (kModulated && p_.centered) {
      const PerRow totals = sum(map(v_, total));
      each_row([&](int r) { moments_[r].mean = width.mean(totals[r]); });
    }
    const PerRow squares =
        sum(map(deviations(), [](const Floats& v) { return sum_of_squares(v); }));
    bool has_flat_row = false;
    each_row([&](int r) {
      moments_[r].squares = squares[r];
      has_flat_row |= p_.may_round_sum && moments_[r].is_flat(width);
    });
    if (!kModulated || !p_.centered || !__syncthreads_or(has_flat_row)) return;
    const PerRow errors = sum(map(deviations(), total));
    each_row([&](int r) { moments_[r] = moments_[r].recentered(width, errors[r]); });
  }

  TK_DEVICE void normalize_rows() {
    if (held_ <= 0) return;
    const auto operand = [&](const Row& row) {
      return [values = row ? access_.load(row, column_) : Floats{}] { return values; };
    };
    const auto weight = operand(p_.weight[at_]);
    each_row([&](int r) {
      const float inv_rms = inverse_rms(moments_[r].squares, p_.inverse_width, p_.eps);
      v_[r] = normalize(p_, access_, deviation(r), inv_rms, weight);
    });
    if (!kModulated) return;
    const auto bias = operand(p_.bias[at_]), multiplier = operand(p_.multiplier[at_]),
               shift = operand(p_.shift[at_]);
    each_row([&](int r) { v_[r] = modulate(p_, access_, v_[r], bias, multiplier, shift); });
  }

  TK_DEVICE void store() const {
    with_float_type(p_.y.dtype, [&]<class T>(Tag<T>) {
      char* y = p_.y[at_].address(column_);
      if (plan_.transposes_output) {
        const auto columns = cast<T>(swap_axes(v_));
        each_column(
            [&](int i) { device::store(reinterpret_cast<T*>(y + i * p_.y.step), columns[i]); });
      } else if (held_ > 0) {
        each_row([&](int r) {
          device::store(reinterpret_cast<T*>(y + r * p_.y.stride[0]), cast<T>(v_[r]));
        });
      }
    });
  }

 private:
  static constexpr int kSize = Strided::kSize, kRows = TransposedPlan::kRows;
  using Floats = Strided::Floats;
  using PerRow = Array<float, kRows>;

  TK_DEVICE int beside() const { return threadIdx.x & ((1 << plan_.beside_log2) - 1); }
  TK_DEVICE int vector() const { return threadIdx.x >> plan_.beside_log2; }

  template <class F>
  TK_DEVICE void each_column(F f) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < held_) f(i);
    }
  }

  template <class F>
  TK_DEVICE static void each_row(F f) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) f(r);
  }

  TK_DEVICE Floats deviation(int r) const { return kModulated ? v_[r] - moments_[r].mean : v_[r]; }
  TK_DEVICE Array<Floats, kRows> deviations() const {
    Array<Floats, kRows> result = v_;
    if (kModulated) each_row([&](int r) { result[r] = access_.within_row(deviation(r), column_); });
    return result;
  }

  TK_DEVICE PerRow sum(const PerRow& partial) const {
    extern __shared__ Raw shared_vectors[];
    const int rows = kRows << plan_.beside_log2;
    float* parts = reinterpret_cast<float*>(shared_vectors);
    float* sums = parts + rows * PartSums<kSize>::floats(plan_.vectors);
    const auto row = [&](int r) { return (r << plan_.beside_log2) + beside(); };
    if (vector() < plan_.vectors)
      PartSums<kSize>(parts, plan_.vectors, row(0)).set(vector(), partial, 1 << plan_.beside_log2);
    sum_rows<kSize>(parts, plan_.vectors, rows, plan_.sum_lanes, sums);
    PerRow result;
    each_row([&](int r) { result[r] = sums[row(r)]; });
    return result;
  }

  const NormParams& p_;
  const TransposedPlan& plan_;
  const StridedCalls access_;
  const int column_;
  int held_;  // The columns from this thread's first on, or none past the last row.
  CompactIndex at_;
  Array<Floats, kRows> v_;
  Moments moments_[kRows];
};

template <bool kModulated>
__global__ void __launch_bounds__(TransposedPlan::kMaxThreads, kModulated ? 1 : 2)
    transposed_kernel(const __grid_constant__ NormParams p,
                      const __grid_constant__ TransposedPlan plan) {
  TransposedNorm<kModulated> norm(p, plan);
  if (blockIdx.x < plan.prefetching_blocks) norm.prefetch(0);
  wait_for_previous_kernel();
  release_next_kernel();
  norm.load();
  norm.reduce();
  norm.normalize_rows();
  norm.store();
}

}  // namespace tvm_kernels::cuda
