// The two RMS norm kernels. Both are made of the same steps, and give the same bits.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/quantize.cuh"
#include "cuda/row_access.cuh"
#include "cuda/row_team.cuh"
#include "ops/rms_norm/params.h"

namespace tvm_kernels::cuda {
namespace {

using Params = RmsNormParams;

TK_DEVICE float inverse_rms(const Params& p, float sum_of_squares) {
  return rsqrtf(fmaf(sum_of_squares, p.inverse_width, p.eps));
}

/// v of the reference, from h. `weight()` is called only if there is one.
template <class Access, class Weight, class Floats = typename Access::Floats>
TK_DEVICE Floats normalize(const Params& p, Access access, Floats v, float inv_rms, Weight weight) {
  v *= inv_rms;
  if (p.stepwise) v = access.round(v, p.result_dtype);
  if (p.weight) v *= weight() + p.weight_offset;
  return v;
}

/// z of the reference, from v.
template <class Access, class Floats = typename Access::Floats>
TK_DEVICE Floats smooth(const Params& p, Access access, Floats v, int64_t column) {
  if (p.stepwise) v = access.round(v, p.result_dtype);
  if (p.smooth_scale) v *= access.load({p.smooth_scale.data, p.smooth_scale.step, DType::kFloat32}, column);
  return v;
}

TK_DEVICE bool has_row_scale(const Params& p) { return p.scale && p.group_size == 0; }

TK_DEVICE float static_scale(const Params& p) {
  return p.static_scale ? *reinterpret_cast<const float*>(p.static_scale.data) : p.fixed_scale;
}

TK_DEVICE void store_float(const Row& row, int64_t column, float value) {
  *reinterpret_cast<float*>(row.address(column)) = value;
}

/// Finds and stores the scale of the group that this vector is in. The whole warp calls it.
template <int N>
TK_DEVICE float group_scale(const Params& p, const Row& scales, const Array<float, N>& z,
                            int64_t column, bool inside) {
  const float scale = scale_for(warp_max(largest_magnitude(z), p.group_size / N), p.quant);
  if (inside && (column & (p.group_size - 1)) == 0) {
    store_float(scales, column >> (__ffs(p.group_size) - 1), scale);
  }
  return scale;
}

/// Reads each row once, into registers.
template <class Access, int kVectors, bool kAdd, bool kQuant>
__global__ void __launch_bounds__(kMaxBlockThreads)
    resident_kernel(const __grid_constant__ Params p, const __grid_constant__ RowPlan plan) {
  constexpr Access access;
  const ResidentTeam<Access::kSize, kVectors> team(plan, p.rows, kQuant && has_row_scale(p));
  Row x, residual, y, residual_out;
  p.rows.at_row(team.row(), [&](const RowIndex& at) {
    x = p.x[at], residual = p.residual[at], y = p.y[at], residual_out = p.residual_out[at];
  });
  // The rarer outputs are located late, to spare registers.
  const auto row_of = [&](const Rows& rows) {
    return rows ? p.rows.at_row(team.row(), [&](const RowIndex& at) { return rows[at]; }) : Row{};
  };
  if (team.prefetches()) {
    team.each([&](int, int column) {
      prefetch_l2(x.address(column));
      if (kAdd) prefetch_l2(residual.address(column));
      if (p.weight && team.row() == 0) prefetch_l2(p.weight.address(column));
    });
  }
#ifdef TK_EARLY
  release_next_kernel();
  wait_for_previous_kernel();
#else
  wait_for_previous_kernel();
  release_next_kernel();
#endif

  // Load, and add.
  Array<Raw, kVectors> h{}, addend{}, weight{};
  team.each([&](int k, int column) { h[k] = access.template fetch<Cache::TK_LOAD>(x, column); });
  if (kAdd) team.each([&](int k, int column) { addend[k] = access.template fetch<Cache::TK_LOAD>(residual, column); });
  // With four vectors the registers are better spent on rows, and L1 holds the weight.
  const bool weight_is_early = kVectors < 4 && p.weight && access.can_fetch(p.weight.dtype);
  if (weight_is_early) team.each([&](int k, int column) { weight[k] = access.fetch(p.weight, column); });
  float scale = kQuant ? static_scale(p) : 0;
  Array<float, kVectors> squares;
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    if (kAdd) h[k] = access.add(h[k], x.dtype, addend[k], residual.dtype);
    squares[k] = sum_of_squares(access.widen(h[k], p.hidden_dtype));
  }

