// The norm of contiguous rows with any options, dtypes and alignment. A block walks over many rows,
// and copies the next into shared memory while it works on these. It converts the weights and the
// like only when they change, and a thread's run is so long that no option needs a kernel of its
// own. A row is read whole before any of it is written, so any output may be any input.
#include <tvm_kernels/device/dependency.cuh>

#include "ops/norm/steps.cuh"
#include "ops/norm/streaming.h"
#include "ops/norm/streaming_plan.cuh"

namespace tvm_kernels::cuda {
namespace {

/// What steps.cuh needs of an access.
struct RunAccess {
  using Floats = Run;
  TK_DEVICE static Run round(const Run& values, DType dtype) {
    return Strided::round(values, dtype);
  }
};

template <bool kAdd, bool kWide>
class StreamingNorm {
 public:
  TK_DEVICE StreamingNorm(const NormParams& p, const StreamingPlan& plan)
      : p_(p), plan_(plan), team_(plan.team) {
    const int cluster = blockIdx.x >> plan.team.cluster_log2;
    const auto first_row = [&](int i) {
      return (i * plan.tiles + min(i, plan.extra_tiles)) * plan.team.teams;
    };
    end_ = min(first_row(cluster + 1), int(p.rows.count));
    find_tile(first_row(cluster));
  }

  TK_DEVICE void prefetch() const {
    if (!is_live()) return;
    buffer(plan_.x).prefetch(at());
    if (kAdd) buffer(plan_.addend).prefetch(at());
    each_operand([&](const StreamedRows& rows) {
      if (loads_operands() && rows.step != 0) buffer(rows).prefetch(at());
    });
  }

  TK_DEVICE void run() {
    const float given = load_given(p_.quant);
    for (bool needs_operands = true; first_ < end_;) {
      if (needs_operands) load_operands(), start_inputs();
      const Tile tile{at(), is_live()};
      Run v = take_inputs();
      float sum = team_.reduce(p_.centered ? fold(v, Sum{}) : sum_of_squares(v), Sum{});

      needs_operands = !plan_.shares_operands || stop_ == period_end_;
      find_tile(stop_);
      needs_operands ? prefetch() : start_inputs();
      if (kAdd && plan_.sum_out) copy_out(plan_.sum_out, tile);

      if (p_.centered) {
        sum = center(v, sum);
      } else if (kAdd) {
        __syncthreads();  // The sum has left the outputs' buffer.
      }
      const float inv_rms = inverse_rms(sum, p_.inverse_width, p_.eps);
      if (p_.inv_rms) store_statistic(plan_.inv_rms, tile, inv_rms);
      v *= inv_rms;
      if (isinf(inv_rms)) v = within_row(v);  // Else the zeros past the row stay so.
      take_steps(v);
      store(v, given, tile);
    }
  }

 private:
  struct Tile {
    int index;     // Of this team's row,
    bool is_live;  // if it has one.
  };

  TK_DEVICE void find_tile(int first) {
    first_ = first;
    period_end_ = (plan_.period.divide(first) + 1) * plan_.period.value;
    stop_ = min(first + plan_.team.teams, min(period_end_, end_));
  }
  TK_DEVICE bool is_live() const { return team_.is_member && first_ + team_.team < stop_; }
  TK_DEVICE int at() const { return first_ + team_.team; }

  // The columns from this thread's first on.
  TK_DEVICE int held() const { return int(p_.rows.width) - team_.column(); }
  TK_DEVICE Run within_row(Run values) const {
    const int count = held();
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = i < count ? values[i] : 0;
    return values;
  }

