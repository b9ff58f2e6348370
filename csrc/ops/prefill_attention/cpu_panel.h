// The running softmax of a few rows of q that share a KV head. Each row has a lane of its own, and
// no step crosses lanes. A hidden key adds exactly nothing. So a row's bits follow from its query
// and the keys that it sees, whatever rows are beside it.
#pragma once

#include "cpu/math.h"
#include "ops/prefill_attention/cpu_tile.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// A KV head's rows in a sequence go query by query, with the heads of its group side by side.
struct KvHeadRows {
  const PrefillParams& p;
  PrefillSequence s;
  int head;

  int query(int row) const { return p.group.divide(row); }
  int q_head(int row) const { return (head - query(row)) * p.group.value + row; }
  Row of(const TokenRows& array, int row) const {
    return array.at(s.index, s.first_query + query(row), q_head(row));
  }
  KeySpan seen_by(int row) const { return p.seen_by(s, query(row)); }
  KeySpan seen_by_any(int first, int count) const {
    return {seen_by(first).begin, seen_by(first + count - 1).end};
  }
};

inline KeySpan intersection(KeySpan a, KeySpan b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

class QueryPanel {
 public:
  static int vectors_needed(const PrefillParams& p) {
    return kPanelVectors * (p.head_size + p.value_size);
  }

  /// Takes 1 to kPanelWidth rows. `memory` holds `vectors_needed`.
  void start(const KvHeadRows& rows, int first, int count, Floats* memory) {
    const PrefillParams& p = rows.p;
    first_ = first, count_ = count, vectors_ = ceil_div(count, kLanes);
    queries_ = memory, outputs_ = memory + vectors_ * p.head_size;
    std::fill_n(memory, vectors_ * (p.head_size + p.value_size), Floats{});
    seen_by_any_ = rows.seen_by_any(first, count);
    seen_by_all_ = intersection(rows.seen_by(first), rows.seen_by(first + count - 1));
    for (int i = 0; i < vectors_; ++i) {
      top_[i] = splat(-FLT_MAX), sum_[i] = Floats{}, begin_[i] = end_[i] = Ints{};
    }
    for (int r = 0; r < count; ++r) {
      const KeySpan seen = rows.seen_by(first + r);
      begin_[r / kLanes][r % kLanes] = seen.begin, end_[r / kLanes][r % kLanes] = seen.end;
      float query[kMaxHeadSize];
      widen_row(rows.of(p.q, first + r), p.head_size, query);
      for (int i = 0; i < p.head_size; ++i) element(queries_, i, r) = query[i];
    }
  }

  void attend(const KvHeadRows& rows, const FloatTile& tile) {
    const PrefillParams& p = rows.p;
    const KeySpan keys = intersection(tile.span, seen_by_any_);
    const int count = keys.end - keys.begin;
    if (count <= 0) return;
    Floats scores[kTileKeys * kPanelVectors], rescale[kPanelVectors];
    PanelProduct{tile.key(keys.begin),          tile.key_pitch, 1, queries_, scores,
                 round_up(count, kProductRows), p.head_size}
        .run(vectors_);
    to_logits(p, p.scale * p.k_scales.of(rows.head), count * vectors_, scores);
    if (p.mask) apply_mask(rows, keys, scores);
    if (keys.begin < seen_by_all_.begin || keys.end > seen_by_all_.end) hide_unseen(keys, scores);
    for (int i = 0; i < vectors_; ++i) rescale[i] = to_weights(i, count, scores);
    PanelProduct{tile.value(keys.begin), 1,     tile.value_pitch, scores, outputs_,
                 p.value_size,           count, rescale}
        .run(vectors_);
  }

  void finish(const KvHeadRows& rows) const {
    const PrefillParams& p = rows.p;
    for (int r = 0; r < count_; ++r) {
      const float sum = sum_[r / kLanes][r % kLanes];
      RowResult result{p.v_scales.of(rows.head) / sum,
                       top_[r / kLanes][r % kLanes] + std::log(sum)};
      if (p.sinks) result.join_sink(Strided{1}.load(p.sinks, rows.q_head(first_ + r))[0]);
      const auto [factor, lse] = result;
      float output[kMaxHeadSize + kLanes];
      for (int i = 0; i < p.value_size; ++i) output[i] = element(outputs_, i, r);
      write(output + p.value_size, Floats{});
      const Row out = rows.of(p.out, first_ + r);
      each_vector(Strided{}, 0, p.value_size, [&](Strided access, int64_t column) {
        // A hidden key can turn -0 into 0, so all zeros become that.
        access.store(out, column,
                     sum == 0 ? Floats{} : (read<Floats>(output + column) + 0.0f) * factor);
      });
      if (p.lse) store_scalar(rows.of(p.lse, first_ + r).data, lse);
    }
  }

 private:
  TK_INLINE float& element(Floats* panel, int index, int row) const {
    return reinterpret_cast<float*>(panel + index * vectors_)[row];
  }

  // Logits stay natural, as a mask of float32's lowest value would overflow in base 2.
  static void to_logits(const PrefillParams& p, float factor, int count, Floats* scores) {
    for (int i = 0; i < count; ++i) scores[i] *= factor;
    for (int i = 0; p.softcap && i < count; ++i) {
      scores[i] = p.softcap.apply(scores[i], [](Floats x) { return tanh(x); }) * kLn2;
    }
  }

  // A row of the mask as numbers to add.
  static void read_mask(Row mask, KeySpan keys, float* bias) {
    mask.data = mask.address(keys.begin);
    if (mask.dtype != DType::kBool) return widen_row(mask, keys.end - keys.begin, bias);
    for (int i = 0; i < keys.end - keys.begin; ++i) {
      bias[i] = std::bit_cast<float>(0xff800000 * (*mask.address(i) == 0));  // -inf, or 0.
    }
  }

  void apply_mask(const KvHeadRows& rows, KeySpan keys, Floats* scores) const {
    const TokenRows& mask = rows.p.mask;
    const int count = keys.end - keys.begin;
    const bool is_shared =
        mask.token_stride == 0 && (mask.head_stride == 0 || rows.p.group.value == 1);
    float row[kTileKeys];
    Floats biases[kTileKeys * kPanelVectors];
    if (is_shared) {
      read_mask(rows.of(mask, first_), keys, row);
    } else {
      std::fill_n(biases, count * vectors_, Floats{});
      for (int r = 0; r < count_; ++r) {
        read_mask(rows.of(mask, first_ + r), keys, row);
        for (int key = 0; key < count; ++key) element(biases, key, r) = row[key];
      }
    }
    for (int key = 0; key < count; ++key) {
      for (int i = key * vectors_; i < (key + 1) * vectors_; ++i) {
        const Floats bias = is_shared ? splat(row[key]) : biases[i];
        scores[i] = bias == -INFINITY ? bias : scores[i] + bias;
      }
    }
  }

  void hide_unseen(KeySpan keys, Floats* scores) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      for (int i = 0; i < vectors_; ++i, ++scores) {
        *scores = (begin_[i] <= key) & (key < end_[i]) ? *scores : splat(-INFINITY);
      }
    }
  }

  // For one vector of rows. Returns the factor for what they have summed so far.
  Floats to_weights(int vector, int count, Floats* scores) {
    const int step = vectors_;
    Floats top = top_[vector], sum{};
    // A NaN does not reach the maximum, but it does reach the sums.
    for (int i = vector; i < count * step; i += step) top = scores[i] > top ? scores[i] : top;
    for (int i = vector; i < count * step; i += step) {
      sum += scores[i] = exp2((scores[i] - top) * kLog2E);
    }
    const Floats rescale = exp2((top_[vector] - top) * kLog2E);
    top_[vector] = top, sum_[vector] = multiply_add(sum_[vector], rescale, sum);
    return rescale;
  }

  Floats top_[kPanelVectors], sum_[kPanelVectors];
  Ints begin_[kPanelVectors], end_[kPanelVectors];  // What each row sees.
  Floats *queries_, *outputs_;                      // A row of vectors for each channel.
  KeySpan seen_by_any_, seen_by_all_;
  int first_, count_, vectors_;
};

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
