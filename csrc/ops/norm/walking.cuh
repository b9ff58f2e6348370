// The norm of rows of any strides and width, which reads the row again for each reduction. Only the
// last pass writes, so any output may be any input.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "ops/norm/steps.cuh"

namespace tvm_kernels::cuda {

template <bool kModulated>
__global__ void __launch_bounds__(WalkingTeam::kMaxThreads)
    walking_kernel(const __grid_constant__ NormParams p) {
  using Floats = Strided::Floats;
  const Strided access{p.rows.width};
  const WalkingTeam team(p.rows.count, p.rows.width);
  const RowIndex at = p.rows.locate(team.row());
  wait_for_previous_kernel();
  release_next_kernel();

  const auto lazily = [&](const Rows& rows, int64_t column) {
    return [&, column] { return access.load(rows[at], column); };
  };
  const auto hidden = [&](int64_t column) {
    const Floats x = access.load(p.x[at], column);
    if (!p.addend) return x;
    const Floats addend = access.load(p.addend[at], column);
    return access.round(
        kModulated ? gated_sum(p, access, x, addend, lazily(p.gate, column)) : x + addend,
        p.hidden_dtype);
  };
  const auto total = [&](int64_t column) { return fold(hidden(column), Sum{}); };
  const Width width{float(p.rows.width), p.inverse_width};
  Moments moments;
  if (kModulated && p.centered) moments.mean = width.mean(team.sum(total));
  const auto deviation = [&](const Floats& h, int64_t column) {
    return kModulated ? access.within_row(h - moments.mean, column) : h;
  };
  const auto squares = [&](int64_t column) {
    return sum_of_squares(deviation(hidden(column), column));
  };
  moments.squares = team.sum(squares);
  // Teams that share a warp must all take part in a sum.
  if (kModulated && __any_sync(kAllLanes, moments.is_flat(width))) {
    const auto deviations = [&](int64_t column) {
      return fold(deviation(hidden(column), column), Sum{});
    };
    moments = moments.recentered(width, team.sum(deviations));
  }
  const float inv_rms = inverse_rms(moments.squares, p.inverse_width, p.eps);
  const auto normalized = [&](const Floats& h, int64_t column) {
    return normalize(p, access, deviation(h, column), inv_rms,
                     [&] { return access.load(p.weight, column); });
  };

  const bool is_quantized = !kModulated && p.family == NormFamily::kQuantized;
  float scale = static_scale(p);
  if (is_quantized && has_row_scale(p)) {
    const auto largest = [&](int64_t column) {
      return largest_magnitude(
          access.within_row(smooth(p, access, normalized(hidden(column), column), column), column));
    };
    scale = scale_for(team.max(largest), p.quant);
  }

  team.each([&](int64_t column, bool inside) {
    Floats z{};
    if (inside) {
      const Floats h = hidden(column);
      Floats v = normalized(h, column);
      if (kModulated)
        v = modulate(p, access, v, column, lazily(p.multiplier, column), lazily(p.shift, column));
      if (is_quantized) z = smooth(p, access, v, column);
      if (const Rows& to = is_quantized ? p.unquantized : p.y) access.store(to[at], column, v);
      if (p.sum_out) access.store(p.sum_out[at], column, h);
    }
    if (!is_quantized) return;
    if (p.group_size) scale = group_scale(p, p.scale[at], z, column, inside);
    if (inside) access.store_bytes(p.y[at], column, quantize(z * reciprocal_of(scale), p.quant));
  });
  if (p.inv_rms && team.leads()) store_float(p.inv_rms[at], 0, inv_rms);
  if (has_row_scale(p) && team.leads()) store_float(p.scale[at], 0, scale);
}

}  // namespace tvm_kernels::cuda
