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
template <class Access, class Index>
class Unit {
 public:
  TK_DEVICE Unit(const RopeParams& p, const HeadStream& stream, const Index& at, int head, int index)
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

  TK_DEVICE void prefetch_ahead(int tokens) const {
    if (at_.at[0] + tokens >= p_.tokens.extent[0] && tokens > 0) return;
    each([&](int, int column, Access) { prefetch_l2(x_.address(column) + tokens * stream_.x.stride[0]); });
  }

  TK_DEVICE void prefetch() const {
    prefetch_ahead(0);
    if (stream_.norm_weight && at_.at[0] == 0) each([&](int, int column, Access) { prefetch_l2(weight_row().address(column)); });
    if (head_ > 0) return;
    if (p_.positions) prefetch_l2(p_.positions[at_].data);
    if (p_.slots) prefetch_l2(p_.slots[at_].data);
    if (rotates() && !p_.positions) {
      const auto [cos, sin] = p_.angles(at_, head_, 0);
      prefetch_l2(cos.address(pair_)), prefetch_l2(sin.address(pair_));
    }
  }

  TK_DEVICE void load() {
    raw_ = fetch_both([&](int column, bool wanted, Access access) { return access.fetch(x_, column, wanted); });
    const int64_t position = p_.positions ? read_index(p_.positions[at_], 0) : 0;
    if (stream_.target != HeadStream::kArray) slot_ = read_index(p_.slots[at_], 0);
    is_lost_ = p_.positions && stream_.pairs > 0 && !p_.has_position(position);
    if (rotates() && !is_lost_) {
      const auto [cos, sin] = p_.angles(at_, head_, position);
      const Access access = limited<Access>(stream_.pairs);
      // One branch for both, so that their loads are in flight together.
      if (Access::can_fetch(cos.dtype)) {
        const auto c = access.fetch(cos, pair_), s = access.fetch(sin, pair_);
        cos_ = access.widen(c, cos.dtype), sin_ = access.widen(s, cos.dtype);
      } else {
        cos_ = access.load({cos.data, cos.step, DType::kFloat32}, pair_);
        sin_ = access.load({sin.data, sin.step, DType::kFloat32}, pair_);
      }
    }
    if (stream_.norm_weight) {
      weights_ = fetch_both([&](int column, bool wanted, Access access) { return Operand(access, weight_row(), column, wanted); });
    }
  }

  TK_DEVICE void finish(float inv_rms) const {
    Array<Floats, 2> v{{Access::widen(raw_[0], x_.dtype), Access::widen(raw_[1], x_.dtype)}};
    if (stream_.norm_weight) {
      each([&](int k, int column, Access access) {
        v[k] *= inv_rms;
        if (p_.norm_is_stepwise) v[k] = round(v[k]);
        v[k] = round(v[k] * weights_[k].get(access, weight_row(), column));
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

  template <class F>
  TK_DEVICE auto fetch_both(F f) const {
    const auto one = [&](int k) { return f(columns_[k], k == 0 || columns_[k] < limits_[k], limited<Access>(limits_[k])); };
    return Array<decltype(one(0)), 2>{{one(0), one(1)}};
  }

  TK_DEVICE Row weight_row() const {
    const Row& all = stream_.norm_weight;
    return {all.address(stream_.norm_heads > 1 ? head_ * int(p_.tokens.width) : 0), all.step, all.dtype};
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
  const Index& at_;
  const int head_, pair_;
  const Row x_;
  Array<int, 2> columns_, limits_;
  Array<Fetched, 2> raw_{};
  Array<Operand<Access>, 2> weights_;
  Floats cos_{}, sin_{};
  int64_t slot_ = 0;
  bool is_lost_;  // Its position is outside the tables.
};

}  // namespace tvm_kernels::cuda
