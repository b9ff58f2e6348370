// Each pass reads the row again, from cache. Only the last one writes, so any output may be any
// input. The exception is a stored sum, which the first pass can write for the others to read.
#include "cpu/pairs.h"
#include "cpu/quantize.h"
#include "cpu/row_sum.h"
#include "ops/norm/params.h"

namespace tvm_kernels::cpu {
namespace {

TK_INLINE bool is_any_of(const Row& row, const auto&... others) {
  return ((row.data == others.data) || ...);
}

// Holds copies of what the loops read: through a reference, every store could have changed them.
template <class Access, NormFamily kFamily, bool kAdd>
class RowNorm {
 public:
  TK_INLINE RowNorm(const NormParams& p, const RowIndex& at, const RowIndex& next, bool streams)
      : x_(p.x[at]),
        addend_(p.addend[at]),
        next_x_(p.x[next]),
        next_addend_(p.addend[next]),
        gate_(p.gate[at]),
        weight_(p.weight[at]),
        bias_(p.bias[at]),
        multiplier_(p.multiplier[at]),
        shift_(p.shift[at]),
        smooth_scale_(p.quant.smooth_scale),
        result_(kQuant ? p.unquantized[at] : p.y[at]),
        sum_out_(p.sum_out[at]),
        width_(p.rows.width),
        weight_offset_(p.weight_offset),
        multiplier_offset_(p.multiplier_offset),
        rounds_norm_(p.rounds_norm),
        stepwise_(p.stepwise),
        streams_(streams),
        stores_sum_first_(sum_out_ &&
                          !is_any_of(sum_out_, weight_, bias_, multiplier_, shift_, smooth_scale_)),
        product_dtype_(p.product_dtype),
        hidden_dtype_(p.hidden_dtype),
        result_dtype_(p.result_dtype) {
    const auto first_pass = [&](auto access, int64_t column) {
      const Floats h = computed_hidden(access, column);
      if (kAdd && stores_sum_first_) access.store_exact(sum_out_, column, h);
      return h;
    };
    if (kModulated && p.centered) {
      const auto add = [&](auto access, int64_t column, Floats sums) {
        return sums + access.within_row(first_pass(access, column));
      };
      mean_ = row_sum(Access{}, width_, add) / width_;
      const auto deviations = [&](auto access, int64_t column) {
        return deviation(access, hidden(access, column));
      };
      // Where a row hardly varies, the rounding of its sum is much of every deviation. Their own
      // sum is nearly exact, and corrects the mean.
      for (bool is_corrected = false;; is_corrected = true) {
        const float variance = mean_square(Access{}, width_, deviations);
        inv_rms_ = 1 / std::sqrt(variance + p.eps);
        if (is_corrected || !(std::abs(mean_) > kMostDeviationsInMean * std::sqrt(variance))) break;
        mean_ += row_sum(Access{}, width_,
                         [&](auto access, int64_t column, Floats sums) {
                           return sums + deviations(access, column);
                         }) /
                 width_;
      }
    } else {
      inv_rms_ = inverse_rms(Access{}, width_, p.eps, first_pass);
    }
  }

  float inv_rms() const { return inv_rms_; }

  TK_INLINE void store() const {
    const bool are_alike = all_have(result_dtype_, gate_, weight_, bias_, multiplier_, shift_);
    each_pair_or_vector(Access{}, are_alike, 0, width_, [&](auto access, int64_t column) {
      const auto [h, v] = compute(access, column);
      store_results(access, column, h, v);
    });
  }

  /// For a RowQuantizer.
  TK_INLINE Floats fill(int64_t begin, int64_t end, float* values, bool is_last) const {
    Floats largest{};
    each_vector(Access{}, begin, end, [&](auto access, int64_t column) {
      const auto [h, v] = compute(access, column);
      const Floats z = access.within_row(smoothed(access, column, v));
      write(values + (column - begin), z);
      largest = larger_magnitude(largest, magnitude(z));
      if (is_last) store_results(access, column, h, v);
    });
    return largest;
  }

 private:
  static constexpr bool kQuant = is_quantized(kFamily);
  static constexpr bool kModulated = is_modulated(kFamily);
  static constexpr float kMostDeviationsInMean = 8;  // Beyond it, a row takes two more passes.

  TK_INLINE auto hidden(auto access, int64_t column) const {
    return kAdd && stores_sum_first_ ? access.load(sum_out_, column)
                                     : computed_hidden(access, column);
  }

  TK_INLINE auto computed_hidden(auto access, int64_t column) const {
    const auto x = access.load(x_, column);
    if (!kAdd) return x;
    auto addend = access.load(addend_, column);
    if (kModulated && gate_) {
      addend = addend * access.load_parameter(gate_, column);
      if (product_dtype_ != DType::kFloat32) addend = access.round(addend, product_dtype_);
    }
    return access.round(x + addend, hidden_dtype_);
  }

