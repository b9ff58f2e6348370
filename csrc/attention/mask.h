// Which keys each query of a sequence sees: lengths, padding, windows and trees of drafts.
#pragma once

#include <algorithm>

#include "core/kv_cache.h"

namespace tvm_kernels {

/// What one sequence attends to.
struct Sequence {
  int index;
  int place;   ///< On the first axis of q and of the results, or -1 if it is left alone.
  int start;   ///< The first position after the left padding.
  int first;   ///< No row sees a key before this one.
  int end;     ///< Its length; 0 if it is invalid, or has no token to attend from.
  int drafts;  ///< The rows of q that are tokens.
  bool is_valid;

  TK_INLINE int prefix() const { return end - drafts; }
};

struct AttentionMask {
  Row seq_lens, seq_starts, q_lens;
  Row draft_mask;  ///< Its first row.
  int64_t mask_sequence_stride, mask_row_stride;
  int drafts;
  int capacity;  ///< The longest sequence that the page table can describe.
  int window;    ///< 0 for none.
  /// The rows of a packed q, on a GPU, and else 0. `seq_starts` and `q_lens` then hold the row
  /// where each sequence begins and ends, and only those with exactly one are attended. Loads of
  /// their own would lengthen every search for a share.
  int packed_rows;

  /// Whether `seq_lens` alone describes them.
  TK_INLINE bool has_plain_sequences() const { return !q_lens && !seq_starts; }

  /// With a draft mask and a window, `first` may be too early: see `first_seen`.
  TK_INLINE Sequence sequence(int b) const {
    const int length = read_small_index(seq_lens, b, 0),
              count = read_small_index(q_lens, b, drafts);
    const int start = read_small_index(seq_starts, b, 0);
    const bool is_single =
        (unsigned(start) < unsigned(packed_rows)) & (unsigned(count) - start == 1);
    const int place = !packed_rows ? b : is_single ? start : -1;
    return sequence(b, place, length, packed_rows ? is_single : count, packed_rows ? 0 : start);
  }
  /// It has no branch, so that the loads for several sequences can overlap.
  TK_INLINE Sequence sequence(int b, int place, int length, int count, int padding) const {
    const bool is_valid = (unsigned(length) <= unsigned(capacity)) &
                          (unsigned(count) <= unsigned(drafts)) &
                          ((length == 0) | (length >= count));
    const bool is_empty = !is_valid | (length == 0) | (count == 0);
    length = is_empty ? 0 : length, count = is_empty ? 0 : count;
    const int start = std::min(std::max(padding, 0), length);
    const int earliest = length - count - (draft_mask ? 1 : 0);
    const int first = window ? std::max(start, earliest - window + 1) : start;
    return {b, place, start, first, length, count, is_valid};
  }

  TK_INLINE bool mask_allows(const Sequence& s, int draft, int other) const {
    return draft_mask.address(other)[s.index * mask_sequence_stride + draft * mask_row_stride];
  }

  TK_INLINE int position(const Sequence& s, int draft) const {
    if (!draft_mask) return s.prefix() + draft;
    int seen = 0;
    TK_NO_UNROLL
    for (int other = 0; other < s.drafts; ++other) seen += mask_allows(s, draft, other);
    return s.prefix() + seen - 1;
  }

  /// The first position inside a draft's window.
  TK_INLINE int window_start(const Sequence& s, int draft) const {
    return window ? position(s, draft) - window + 1 : -1;
  }

  /// Whether a draft, whose `window_start` is given, sees the key stored at position `key`.
  TK_INLINE bool sees(const Sequence& s, int draft, int window_start, int key) const {
    if (key < s.start || key >= s.end) return false;
    const int other = key - s.prefix();
    if (other < 0 || !draft_mask) return key >= window_start && other <= draft;
    return mask_allows(s, draft, other) && (!window || position(s, other) >= window_start);
  }

  /// The first key to read.
  TK_INLINE int first_seen(const Sequence& s) const {
    if (!draft_mask || !window) return s.first;
    int first = s.prefix();
    TK_NO_UNROLL
    for (int draft = 0; draft < s.drafts; ++draft) first = std::min(first, window_start(s, draft));
    return std::max(first, s.first);
  }

  /// The keys that every draft sees.
  struct Span {
    int begin, end;
    TK_INLINE bool holds(int first, int count) const {
      return first >= begin && first + count <= end;
    }
  };
  TK_INLINE Span seen_by_all(const Sequence& s) const {
    return {window ? std::max(s.start, s.end - window) : s.start,
            s.prefix() + (draft_mask || s.end == 0 ? 0 : 1)};
  }
};

}  // namespace tvm_kernels