  // Reduce, scale and store. A thread stores a vector after all its loads there, so any output may
  // be any input.
  const float inv_rms = inverse_rms(p, team.sum(squares));
  const Row result = kQuant ? row_of(p.unquantized) : y;
  Array<typename Access::Floats, kVectors> z{};
  team.each([&](int k, int column) {
    const auto v = normalize(p, access, access.widen(h[k], p.hidden_dtype), inv_rms, [&] {
      return weight_is_early ? access.widen(weight[k], p.weight.dtype) : access.load(p.weight, column);
    });
    if (kQuant) z[k] = smooth(p, access, v, column);
    if (!kQuant || p.unquantized) access.store(result, column, v);
    if (kAdd && p.residual_out) access.put(residual_out, column, h[k]);
  });
  if (p.inv_rms && team.leads()) store_float(row_of(p.inv_rms), 0, inv_rms);

  // Quantise.
  if constexpr (kQuant) {
    const Row scales = row_of(p.scale);
    if (has_row_scale(p)) {
      const auto largest = map(z, [](const auto& vector) { return largest_magnitude(vector); });
      scale = scale_for(team.max(fold(largest, Max{})), p.quant);
      if (team.leads()) store_float(scales, 0, scale);
    }
    float reciprocal = p.group_size ? 0 : 1 / scale;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      if (p.group_size) reciprocal = 1 / group_scale(p, scales, z[k], team.column(k), team.holds(k));
      if (team.holds(k)) access.store_bytes(y, team.column(k), quantize(z[k] * reciprocal, p.quant));
    }
  }
}

/// Takes any strides and any width, by reading the row again for each reduction. Only the last pass
/// writes, so any output may be any input.
__global__ void __launch_bounds__(WalkingTeam::kMaxThreads)
    walking_kernel(const __grid_constant__ Params p) {
  using Floats = Strided::Floats;
  const Strided access{p.rows.width};
  const WalkingTeam team(p.rows);
  const RowIndex at = p.rows.locate(team.row());
  wait_for_previous_kernel();
  release_next_kernel();

  const auto hidden = [&](int64_t column) {
    const Floats x = access.load(p.x[at], column);
    return p.residual ? access.round(x + access.load(p.residual[at], column), p.hidden_dtype) : x;
  };
  float scale = static_scale(p);
  const float inv_rms =
      inverse_rms(p, team.sum([&](int64_t column) { return sum_of_squares(hidden(column)); }));
  const auto normalized = [&](const Floats& h, int64_t column) {
    return normalize(p, access, h, inv_rms, [&] { return access.load(p.weight, column); });
  };

  if (has_row_scale(p)) {
    const auto largest = [&](int64_t column) {
      return largest_magnitude(smooth(p, access, normalized(hidden(column), column), column));
    };
    scale = scale_for(team.max(largest), p.quant);
  }

  const bool is_quantized = p.quant != DType::kNone;
  team.each([&](int64_t column, bool inside) {
    Floats z{};
    if (inside) {
      const Floats h = hidden(column), v = normalized(h, column);
      if (is_quantized) z = smooth(p, access, v, column);
      if (const Rows& to = is_quantized ? p.unquantized : p.y) access.store(to[at], column, v);
      if (p.residual_out) access.store(p.residual_out[at], column, h);
    }
    if (p.group_size) scale = group_scale(p, p.scale[at], z, column, inside);
    if (is_quantized && inside) access.store_bytes(p.y[at], column, quantize(z * (1 / scale), p.quant));
  });
  if (p.inv_rms && team.leads()) store_float(p.inv_rms[at], 0, inv_rms);
  if (has_row_scale(p) && team.leads()) store_float(p.scale[at], 0, scale);
}

}  // namespace
}  // namespace tvm_kernels::cuda
