// The norm of contiguous rows, which reads each row once, into registers. In a plain norm, rows
// that are not made of aligned vectors may come and go through shared memory.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/staged_rows.cuh"
#include "ops/norm/steps.cuh"

namespace tvm_kernels::cuda {

/// One thread's part of a row. It stores a vector only after all its loads there, so any output may
/// be any input.
template <class Access, int kVectors, NormFamily kFamily, bool kAdd>
class ResidentNorm {
 public:
  TK_DEVICE ResidentNorm(const NormParams& p, const RowPlan& plan)
      : p_(p),
        plan_(plan),
        team_(plan, p.rows.count, p.rows.width,
              {.sums = kModulated && p.centered, .max = kQuant && p.quant.has_row_scale()}),
        access(access_to<Access>(p.rows.width)),
        at_(p.rows.locate_compact(team_.row())),
        x_(activations(p.x)),
        addend_(activations(p.addend)),
        y_(activations(p.y)),
        factor_row_(kModulated ? p.multiplier[at_] : p.weight[at_]) {}

  TK_DEVICE void prefetch() const {
    if (__builtin_expect(!team_.prefetches(), 1)) return;
    if constexpr (kStaged) {
      stage(kMain).prefetch(x_);
      if (kAdd) stage(kSum).prefetch(addend_);
    } else {
      prefetch_row(0);
    }
    if (team_.row() == 0) {
      team_.each([&](int, int column) {
        const auto prefetch = [&](const Row& row) {
          if (row) prefetch_l2(row.address(column));
        };
        prefetch(p_.weight);
        if (kQuant)
          prefetch(p_.quant.smooth_scale), prefetch({p_.quant.given.data, 0, p_.quant.given.dtype});
        if (kModulated) prefetch(p_.gate), prefetch(p_.multiplier), prefetch(p_.shift);
      });
    }
  }

  TK_DEVICE void load() {
    start_inputs();
    const Operands gate = kModulated && kAdd && kVectors < 4 ? start(p_.gate[at_]) : Operands{};
    // With many vectors, these wait for the addend's registers.
    constexpr bool kHasRoom = !kAdd || kVectors < (kModulated ? 2 : 4);
    if (kHasRoom) start_operands();
    if (kQuant) given_ = load_given(p_.quant);
    const int ahead = kStaged ? 0 : plan_.rows_ahead;  // Staged rows are faster without.
    if (ahead > 0 && at_.at[0] + ahead < p_.rows.extent[0]) prefetch_row(ahead);
    if constexpr (kStaged) finish_inputs();

    if (kAdd && kModulated) {
      team_.each([&](int k, int column) {
        const Floats sum =
            hidden(k) + gated(p_, access, access.widen(addend(k), addend_.dtype), [&] {
              const Row row = p_.gate[at_];
              return (kVectors < 4 ? gate[k] : Operand(access, row, column))
                  .get(access, row, column);
            });
        h_[k] = access.narrow(sum, p_.hidden_dtype);
      });
    } else if (kAdd) {
#pragma unroll
      for (int k = 0; k < kVectors; ++k)
        h_[k] = access.add(h_[k], x_.dtype, addend(k), addend_.dtype);
    }
    if (!kHasRoom) start_operands();
  }

  TK_DEVICE void reduce() {
    Array<float, kVectors> parts;
    const bool centered = kModulated && p_.centered;
    const Width width{float(int(p_.rows.width)), p_.inverse_width};
    if (centered) {
#pragma unroll
      for (int k = 0; k < kVectors; ++k) parts[k] = fold(hidden(k), Sum{});
      mean_ = width.mean(team_.sum(parts, 0));
    }
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      parts[k] = squares_of(k);
    }
    const Moments moments{mean_, team_.sum(parts, centered)};
    // Teams that share a warp must all take part in a sum.
    const auto is_flat = [&] {
      return kModulated && p_.may_round_sum && __any_sync(kAllLanes, moments.is_flat(width));
    };
    // A jump over the rare case costs a small call 5%. With two vectors, a call costs more.
    if constexpr (kVectors == 2) {
      adopt(moments);
      if (is_flat()) adopt(recenter(team_, access, h_, p_.hidden_dtype, width, moments));
    } else {
      adopt(is_flat() ? recenter_out_of_line(team_, access, h_, p_.hidden_dtype, width, moments)
                      : moments);
    }
  }

