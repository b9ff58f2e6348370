// A thread's work in a head: two vectors. In the rotated channels they are each other's partners,
// or when interleaved they are neighbours; the channels after those pass through.
#pragma once

#include "cuda/quantize.cuh"
#include "cuda/row_access.cuh"
#include "ops/rope/params.h"

namespace tvm_kernels::cuda {

template <int kSize>
TK_INLINE int units_in(int head_size, int pairs) {
  return ceil_div(pairs, kSize) + ceil_div(head_size - 2 * pairs, 2 * kSize);
}

/// Access is as in row_access.cuh. A Strided one is given a limit per vector.
template <class Access>
class Unit {
 public:
  TK_DEVICE Unit(const RopeParams& p, const HeadStream& stream, const RowIndex& at, int head, int index)
      : p_(p), stream_(stream), at_(at), head_(head), pair_(index * kSize), x_(stream.x.head(at, head)) {
    const int pairs = stream.pairs, size = p.tokens.width;
    if (!rotates()) {
      const int column = 2 * (pairs + pair_ - round_up(pairs, kSize));
      columns_ = {{column, column + kSize}}, limits_ = {{size, size}};
    } else if (p.interleaved) {
      columns_ = {{2 * pair_, 2 * pair_ + kSize}}, limits_ = {{2 * pairs, 2 * pairs}};
    } else {
      columns_ = {{pair_, pairs + pair_}}, limits_ = {{pairs, 2 * pairs}};
    }
  }

  TK_DEVICE void prefetch() const {
    each([&](int, int column, Access) { prefetch_l2(x_.address(column)); });
    if (head_ > 0) return;
    if (p_.positions) prefetch_l2(p_.positions[at_].data);
    if (p_.slots) prefetch_l2(p_.slots[at_].data);
    if (rotates() && !p_.positions) {
      const auto [cos, sin] = p_.angles(at_, head_, 0);
      prefetch_l2(cos.address(pair_)), prefetch_l2(sin.address(pair_));
    }
  }

  TK_DEVICE void load() {
    const int64_t position = p_.positions ? read_index(p_.positions[at_], 0) : 0;
    if (p_.slots) slot_ = read_index(p_.slots[at_], 0);
    each([&](int k, int column, Access access) { raw_[k] = access.fetch(x_, column); });
    is_lost_ = p_.positions && stream_.pairs > 0 && !p_.has_position(position);
    if (rotates() && !is_lost_) {
      const auto [cos, sin] = p_.angles(at_, head_, position);
      cos_ = limited<Access>(stream_.pairs).load(cos, pair_);
      sin_ = limited<Access>(stream_.pairs).load(sin, pair_);
    }
  }

  TK_DEVICE void finish(float inv_rms) const {
    Array<Floats, 2> v{{Access::widen(raw_[0], x_.dtype), Access::widen(raw_[1], x_.dtype)}};
    if (stream_.norm_weight) {
      Row weight = stream_.norm_weight;
      if (stream_.norm_heads > 1) weight.data = weight.address(int64_t(head_) * p_.tokens.width);
      each([&](int k, int column, Access access) {
        v[k] *= inv_rms;
        if (p_.norm_is_stepwise) v[k] = round(v[k]);
        v[k] = round(v[k] * access.load(weight, column));
      });
    }
    if (rotates()) rotate(v);
    if (is_lost_) fill(v, NAN);
    if (stream_.target != HeadStream::kArray) return append(v);
    const Row out = p_.out.head(at_, head_);
    each([&](int k, int column, Access access) { access.store(out, column, v[k]); });
  }

 private:
  static constexpr int kSize = Access::kSize;
  using Floats = typename Access::Floats;
  using Fetched = decltype(Access{}.fetch(Row{}, 0));

  TK_DEVICE bool rotates() const { return pair_ < stream_.pairs; }
  TK_DEVICE Floats round(const Floats& v) const { return Access::round(v, x_.dtype); }

  template <class F>
  TK_DEVICE void each(F f) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (k == 0 || columns_[k] < limits_[k]) f(k, columns_[k], limited<Access>(limits_[k]));
    }
  }

  TK_DEVICE void rotate(Array<Floats, 2>& v) const {
    const auto rounding = [&](const Floats& values) { return round(values); };
    if (!p_.interleaved) return p_.rotate(v[0], v[1], cos_, sin_, rounding);
    auto pairs = bit_cast<Array<Array<float, 2>, kSize>>(v);
    Floats a = map(pairs, [](const auto& pair) { return pair[0]; });
    Floats b = map(pairs, [](const auto& pair) { return pair[1]; });
    p_.rotate(a, b, cos_, sin_, rounding);
#pragma unroll
    for (int i = 0; i < kSize; ++i) pairs[i] = {{a[i], b[i]}};
    v = bit_cast<Array<Floats, 2>>(pairs);
  }

  TK_DEVICE void append(const Array<Floats, 2>& v) const {
    if (!p_.has_slot(slot_)) return;
    const Row row = p_.cache_row(stream_, slot_, head_);
    const float inverse = reciprocal_of(p_.cache_of(stream_).scale_of(head_));
    each([&](int k, int column, Access access) {
      const Floats stored = round(v[k]) * inverse;
      p_.kv.element_size == 1 ? access.store_bytes(row, column, quantize(stored, row.dtype))
                              : access.store(row, column, stored);
    });
  }

  const RopeParams& p_;
  const HeadStream& stream_;
  const RowIndex& at_;
  const int head_, pair_;
  const Row x_;
  Array<int, 2> columns_, limits_;
  Array<Fetched, 2> raw_{};
  Floats cos_{}, sin_{};
  int64_t slot_ = 0;
  bool is_lost_;  // Its position is outside the tables.
};

}  // namespace tvm_kernels::cuda
