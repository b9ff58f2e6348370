// The norm of aligned rows, which reads each row once, into registers.
#pragma once

#include "cuda/prologue.cuh"
#include "ops/norm/steps.cuh"

namespace tvm_kernels::cuda {

/// One thread's part of a row. It stores a vector only after all its loads there, so any output may
/// be any input.
template <class Access, int kVectors, NormFamily kFamily, bool kAdd>
class ResidentNorm {
 public:
  TK_DEVICE ResidentNorm(const NormParams& p, const RowPlan& plan)
      : p_(p),
        team_(plan, p.rows.count, p.rows.width,
              kQuant && has_row_scale(p) ? SecondRound::kMax
              : kModulated && p.centered ? SecondRound::kSum
                                         : SecondRound::kNone) {
    p.rows.at_row(team_.row(), [&](const RowIndex& at) {
      x_ = p.x[at], addend_ = p.addend[at], y_ = p.y[at], sum_out_ = p.sum_out[at];
      has_row_ahead_ = plan.rows_ahead > 0 && at.at[0] + plan.rows_ahead < p.rows.extent[0];
    });
  }

  TK_DEVICE void prefetch() const {
    if (!team_.prefetches()) return;
    prefetch_row(0);
    if (team_.row() == 0) {
      team_.each([&](int, int column) {
        const auto prefetch = [&](const Row& row) {
          if (row) prefetch_l2(row.address(column));
        };
        prefetch(p_.weight);
        if (kQuant) prefetch(p_.smooth_scale), prefetch({p_.static_scale.data});
        if (kModulated) prefetch(p_.gate), prefetch(p_.multiplier), prefetch(p_.shift);
      });
    }
#ifndef TK_COLD
    warm_up(p_);
#endif
  }

  TK_DEVICE void load(int rows_ahead) {
    Vectors addend{};
    Operand gate;
    team_.each([&](int k, int column) { h_[k] = access.template fetch<Cache::TK_LOAD>(x_, column); });
    if (kAdd) team_.each([&](int k, int column) { addend[k] = access.template fetch<Cache::TK_LOAD>(addend_, column); });
    if (kModulated && kAdd) gate.start(team_, row_of(p_.gate));
    factor_.start(team_, kModulated ? row_of(p_.multiplier) : p_.weight);
    if (kModulated) shift_.start(team_, row_of(p_.shift));
    if (kQuant) scale_ = static_scale(p_);
    if (has_row_ahead_) prefetch_row(rows_ahead);

    if constexpr (kAdd && kModulated) {
      team_.each([&](int k, int column) {
        const Floats sum = gated_sum(p_, access, hidden(k), access.widen(addend[k], addend_.dtype),
                                     [&] { return gate.get(k, column); });
        h_[k] = access.narrow(sum, p_.hidden_dtype);
      });
    } else if constexpr (kAdd) {
#pragma unroll
      for (int k = 0; k < kVectors; ++k) h_[k] = access.add(h_[k], x_.dtype, addend[k], addend_.dtype);
    }
  }

  TK_DEVICE void reduce() {
    Array<float, kVectors> parts;
    const bool centered = kModulated && p_.centered;
    if (centered) {
#pragma unroll
      for (int k = 0; k < kVectors; ++k) parts[k] = fold(hidden(k), Sum{});
      mean_ = mean_of(p_, team_.sum(parts, 0));
    }
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      parts[k] = !kModulated || team_.holds(k) ? sum_of_squares(deviation(k)) : 0;
    }
    inv_rms_ = inverse_rms(team_.sum(parts, centered), p_.inverse_width, p_.eps);
  }

  TK_DEVICE void store() {
    const Row result = kQuant ? row_of(p_.unquantized) : y_;
    Array<Floats, kVectors> z{};
    team_.each([&](int k, int column) {
      const auto factor = [&] { return factor_.get(k, column); };
      Floats v = normalize(p_, access, deviation(k), inv_rms_,
                           [&] { return kModulated ? access.load(p_.weight, column) : factor(); });
      if (kModulated) v = modulate(p_, access, v, column, factor, [&] { return shift_.get(k, column); });
      if (kQuant) z[k] = smooth(p_, access, v, column);
      if (!kQuant || p_.unquantized) access.store(result, column, v);
      if (kAdd && p_.sum_out) access.put(sum_out_, column, h_[k]);
    });
    if (!kModulated && p_.inv_rms && team_.leads()) store_float(row_of(p_.inv_rms), 0, inv_rms_);
    if constexpr (kQuant) store_quantized(z);
  }

