// The rotation of a vector of neighbouring columns, whose partners come from elsewhere.
#pragma once

#include "ops/rope/steps.cuh"

namespace tvm_kernels::cuda {

/// Each column's cosine, and its sine with the sign that its partner needs. With `has_quads`, which
/// kQuads promises, the angles are whole, aligned vectors of four. A vector of columns then rotates
/// as a whole or not at all.
template <class Access, bool kQuads>
class ColumnAngles {
 public:
  using Floats = typename Access::Floats;

  TK_DEVICE ColumnAngles(const RopeParams& p, const HeadStream& stream, int column, bool has_quads)
      : p_(p), stream_(stream), column_(column), has_quads_(kQuads || has_quads) {}

  TK_DEVICE void load(const RopeParams::Angles& rows) {
    const auto load_as = [&]<class T>(Tag<T>) {
      if (!has_quads_)
        return p_.interleaved ? load_runs<T, 1, true>(rows) : load_runs<T, 1, false>(rows);
      p_.interleaved ? load_runs<T, kSize / 2, true>(rows) : load_runs<T, 4, false>(rows);
    };
    const DType dtype = p_.cos.dtype;
    with_float_type(dtype == DType::kFloat32 ? dtype : Access::dtype_of(stream_.x), load_as);
  }

  TK_DEVICE Floats rotate(const Floats& v, const Floats& partners) const {
    Floats own = v * cos_, other = partners * sin_;
    if (p_.stepwise)
      own = Access::round(own, stream_.x.dtype), other = Access::round(other, stream_.x.dtype);
    own += other;
#pragma unroll
    for (int i = 2; i < kSize; ++i) {
      if (!kQuads && (column_ + i) / 2 >= stream_.pairs) own[i] = v[i];
    }
    return own;
  }

 private:
  static constexpr int kSize = Access::kSize;

  template <class T, int kRun, bool kInterleaved>
  TK_DEVICE void load_runs(const RopeParams::Angles& rows) {
    constexpr int kColumns = kRun << kInterleaved;
    const unsigned pairs = stream_.pairs;
#pragma unroll
    for (int first = 0; first < kSize; first += kColumns) {
      const unsigned column = column_ + first;
      unsigned pair = kInterleaved ? column / 2 : column < pairs ? column : column - pairs;
      if (kRun == 1) pair = min(pair, pairs - 1);
      const auto read = [&](const Row& row) {
        return cast<float>(device::load<kRun>(reinterpret_cast<const T*>(row.data) + pair));
      };
      const auto cos = read(rows.cos), sin = read(rows.sin);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const bool is_first = kInterleaved ? i % 2 == 0 : column < pairs;
        cos_[first + i] = cos[i >> kInterleaved];
        sin_[first + i] = is_first ? -sin[i >> kInterleaved] : sin[i >> kInterleaved];
      }
    }
  }

  const RopeParams& p_;
  const HeadStream& stream_;
  const int column_;
  const bool has_quads_;
  Floats cos_, sin_;
};

}  // namespace tvm_kernels::cuda