  TK_INLINE auto deviation(auto access, auto h) const {
    return kModulated ? access.within_row(h - mean_) : h;
  }

  TK_INLINE auto normalized(auto access, int64_t column, auto h) const {
    auto v = deviation(access, h) * inv_rms_;
    if (rounds_norm_) v = access.round(v, result_dtype_);
    return weight_ ? v * (access.load_parameter(weight_, column) + weight_offset_) : v;
  }

  TK_INLINE auto modulated(auto access, int64_t column, auto v) const {
    if (bias_)
      v = (rounds_norm_ ? access.round(v, result_dtype_) : v) +
          access.load_parameter(bias_, column);
    if (stepwise_) v = access.round(v, result_dtype_);
    if (multiplier_) {
      const auto factor = access.load_parameter(multiplier_, column) + multiplier_offset_;
      v = stepwise_ && multiplier_.dtype != DType::kFloat32
              ? access.round(v * access.round_parameter(factor, multiplier_.dtype),
                             wider(result_dtype_, multiplier_.dtype))
              : v * factor;
    }
    return shift_ ? v + access.load_parameter(shift_, column) : v;
  }

  TK_INLINE Floats smoothed(auto access, int64_t column, Floats v) const {
    if (stepwise_) v = access.round(v, result_dtype_);
    return smooth_scale_ ? v * access.load_as(Float32{}, smooth_scale_, column) : v;
  }

  // The sum, and the result before any quantisation.
  TK_INLINE auto compute(auto access, int64_t column) const {
    // Memory would be idle during this pass, so it fetches the next row.
    __builtin_prefetch(access.address(next_x_, column), 0, 2);
    if (kAdd) __builtin_prefetch(access.address(next_addend_, column), 0, 2);
    const auto h = hidden(access, column);
    const auto v = normalized(access, column, h);
    return std::pair(h, kModulated ? modulated(access, column, v) : v);
  }

  TK_INLINE void store_results(auto access, int64_t column, auto h, auto v) const {
    if (!kQuant || (!kModulated && result_)) access.store(result_, column, v, streams_);
    if (kAdd && sum_out_ && !stores_sum_first_) access.store_exact(sum_out_, column, h);
  }

  Row x_, addend_, next_x_, next_addend_, gate_, weight_, bias_, multiplier_, shift_, smooth_scale_;
  Row result_, sum_out_;
  int64_t width_;
  float weight_offset_, multiplier_offset_, mean_ = 0, inv_rms_;
  bool rounds_norm_, stepwise_, streams_, stores_sum_first_;
  DType product_dtype_, hidden_dtype_, result_dtype_;
};

template <class Access, NormFamily kFamily, bool kAdd>
[[gnu::flatten]] void run_rows(const NormParams& p, int64_t begin, int64_t end) {
  const bool streams = !is_quantized(kFamily) && should_stream(p.rows, p.y, p.x, p.addend);
  RowIndex next = p.rows.locate(begin);
  for (int64_t row = begin; row < end; ++row) {
    const RowIndex at = next;
    if (row + 1 < end) next = p.rows.locate(row + 1);
    const RowNorm<Access, kFamily, kAdd> norm(p, at, next, streams);
    if constexpr (is_quantized(kFamily)) {
      RowQuantizer(p.quant, p.rows.width).run(p.y[at], p.quant.scales[at], [&](auto... arguments) {
        return norm.fill(arguments...);
      });
    } else {
      norm.store();
    }
    if (p.inv_rms) store_scalar(p.inv_rms[at].data, norm.inv_rms());
  }
  if (streams) finish_streaming();
}

}  // namespace

template <>
void run<kIsa>(const NormParams& p) {
  const bool packed =
      all_have(p.result_dtype, p.x, p.addend) &&
      packed_reads(p.result_dtype, p.gate, p.weight, p.bias, p.multiplier, p.shift) &&
      are_contiguous(p.x, p.addend, p.gate, p.weight, p.bias, p.multiplier, p.shift,
                     p.quant.smooth_scale, p.sum_out, p.unquantized) &&
      (is_quantized(p.family) || are_contiguous(p.y));
  with_access(packed, p.result_dtype, [&]<class Access>(Access) {
    const auto rows = with_family(p, []<class Family, class Add>(Family, Add) {
      return &run_rows<Access, Family::value, Add::value>;
    });
    parallel_for(p.cpu_work(), [&](int64_t begin, int64_t end) { rows(p, begin, end); });
  });
}

}  // namespace tvm_kernels::cpu
