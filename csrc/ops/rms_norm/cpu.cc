// Each pass reads the row again, from cache. Only the last one writes, so any output may be any input.
#include <cfloat>
#include <cmath>

#include "cpu/row_access.h"
#include "ops/rms_norm/params.h"

namespace tvm_kernels::cpu {
namespace {

// Holds copies of what the loops read: through a reference, every store could have changed them.
template <class Access, bool kAdd>
class RowNorm {
 public:
  TK_INLINE RowNorm(const RmsNormParams& p, const RowIndex& at, const RowIndex& next)
      : x_(p.x[at]),
        residual_(p.residual[at]),
        next_x_(p.x[next]),
        next_residual_(p.residual[next]),
        weight_(p.weight),
        smooth_scale_(p.smooth_scale),
        y_(p.y[at]),
        result_(p.quant == DType::kNone ? y_ : p.unquantized[at]),
        residual_out_(p.residual_out[at]),
        width_(p.rows.width),
        weight_offset_(p.weight_offset),
        stepwise_(p.stepwise),
        hidden_dtype_(p.hidden_dtype),
        result_dtype_(p.result_dtype) {
    inv_rms_ = 1 / std::sqrt(float(sum_of_squares() / std::max<int64_t>(width_, 1)) + p.eps);
  }

  float inv_rms() const { return inv_rms_; }

  TK_INLINE void store() const {
    each_vector(Access{}, 0, width_, [&](auto access, int64_t column) { finish<false>(access, column); });
  }

  /// The scale that a range of columns needs. NaN stays NaN.
  TK_INLINE float scale_of(int64_t begin, int64_t end, DType quant) const {
    Floats largest{};
    each_vector(Access{}, begin, end, [&](auto access, int64_t column) {
      const Floats v = normalized(access, column, hidden(access, column));
      largest = larger_magnitude(largest, magnitude(smoothed(access, column, v)));
    });
    const float scale = fold(largest, larger_magnitude) / largest_quantized(quant);
    return scale < FLT_MIN ? FLT_MIN : scale;
  }

  template <class Format>
  TK_INLINE void store_quantized(Format format, int64_t begin, int64_t end, float scale) const {
    const float reciprocal = 1 / scale;
    each_vector(Access{}, begin, end, [&](auto access, int64_t column) {
      access.store_as(format, y_, column, finish<true>(access, column) * reciprocal);
    });
  }

 private:
  TK_INLINE Floats hidden(auto access, int64_t column) const {
    const Floats x = access.load(x_, column);
    return kAdd ? access.round(x + access.load(residual_, column), hidden_dtype_) : x;
  }

  TK_INLINE Floats normalized(auto access, int64_t column, Floats h) const {
    Floats v = h * inv_rms_;
    if (stepwise_) v = access.round(v, result_dtype_);
    return weight_ ? v * (access.load_parameter(weight_, column) + weight_offset_) : v;
  }

  TK_INLINE Floats smoothed(auto access, int64_t column, Floats v) const {
    if (stepwise_) v = access.round(v, result_dtype_);
    return smooth_scale_ ? v * access.load_as(Float32{}, smooth_scale_, column) : v;
  }

  // Stores everything but the quantised value, which it returns unscaled.
  template <bool kQuant>
  TK_INLINE Floats finish(auto access, int64_t column) const {
    // Memory would be idle during this pass, so it fetches the next row.
    __builtin_prefetch(next_x_.address(column), 0, 2);
    if (kAdd) __builtin_prefetch(next_residual_.address(column), 0, 2);
    const Floats h = hidden(access, column), v = normalized(access, column, h);
    const Floats z = kQuant ? smoothed(access, column, v) : v;
    if (!kQuant || result_) access.store(result_, column, v);
    if (kAdd && residual_out_) access.store(residual_out_, column, h);
    return z;
  }

  TK_INLINE double sum_of_squares() const {
    // Four chains hide the latency of the add. Short blocks keep a wide row's error small.
    constexpr int kChains = 4, kBlock = 64 * kChains * kLanes;
    double total = 0;
    for (int64_t column = 0; column < width_;) {
      const int64_t end = std::min(width_, column + kBlock);
      Floats sums[kChains] = {};
      for (; column + kChains * kLanes <= end; column += kChains * kLanes) {
#pragma GCC unroll kChains
        for (int i = 0; i < kChains; ++i) {
          const Floats h = hidden(Access{}, column + i * kLanes);
          sums[i] = multiply_add(h, h, sums[i]);
        }
      }
      each_vector(Access{}, column, end, [&](auto access, int64_t at) {
        const Floats h = hidden(access, at);
        sums[0] = multiply_add(h, h, sums[0]);
      });
      total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
      column = end;
    }
    return total;
  }

  Row x_, residual_, next_x_, next_residual_, weight_, smooth_scale_, y_, result_, residual_out_;
  int64_t width_;
  float weight_offset_, inv_rms_;
  bool stepwise_;
  DType hidden_dtype_, result_dtype_;
};

template <class Norm, class Format>
TK_INLINE void quantize_row(const RmsNormParams& p, const Norm& norm, Format format, const Row& scales) {
  if (!scales) {
    const float scale = p.static_scale ? read<float>(p.static_scale.data) : p.fixed_scale;
    return norm.store_quantized(format, 0, p.rows.width, scale);
  }
  const int64_t size = p.group_size ? p.group_size : p.rows.width;
  const int64_t groups = p.group_size ? p.rows.width / p.group_size : 1;
  for (int64_t group = 0; group < groups; ++group) {
    const float scale = norm.scale_of(group * size, (group + 1) * size, p.quant);
    norm.store_quantized(format, group * size, (group + 1) * size, scale);
    write(scales.address(group), scale);
  }
}

template <class Access, bool kAdd, bool kQuant>
[[gnu::flatten]] void run_rows(const RmsNormParams& p, int64_t begin, int64_t end) {
  RowIndex next = p.rows.locate(begin);
  for (int64_t row = begin; row < end; ++row) {
    const RowIndex at = next;
    if (row + 1 < end) next = p.rows.locate(row + 1);
    const RowNorm<Access, kAdd> norm(p, at, next);
    if constexpr (kQuant) {
      with_quantized(p.quant, [&](auto format) { quantize_row(p, norm, format, p.scale[at]); });
    } else {
      norm.store();
    }
    if (p.inv_rms) write(p.inv_rms[at].data, norm.inv_rms());
  }
}

}  // namespace

template <>
void run<kIsa>(const RmsNormParams& p) {
  const bool quant = p.quant != DType::kNone;
  const bool packed = all_have(p.result_dtype, p.x, p.residual) &&
                      are_contiguous(p.x, p.residual, p.weight, p.smooth_scale, p.residual_out, p.unquantized) &&
                      (quant ? p.y.step == 1 : are_contiguous(p.y));
  with_access(packed, p.result_dtype, [&]<class Access>(Access) {
    const auto rows = p.residual ? (quant ? run_rows<Access, true, true> : run_rows<Access, true, false>)
                                 : (quant ? run_rows<Access, false, true> : run_rows<Access, false, false>);
    parallel_for(p.cpu_work(), [&](int64_t begin, int64_t end) { rows(p, begin, end); });
  });
}

}  // namespace tvm_kernels::cpu
