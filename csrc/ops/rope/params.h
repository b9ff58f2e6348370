// rope, append_kv and rope_append_kv are one operation on up to three streams of heads. A stream
// may be normalised, may be rotated, and goes to an array or into a cache.
#pragma once

#include "core/kv_cache.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

/// An array of [tokens..., H, D]. The head stride is 0 where one row serves all heads.
struct TokenHeads : Rows {
  int64_t head_stride;

  TK_INLINE Row head(const auto& token, int64_t index) const {
    Row row = (*this)[token];
    row.data += index * head_stride;
    return row;
  }
};

struct HeadStream {
  enum Target { kArray, kKeys, kValues };

  TokenHeads x;
  Row norm_weight;
  int64_t weight_head_stride;  ///< 0 where all heads have the same weights.
  int heads;
  int norm_heads;  ///< That are normalised together: 1, or all.
  int pairs;       ///< That rotate in each head.
  Target target;
  bool is_converted;  ///< On its way into a cache: it has a scale, or 8 bits.

  TK_INLINE Row weights_of(int head) const {
    return {norm_weight.data + head * weight_head_stride, norm_weight.step, norm_weight.dtype};
  }
};

struct RopeParams {
  static constexpr int kMaxStreams = 3;

  RowSpace tokens;  ///< Its width is the head size.
  HeadStream streams[kMaxStreams];
  int stream_count;
  TokenHeads out, cos, sin;
  Rows positions, slots;
  int64_t table_rows, cos_position_stride, sin_position_stride;
  PagedKv kv;
  float eps;
  bool interleaved, stepwise, norm_is_stepwise;

  TK_INLINE bool has_position(int64_t position) const {
    return uint64_t(position) < uint64_t(table_rows);
  }
  /// Whether a token's heads in this stream become NaN.
  TK_INLINE bool is_lost(const HeadStream& stream, int64_t position) const {
    return positions && stream.target != HeadStream::kValues && !has_position(position);
  }
  TK_INLINE bool has_slot(int64_t slot) const { return uint64_t(slot) < uint64_t(kv.slots()); }

  struct Angles {
    Row cos, sin;
  };
  TK_INLINE Angles angles(const auto& token, int head, int64_t position) const {
    Angles rows{cos.head(token, head), sin.head(token, head)};
    rows.cos.data += position * cos_position_stride;
    rows.sin.data += position * sin_position_stride;
    return rows;
  }

  TK_INLINE const Cache4d& cache_of(const HeadStream& stream) const {
    return stream.target == HeadStream::kKeys ? kv.k : kv.v;
  }
  TK_INLINE Row cache_row(const HeadStream& stream, int64_t slot, int head) const {
    const int64_t page = slot <= INT32_MAX ? kv.page_size.divide(slot) : slot / kv.page_size.value;
    return {cache_of(stream).address(page, slot - page * kv.page_size.value, head), kv.element_size,
            kv.dtype};
  }

  /// A pair (a, b) becomes (a cos - b sin, b cos + a sin). `round` is for stepwise rounding.
  template <class Floats, class Round>
  TK_INLINE void rotate(Floats& a, Floats& b, const Floats& c, const Floats& s, Round round) const {
    const Floats ac = a * c, as = a * s, bc = b * c, bs = b * s;
    if (stepwise) {
      a = round(ac) - round(bs), b = round(bc) + round(as);
    } else {
      a = ac - bs, b = bc + as;
    }
  }

  cpu::Work cpu_work() const {
    int64_t heads = 0;
    for (int i = 0; i < stream_count; ++i) heads += streams[i].heads;
    return {tokens.count, heads * (tokens.width + 32)};
  }
};

}  // namespace tvm_kernels
