// The arithmetic on a thread's vectors of a head. All kernels are made of these steps, so they
// give the same bits.
#pragma once

#include "cuda/quantize.cuh"
#include "ops/rope/params.h"

namespace tvm_kernels::cuda {

/// Each stream has its own range of blocks.
template <class Plan>
TK_DEVICE int stream_of_block(const RopeParams& p, const Plan (&plans)[RopeParams::kMaxStreams],
                              int block = blockIdx.x) {
  int index = 0;
#pragma unroll
  for (int i = 1; i < RopeParams::kMaxStreams; ++i)
    index += i < p.stream_count && block >= plans[i].first_block;
  return index;
}

template <class Access, class Vectors>
TK_DEVICE Vectors round(Access access, const Vectors& v, DType dtype) {
  if constexpr (kSame<Vectors, typename Access::Floats>) {
    return access.round(v, dtype);
  } else {
    return map(v, [&](const auto& values) { return access.round(values, dtype); });
  }
}

/// The result of rms_norm, before its last rounding.
template <class Access, class Vectors>
TK_DEVICE Vectors weigh(const RopeParams& p, Access access, Vectors v, float inv_rms,
                        const Vectors& weight, DType dtype) {
  v *= inv_rms;
  if (__builtin_expect(p.norm_is_stepwise, 0)) v = round(access, v, dtype);
  return v * weight;
}

/// The same, rounded.
template <class Access, class Vectors>
TK_DEVICE Vectors normalize(const RopeParams& p, Access access, const Vectors& v, float inv_rms,
                            const Vectors& weight, DType dtype) {
  return round(access, weigh(p, access, v, inv_rms, weight, dtype), dtype);
}

/// A vector of cosines and one of sines.
template <class Access>
class Angles {
 public:
  using Floats = typename Access::Floats;

  TK_DEVICE Angles(Access access, const RopeParams::Angles& rows, int pair, bool wanted) {
    if (!wanted) return;
    // One branch for both, so that their loads are in flight together.
    if (const auto& [cos, sin] = rows; access.can_fetch(cos)) {
      const auto c = access.fetch(cos, pair), s = access.fetch(sin, pair);
      cos_ = access.widen(c, cos.dtype), sin_ = access.widen(s, cos.dtype);
    } else {
      cos_ = access.load({cos.data, cos.step, DType::kFloat32}, pair);
      sin_ = access.load({sin.data, sin.step, DType::kFloat32}, pair);
    }
  }

  /// The two vectors are each other's partners, or when interleaved they are neighbours.
  TK_DEVICE void rotate(const RopeParams& p, Array<Floats, 2>& v, DType dtype) const {
    const auto round = [&](const Floats& values) { return Access::round(values, dtype); };
    if (!p.interleaved) return p.rotate(v[0], v[1], cos_, sin_, round);
    auto pairs = bit_cast<Array<Array<float, 2>, Access::kSize>>(v);
    Floats a = map(pairs, [](const auto& pair) { return pair[0]; });
    Floats b = map(pairs, [](const auto& pair) { return pair[1]; });
    p.rotate(a, b, cos_, sin_, round);
#pragma unroll
    for (int i = 0; i < Access::kSize; ++i) pairs[i] = {{a[i], b[i]}};
    v = bit_cast<Array<Floats, 2>>(pairs);
  }

 private:
  Floats cos_{}, sin_{};
};

/// Into a cache, with the reciprocal of the head's scale.
template <class Access>
TK_DEVICE void store_converted(const RopeParams& p, const HeadStream& stream, Access access,
                               const Row& row, int column, const typename Access::Floats& values,
                               float factor) {
  const auto scaled = access.round(values, stream.x.dtype) * factor;
  if (p.kv.element_size > 1) return access.store(row, column, scaled);
  access.store_bytes(row, column, quantize(scaled, row.dtype));
}

/// `place(k, put)` calls `put(access, row, column)`, if vector k has a place.
template <class Floats, int N, class Place>
TK_DEVICE void store(const RopeParams& p, const HeadStream& stream, int head,
                     const Array<Floats, N>& v, Place place) {
  const auto each = [&](auto put) {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      place(k, [&](auto access, const Row& row, int column) { put(access, row, column, v[k]); });
    }
  };
  if (!stream.is_converted) {
    return each([](auto access, const Row& row, int column, const Floats& values) {
      access.store(row, column, values);
    });
  }
  const float factor = reciprocal_of(p.cache_of(stream).scale_of(head));
  each([&](auto access, const Row& row, int column, const Floats& values) {
    store_converted(p, stream, access, row, column, values, factor);
  });
}

}  // namespace tvm_kernels::cuda