  TK_DEVICE void store() {
    const Row result = target(kMain, kQuant ? activations(p_.unquantized) : y_),
              sum_out = target(kSum, activations(p_.sum_out)), shifts = p_.shift[at_];
    if (kStaged) team_.sync();  // The results replace the inputs.
    Array<Floats, kVectors> z{};
    team_.each([&](int k, int column) {
      if constexpr (kModulated && !kQuant && !kSame<Access, Mixed>) {
        if (p_.stepwise && has_packed_modulation(p_)) {
          const Raw n = access.narrow(deviation(k) * inv_rms_, p_.result_dtype);
          access.put(y_, column,
                     modulate_packed<Access>(
                         n, factor_[k].fetched(),
                         kShiftIsEarly ? shift_[k].fetched() : access.fetch(shifts, column)));
          if (kAdd) access.put(sum_out, column, h_[k]);
          return;
        }
      }
      const auto factor = [&] { return factor_[k].get(access, factor_row_, column); };
      const auto shift = [&] {
        return (kShiftIsEarly ? shift_[k] : Operand(access, shifts, column))
            .get(access, shifts, column);
      };
      Floats v = normalize(p_, access, deviation(k), inv_rms_, [&] {
        return kModulated ? access.load(p_.weight[at_], column) : factor();
      });
      const auto bias = [&] { return access.load(p_.bias[at_], column); };
      if (kModulated) v = modulate(p_, access, v, bias, factor, shift);
      if (kQuant) z[k] = smooth_at(p_, access, v, column);
      if (stores_floats()) access.store(result, column, v);
      if (kAdd && p_.sum_out) access.put(sum_out, column, h_[k]);
    });
    if (!kModulated && p_.inv_rms && team_.leads()) store_float(p_.inv_rms[at_], 0, inv_rms_);
    if constexpr (kQuant) store_quantized(z);
    if constexpr (kStaged) copy_results();
  }

 private:
  static constexpr bool kQuant = is_quantized(kFamily);
  static constexpr bool kModulated = is_modulated(kFamily);
  static constexpr bool kStaged = kIsStaged<Access>;
  using Team = ResidentTeam<Access::kSize, kVectors, kVectors == 4 && !kStaged>;
  using Floats = typename Access::Floats;
  using Vectors = Array<Raw, kVectors>;

  using Operands = Array<Operand<Access>, kVectors>;
  static constexpr bool kShiftIsEarly = kModulated && kVectors < 4;

  // The stages: of x and then the result, and of the addend and then the sum.
  enum Use { kMain, kSum };

  // This team's row, with a step that the compiler may know.
  TK_DEVICE Row activations(const Rows& rows) const {
    return {rows[at_].data, kStaged ? 2 : rows.step, rows.dtype};
  }
  TK_DEVICE bool stores_floats() const { return !kQuant || (!kModulated && p_.unquantized); }

  TK_DEVICE Stage<kVectors> stage(Use use) const {
    return {plan_, use, team_.block_first(), team_.block_width()};
  }
  TK_DEVICE Row target(Use use, const Row& output) const {
    return kStaged ? stage(use).in_place_of(output) : output;
  }

  TK_DEVICE void start_inputs() {
    if constexpr (kStaged) {
      x_ends_ = stage(kMain).start_copy(x_);
      if (kAdd) addend_ends_ = stage(kSum).start_copy(addend_);
      commit_copies();
    } else {
      h_ = fetch(x_);
      if (kAdd) fetched_addend_ = fetch(addend_);
    }
  }
  TK_DEVICE void finish_inputs() {
    stage(kMain).finish_copy(x_, x_ends_);
    if (kAdd) stage(kSum).finish_copy(addend_, addend_ends_);
    wait_for_copies();
    team_.sync();
    h_ = team_.map_vectors([&](int column, bool) { return stage(kMain).fetch(x_, column); });
  }
  TK_DEVICE Raw addend(int k) const {
    return kStaged ? stage(kSum).fetch(addend_, team_.column(k)) : fetched_addend_[k];
  }
  TK_DEVICE void copy_results() const {
    team_.sync();
    stage(kMain).copy_to(y_);
    if (kAdd && p_.sum_out) stage(kSum).copy_to(activations(p_.sum_out));
  }

  TK_DEVICE Vectors fetch(const Row& row) const {
    return team_.map_vectors(
        [&](int column, bool holds) { return access.fetch(row, column, holds); });
  }
  TK_DEVICE Operands start(const Row& row) const {
    return team_.map_vectors(
        [&](int column, bool holds) { return Operand(access, row, column, holds); });
  }
  TK_DEVICE void start_operands() {
    factor_ = start(factor_row_);
    if (kShiftIsEarly) shift_ = start(p_.shift[at_]);
  }