  TK_DEVICE RowBuffer buffer(const StreamedRows& rows) const {
    const int width = p_.rows.width;
    return {rows, p_.rows, team_,
            kWide ? min(max(width - team_.block_column, 0), team_.threads * kRun) : width};
  }
  TK_DEVICE Run operand(int i) const { return buffer(plan_.operands[i]).template get<Run>(); }
  TK_DEVICE bool loads_operands() const {
    return is_live() && (team_.team == 0 || !plan_.shares_operands);
  }
  template <class F>
  TK_DEVICE void each_operand(F f) const {
#pragma unroll 1
    for (int i = 0; i < plan_.operand_count; ++i) f(plan_.operands[i]);
  }

  // Each is copied as it is, and then becomes floats in the same buffer.
  TK_DEVICE void load_operands() const {
    each_operand([&](const StreamedRows& rows) {
      if (loads_operands() && rows.step != 0) buffer(rows).start_copy(at());
    });
    commit_copies();
    wait_for_copies();
    __syncthreads();
    each_operand([&](const StreamedOperand& rows) {
      Run values;
      if (loads_operands()) {
        values = rows.step == 0 ? filled<Run>(load_float(rows.at(p_.rows, at()).data, rows.dtype))
                                : buffer(rows).read(buffer(rows).skew(at()));
        values = RunAccess::round(values + rows.offset_value, rows.own_rounding);
        if (held() < kRun) values = within_row(values);
      }
      __syncthreads();
      if (loads_operands()) buffer(rows).put(values);
    });
  }

  TK_DEVICE void start_inputs() {
    if (is_live()) {
      x_skew_ = buffer(plan_.x).start_copy(at());
      if (kAdd) addend_skew_ = buffer(plan_.addend).start_copy(at());
    }
    commit_copies();
  }

  TK_DEVICE Run take_inputs() const {
    wait_for_copies();
    if (is_live()) {
      buffer(plan_.x).clear_end(x_skew_, plan_.team.threads);
      if (kAdd) buffer(plan_.addend).clear_end(addend_skew_, plan_.team.threads);
    }
    __syncthreads();
    if (!kAdd) return buffer(plan_.x).read(x_skew_);
    Run sum = buffer(plan_.addend).read(addend_skew_);
    if (p_.gate) sum = gated(p_, RunAccess{}, sum, [&] { return operand(0); });
    sum = buffer(plan_.x).read(x_skew_) + sum;
    with_float_type(p_.hidden_dtype, [&]<class T>(Tag<T>) {
      const auto rounded = cast<T>(sum);
      if (plan_.sum_out && team_.is_member) buffer(plan_.sum_out).put(rounded);
      sum = cast<float>(rounded);
    });
    return sum;
  }

  // With zeros past the row. A product masks them at twice the rate of a select.
  TK_DEVICE Run deviations(Run h, float mean) const {
    // The shuffle changes nothing, but the compiler would else keep the mask in 32 registers.
    const float count = __shfl_sync(kAllLanes, held(), threadIdx.x);
#pragma unroll
    for (int i = 0; i < kRun; ++i) h[i] = fmaf(-mean, __saturatef(count - i), h[i]);
    return h;
  }

  // Takes the mean from `v`, and returns the sum of squares.
  TK_DEVICE float center(Run& v, float sum) {
    const Width width{float(int(p_.rows.width)), p_.inverse_width};
    Moments moments{width.mean(sum)};
    if (p_.may_round_sum) {
      moments.squares = team_.reduce(sum_of_squares(deviations(v, moments.mean)), Sum{});
      // The vote tells the compiler that a warp stays together.
      if (__any_sync(kAllLanes, __syncthreads_or(moments.is_flat(width)))) {
        const float error = team_.reduce(fold(deviations(v, moments.mean), Sum{}), Sum{});
        moments = moments.recentered(width, error);
      }
    }
    v = p_.rows.width % kRun == 0 ? v - (held() > 0 ? moments.mean : 0)
                                  : deviations(v, moments.mean);
    return p_.may_round_sum ? moments.squares : team_.reduce(sum_of_squares(v), Sum{});
  }