 private:
  static constexpr bool kQuant = kFamily == NormFamily::kQuantized;
  static constexpr bool kModulated = kFamily == NormFamily::kModulated;
  using Team = ResidentTeam<Access::kSize, kVectors>;
  using Floats = typename Access::Floats;
  using Vectors = Array<Raw, kVectors>;

  // A weight or the like. With few vectors it is loaded along with the row. With more, registers
  // are better spent on rows, and L1 holds it.
  class Operand {
   public:
    TK_DEVICE void start(const Team& team, const Row& row) {
      row_ = row;
      if (is_early()) team.each([&](int k, int column) { raw_[k] = Access::fetch(row, column); });
    }
    TK_DEVICE Floats get(int k, int column) const {
      if (is_early()) return Access::widen(raw_[k], row_.dtype);
      return kModulated ? load_broadcast(Access{}, row_, column) : Access::load(row_, column);
    }

   private:
    TK_DEVICE bool is_early() const {
      return kVectors < 4 && row_.step != 0 && Access::can_fetch(row_.dtype);
    }
    Row row_;
    Vectors raw_{};
  };

  TK_DEVICE Floats hidden(int k) const { return access.widen(h_[k], p_.hidden_dtype); }
  TK_DEVICE Floats deviation(int k) const { return kModulated ? hidden(k) - mean_ : hidden(k); }

  // The rarer arrays are located late, to spare registers.
  TK_DEVICE Row row_of(const Rows& rows) const {
    return p_.rows.at_row(team_.row(), [&](const RowIndex& at) { return rows[at]; });
  }

  TK_DEVICE void prefetch_row(int ahead) const {
    team_.each([&](int, int column) {
      prefetch_l2(x_.address(column) + ahead * p_.x.stride[0]);
      if (kAdd) prefetch_l2(addend_.address(column) + ahead * p_.addend.stride[0]);
    });
  }

  TK_DEVICE void store_quantized(const Array<Floats, kVectors>& z) {
    const Row scales = row_of(p_.scale);
    if (has_row_scale(p_)) {
      const auto largest = map(z, [](const Floats& vector) { return largest_magnitude(vector); });
      scale_ = scale_for(team_.max(fold(largest, Max{})), p_.quant);
      if (team_.leads()) store_float(scales, 0, scale_);
    }
    float reciprocal = reciprocal_of(scale_);
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int column = team_.column(k);
      if (p_.group_size) reciprocal = reciprocal_of(group_scale(p_, scales, z[k], column, team_.holds(k)));
      if (team_.holds(k)) access.store_bytes(y_, column, quantize(z[k] * reciprocal, p_.quant));
    }
  }

  const NormParams& p_;
  const Team team_;
  const Access access{};
  Row x_, addend_, y_, sum_out_;
  bool has_row_ahead_;
  Vectors h_{};
  Operand factor_, shift_;
  float mean_ = 0, inv_rms_, scale_;
};

template <class Access, int kVectors, NormFamily kFamily, bool kAdd>
__global__ void __launch_bounds__(kMaxBlockThreads)
    resident_kernel(const __grid_constant__ NormParams p, const __grid_constant__ RowPlan plan) {
  ResidentNorm<Access, kVectors, kFamily, kAdd> norm(p, plan);
  norm.prefetch();
#ifdef TK_EARLY
  release_next_kernel();
  wait_for_previous_kernel();
#else
  wait_for_previous_kernel();
  release_next_kernel();
#endif
  norm.load(plan.rows_ahead);
  norm.reduce();
  norm.store();
}

using ResidentKernel = void (*)(NormParams, RowPlan);

/// Each access has a file of its own, to compile in parallel.
template <class Access>
ResidentKernel select_resident_kernel(const NormParams& p, int vectors) {
  return with_family(p, [&]<class Family, class Add>(Family, Add) {
    return vectors == 1   ? resident_kernel<Access, 1, Family::value, Add::value>
           : vectors == 2 ? resident_kernel<Access, 2, Family::value, Add::value>
                          : resident_kernel<Access, 4, Family::value, Add::value>;
  });
}

extern template ResidentKernel select_resident_kernel<Packed<float16>>(const NormParams&, int);
extern template ResidentKernel select_resident_kernel<Packed<bfloat16>>(const NormParams&, int);
extern template ResidentKernel select_resident_kernel<Mixed>(const NormParams&, int);

}  // namespace tvm_kernels::cuda
