// Offsets, lengths and page ids that lie in the host's memory, where a bad one can be an error.
#pragma once

#include "ops/prefill_attention/params.h"

namespace tvm_kernels {

/// Its offsets and its length have been checked.
inline PrefillSequence host_sequence(const PrefillParams& p, int b) {
  if (!p.q_offsets) return {b, 0, p.queries, 0, p.keys};
  const int first_query = read_index(p.q_offsets, b);
  const int queries = read_index(p.q_offsets, b + 1) - first_query;
  if (p.seq_lens) return {b, first_query, queries, 0, int(read_index(p.seq_lens, b))};
  const int first_key = read_index(p.k_offsets, b);
  return {b, first_query, queries, first_key, int(read_index(p.k_offsets, b + 1) - first_key)};
}

inline void check_offsets(const char* name, const Row& offsets, int batch, const char* array,
                          int rows) {
  int64_t least = 0;
  for (int b = 0; b <= batch; ++b) {
    const int64_t offset = read_index(offsets, b);
    if (offset < least || offset > rows) {
      value_error(name, "[", b, "] is ", offset, ", expected ", least,
                  b > 0 ? " (the offset before it)" : "", " to ", rows, " (the rows of ", array,
                  ")");
    }
    least = offset;
  }
}

inline void check_pages(const PrefillParams& p, int b) {
  if (const int64_t length = read_index(p.seq_lens, b); length < 0 || length > p.keys) {
    value_error("seq_lens[", b, "] is ", length, ", expected 0 to ", p.keys,
                " (what its pages can hold)");
  }
  const PrefillSequence s = host_sequence(p, b);
  if (!p.page_table || s.queries == 0 || s.keys == 0) return;
  Row pages = p.page_table;
  pages.data += b * p.page_table_stride;
  const int last = p.page_size.divide(s.keys - 1);
  for (int i = p.page_size.divide(p.seen_by(s, 0).begin); i <= last; ++i) {
    if (const int64_t page = read_index(pages, i); page < 0 || page >= p.pages) {
      value_error("page_table[", b, ", ", i, "] is ", page, ", expected 0 to ", p.pages - 1,
                  " (the pages of k_cache)");
    }
  }
}

inline void check_indices(const PrefillParams& p) {
  if (p.q_offsets) check_offsets("q_offsets", p.q_offsets, p.batch, "q", p.queries);
  if (p.k_offsets) {
    const char* name = p.k_offsets.data == p.q_offsets.data ? "q_offsets" : "k_offsets";
    check_offsets(name, p.k_offsets, p.batch, "k", p.keys);
  }
  for (int b = 0; p.seq_lens && b < p.batch; ++b) check_pages(p, b);
}

}  // namespace tvm_kernels