  TK_DEVICE void take_steps(Run& v) const {
#pragma unroll 1
    for (int i = plan_.first_step; i < plan_.end_step; ++i) {
      v = RunAccess::round(v, plan_.operands[i].rounding);
      if (plan_.operands[i].adds) {
        v += operand(i);
      } else {
        v *= operand(i);
      }
    }
  }

  TK_DEVICE void store(Run& v, float given, const Tile& tile) {
    if (is_quantized(p_.family)) {
      if (plan_.unquantized) put(plan_.unquantized, v);
      v = smooth(p_, RunAccess{}, v, [&] { return operand(plan_.end_step); });
      const auto bytes = quantize(v * reciprocal_of(find_scale(v, given, tile)), p_.quant.dtype);
      if (team_.is_member) buffer(plan_.y).put(bytes);
    } else {
      put(plan_.y, v);
    }
    __syncthreads();
    copy_out(plan_.y, tile);
    if (plan_.unquantized) copy_out(plan_.unquantized, tile);
  }

  TK_DEVICE float find_scale(const Run& z, float given, const Tile& tile) {
    const Quantizer& q = p_.quant;
    if (!q.scales) return given;
    const float largest = largest_magnitude(z);
    if (q.group_size) {
      return group_scale<kRun>(q, given, plan_.scales.at(p_.rows, tile.index), largest,
                               team_.column(), tile.is_live && held() > 0);
    }
    const float scale = scale_for(bounded(team_.reduce(largest, Max{}), given), q.dtype);
    store_statistic(plan_.scales, tile, scale);
    return scale;
  }

  TK_DEVICE void put(const StreamedRows& rows, const Run& v) const {
    if (team_.is_member)
      with_float_type(rows.dtype, [&]<class T>(Tag<T>) { buffer(rows).put(cast<T>(v)); });
  }
  TK_DEVICE void copy_out(const StreamedRows& rows, const Tile& tile) const {
    if (tile.is_live) buffer(rows).copy_to(tile.index);
  }
  TK_DEVICE void store_statistic(const StreamedRows& rows, const Tile& tile, float value) const {
    if (tile.is_live && team_.column() == 0) store_float(rows.at(p_.rows, tile.index), 0, value);
  }

  const NormParams& p_;
  const StreamingPlan& plan_;
  RunTeam<kWide> team_;
  int first_, stop_;  // The rows of the next tile.
  int period_end_, end_;
  uint32 x_skew_ = 0, addend_skew_ = 0;
};

template <bool kAdd, bool kWide>
__global__ void __maxnreg__(StreamingPlan::registers(kAdd))
    streaming_kernel(const __grid_constant__ NormParams p,
                     const __grid_constant__ StreamingPlan plan) {
  extern __shared__ Raw shared_vectors[];
  for (int i = threadIdx.x; i < plan.cleared_bytes / kChunk; i += blockDim.x)
    shared_vectors[i] = {};
  __syncthreads();
  StreamingNorm<kAdd, kWide> norm(p, plan);
  norm.prefetch();
  wait_for_previous_kernel();
  release_next_kernel();
  norm.run();
}

}  // namespace

bool try_streaming(const NormParams& p, const Launcher& launcher) {
  const auto plan = StreamingPlan::of(p, launcher.device());
  if (!plan) return false;
  const RunTeamPlan& team = plan->team;
  const auto kernel =
      team.is_wide() ? (p.addend ? streaming_kernel<true, true> : streaming_kernel<false, true>)
                     : (p.addend ? streaming_kernel<true, false> : streaming_kernel<false, false>);
  const auto variant = [&] {
    return concat("streaming<", p.addend ? "add, " : "", team.is_wide() ? "wide>" : "narrow>");
  };
  launcher.launch(kernel,
                  {.blocks = plan->clusters << team.cluster_log2,
                   .threads_x = team.block_threads(),
                   .cluster = 1 << team.cluster_log2,
                   .shared_bytes = plan->shared_bytes},
                  variant, p, *plan);
  return true;
}

}  // namespace tvm_kernels::cuda