  TK_DEVICE Floats hidden(int k) const { return access.widen(h_[k], p_.hidden_dtype); }
  TK_DEVICE Floats deviation(int k) const { return kModulated ? hidden(k) - mean_ : hidden(k); }
  TK_DEVICE float squares_of(int k) const {
    if (!kModulated) return sum_of_squares(hidden(k));
    const auto about = [&](float mean) { return sum_of_squares(hidden(k) - mean); };
    // A vector outside the row is zeros. Without a branch, its deviations stay in registers, for
    // which only one vector has room.
    if (kVectors == 1) return about(team_.holds(k) ? mean_ : 0);
    return team_.holds(k) ? about(mean_) : 0;
  }

  TK_DEVICE void adopt(const Moments& moments) {
    mean_ = moments.mean;
    inv_rms_ = inverse_rms(moments.squares, p_.inverse_width, p_.eps);
  }
  TK_DEVICE static Moments recenter(Team team, Access access, Vectors h, DType dtype, Width width,
                                    Moments moments) {
    Array<float, kVectors> parts{};
    team.each(
        [&](int k, int) { parts[k] = fold(access.widen(h[k], dtype) - moments.mean, Sum{}); });
    return moments.recentered(width, team.sum(parts, 2));
  }
  template <class... Arguments>
  __device__ __noinline__ static Moments recenter_out_of_line(Arguments... arguments) {
    return recenter(arguments...);
  }

  TK_DEVICE void prefetch_row(int ahead) const {
    team_.each([&](int, int column) {
      prefetch_l2(access.address(x_, column) + ahead * p_.x.stride[0]);
      if (kAdd) prefetch_l2(access.address(addend_, column) + ahead * p_.addend.stride[0]);
    });
  }

  TK_DEVICE void store_quantized(const Array<Floats, kVectors>& z) {
    const Quantizer& q = p_.quant;
    const Row scales = q.scales[at_];
    const auto store = [&](int k, float reciprocal) {
      if (team_.holds(k))
        access.store_bytes(y_, team_.column(k), quantize(z[k] * reciprocal, q.dtype));
    };
    if (__builtin_expect(q.group_size != 0, 0)) {
#pragma unroll
      for (int k = 0; k < kVectors; ++k) {
        store(k, reciprocal_of(group_scale<Access::kSize>(
                     q, given_, scales, largest_magnitude(z[k]), team_.column(k), team_.holds(k))));
      }
      return;
    }
    float scale = given_;
    if (q.scales) {
      const auto largest = map(z, [](const Floats& vector) { return largest_magnitude(vector); });
      scale = scale_for(bounded(team_.max(fold(largest, Max{})), given_), q.dtype);
      if (team_.leads()) store_float(scales, 0, scale);
    }
#pragma unroll
    for (int k = 0; k < kVectors; ++k) store(k, reciprocal_of(scale));
  }

  const NormParams& p_;
  const RowPlan& plan_;
  const Team team_;
  const Access access;
  const CompactIndex at_;
  const Row x_, addend_, y_, factor_row_;  // The factor is the weight, or the multiplier.
  Vectors h_, fetched_addend_;
  typename Stage<kVectors>::Ends x_ends_, addend_ends_;
  Operands factor_, shift_;
  float mean_ = 0, inv_rms_, given_;
};

/// The options that most calls have, with weights and the like of dtype `operands`. A kernel that
/// is compiled for them alone has half the branches, which are much of a small call's time, and of
/// the instructions that bound a large one. `f(option, value)` is called for each.
template <class Access, class F>
TK_INLINE void each_usual_option(NormParams& p, RowPlan& plan, int vectors, NormFamily family,
                                 bool adds, DType operands, F f) {
  const auto absent = [&](auto&... rows) { (f(rows.dtype, DType::kNone), ...); };
  const auto contiguous = [&](auto&... rows) {
    ((f(rows.dtype, operands), f(rows.step, float_size(operands))), ...);
  };
  if (vectors < 4) f(plan.cluster_log2, 0);
  absent(p.inv_rms);
  if constexpr (kSame<Access, Mixed>) {
    contiguous(p.x), f(p.hidden_dtype, operands), f(p.result_dtype, operands);
    if (!is_quantized(family)) contiguous(p.y);
    if (adds) contiguous(p.addend, p.sum_out);
  } else {
    f(p.may_round_sum, false);
  }
  if (is_modulated(family)) {
    absent(p.weight, p.bias), contiguous(p.multiplier, p.shift);
    if (adds && operands == DType::kFloat32) contiguous(p.gate), f(p.product_dtype, operands);
  } else {
    contiguous(p.weight);
    f(p.weight.stride[0], 0), f(p.weight.stride[1], 0), f(p.weight.stride[2], 0);
  }
  if (!is_quantized(family)) return;
  absent(p.quant.smooth_scale, p.unquantized);
  f(p.stepwise, false), f(p.rounds_norm, false);
  if (vectors == 1) f(p.quant.group_size, 0);
}

