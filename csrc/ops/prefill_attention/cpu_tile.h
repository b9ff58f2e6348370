// A tile of one head's keys and values as floats, wherever and however they are stored.
#pragma once

#include "cpu/panel_product.h"
#include "cpu/row_access.h"
#include "ops/prefill_attention/params.h"

namespace tvm_kernels::cpu {
inline namespace TK_ISA {

/// Tiles start at multiples of this, so a query meets the same ones in every call.
constexpr int kTileKeys = 64;

/// `to` has room for `size`, rounded up to whole vectors.
[[gnu::noinline]] inline void widen_row(Row row, int size, float* to) {
  with_cache_format(row.dtype, [&]<class Format>(Format format) {
    int column = 0;
    if (row.step == sizeof(typename Format::Stored) / kLanes) {
      for (; column + kLanes <= size; column += kLanes) {
        write(to + column, Packed<Format>::load(row, column));
      }
    }
    for (; column < size; column += kLanes) {
      write(to + column, Strided{std::min(size - column, kLanes)}.load_as(format, row, column));
    }
  });
}

class FloatTile {
 public:
  static int floats_needed(const PrefillParams& p) {
    return kRows * (pitch(p.head_size) + pitch(p.value_size));
  }

  FloatTile(const PrefillParams& p, float* memory)
      : key_pitch(pitch(p.head_size)),
        value_pitch(pitch(p.value_size)),
        keys_(memory),
        values_(memory + kRows * key_pitch) {}

  /// Reads no key outside `keys`, which are 1 to kTileKeys.
  void load(const PrefillParams& p, const PrefillSequence& s, int head, KeySpan keys) {
    span = keys;
    const int count = keys.end - keys.begin;
    Row k[kTileKeys], v[kTileKeys];
    for (int i = 0; i < count; ++i) {
      int page = s.index, token = s.first_key + keys.begin + i;
      if (p.page_table) {
        const int entry = p.page_size.divide(token);
        page = p.page_of(s.index, entry), token -= entry * p.page_size.value;
      }
      k[i] = p.k.at(page, token, head), v[i] = p.v.at(page, token, head);
    }
    for (int i = -kRowsAhead; i < count; ++i) {
      if (const int ahead = i + kRowsAhead; ahead < count) {
        prefetch(k[ahead], p.head_size), prefetch(v[ahead], p.value_size);
      }
      if (i < 0) continue;
      widen_row(k[i], p.head_size, keys_ + i * key_pitch);
      widen_row(v[i], p.value_size, values_ + i * value_pitch);
    }
  }

  /// A product may read on, up to its multiple of rows. What lies there is stale.
  const float* key(int position) const { return keys_ + (position - span.begin) * key_pitch; }
  const float* value(int position) const { return values_ + (position - span.begin) * value_pitch; }

  KeySpan span{};
  const int key_pitch, value_pitch;

 private:
  static constexpr int kRows = kTileKeys + kProductRows;
  // A head's rows lie far apart, so the processor's own prefetcher does not find the next.
  static constexpr int kRowsAhead = 4;

  // An odd count of cache lines spreads a column over all sets of the cache.
  static int pitch(int size) { return round_up(size, 16) | 16; }

  TK_INLINE static void prefetch(const Row& row, int size) {
    if (row.step > 4) return;
    for (int i = 0; i < size * row.step; i += 64) __builtin_prefetch(row.data + i);
  }

  float *keys_, *values_;
};

}  // namespace TK_ISA
}  // namespace tvm_kernels::cpu