/// Without kOperands, for any options.
template <class Access, int kVectors, NormFamily kFamily, bool kAdd, DType kOperands = DType::kNone>
__global__ void __launch_bounds__(kMaxBlockThreads)
    resident_kernel(NormParams p, RowPlan plan, bool releases_early) {
  if (!is_modulated(kFamily) && releases_early) release_next_kernel();  // It costs those 3%.
  if constexpr (kOperands != DType::kNone) {
    each_usual_option<Access>(p, plan, kVectors, kFamily, kAdd, kOperands,
                              [](auto& option, auto value) { option = value; });
  }
  ResidentNorm<Access, kVectors, kFamily, kAdd> norm(p, plan);
  norm.prefetch();
  wait_for_previous_kernel();
  release_next_kernel();
  norm.load();
  norm.reduce();
  norm.store();
}

template <class Access>
bool is_usual(NormParams p, RowPlan plan, DType operands) {
  bool usual = true;
  each_usual_option<Access>(p, plan, plan.vectors, p.family, bool(p.addend), operands,
                            [&](auto option, auto value) { usual &= option == value; });
  return usual;
}

struct ResidentKernel {
  void (*function)(NormParams, RowPlan, bool);
  DType operands;  ///< If it is for the usual options.
};

template <DType kDType>
using Operands = std::integral_constant<DType, kDType>;

/// Each access has a file of its own, to compile in parallel.
template <class Access>
ResidentKernel select_resident_kernel(const NormParams& p, const RowPlan& plan) {
  return with_family(p, [&]<class Family, class Add>(Family, Add) {
    const auto with_vectors = [&]<int kVectors>() -> ResidentKernel {
      const auto kernel = []<DType kOperands>(Operands<kOperands>) -> ResidentKernel {
        return {resident_kernel<Access, kVectors, Family::value, Add::value, kOperands>, kOperands};
      };
      if constexpr (!kSame<Access, Mixed>) {
        if (is_usual<Access>(p, plan, Access::kDType)) return kernel(Operands<Access::kDType>{});
      }
      if constexpr (kVectors > 1) {
        if (is_usual<Access>(p, plan, DType::kFloat32)) return kernel(Operands<DType::kFloat32>{});
      }
      return kernel(Operands<DType::kNone>{});
    };
    if constexpr (Family::value != NormFamily::kModulatedQuantized) {
      if (plan.vectors == 1) return with_vectors.template operator()<1>();
    }
    if (plan.vectors == 4) return with_vectors.template operator()<4>();
    return with_vectors.template operator()<2>();
  });
}

/// Four spread the long set-up further, where the registers allow them.
constexpr int staged_vectors(bool adds) { return adds ? 2 : 4; }

/// For a plain norm with the usual options.
template <class Aligned>
ResidentKernel select_staged_kernel(bool adds) {
  constexpr NormFamily kPlain = NormFamily::kPlain;
  constexpr DType kDType = Aligned::kDType;
  return {adds ? resident_kernel<Staged<Aligned>, staged_vectors(true), kPlain, true, kDType>
               : resident_kernel<Staged<Aligned>, staged_vectors(false), kPlain, false, kDType>,
          kDType};
}

extern template ResidentKernel select_resident_kernel<Packed<float16>>(const NormParams&,
                                                                       const RowPlan&);
extern template ResidentKernel select_resident_kernel<Packed<bfloat16>>(const NormParams&,
                                                                        const RowPlan&);
extern template ResidentKernel select_resident_kernel<Mixed>(const NormParams&, const RowPlan&);
extern template ResidentKernel select_staged_kernel<Packed<float16>>(bool);
extern template ResidentKernel select_staged_kernel<Packed<bfloat16>>(bool);

}  // namespace tvm_kernels::cuda
