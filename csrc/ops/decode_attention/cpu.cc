// Threads take items as they become free. An item is a piece of a sequence, and a run of row blocks
// that go through its keys side by side, so that pages are read in order and once.
#include <atomic>
#include <span>
#include <vector>

#include "ops/decode_attention/cpu_block.h"

namespace tvm_kernels::cpu {
namespace {

using Params = AttentionParams;

constexpr int kMaxRun = 16;  // Row blocks in an item, whose state should stay in L1.

int64_t page_of(const Params& p, int sequence, int entry) {
  return p.page_table ? read_index(p.pages_of(sequence), entry) : sequence;
}

[[noreturn]] void refuse_lengths(const Params& p, int b) {
  const int64_t length = read_index(p.seq_lens, b);
  const int64_t drafts = p.q_lens ? read_index(p.q_lens, b) : p.drafts;
  if (drafts < 0 || drafts > p.drafts) {
    value_error("q_lens[", b, "] is ", drafts, ", expected 0 to ", p.drafts, " (the T of q)");
  }
  value_error("seq_lens[", b, "] is ", length, ", expected 0, or from ", drafts,
              " (its draft tokens) to ", p.capacity, " (what its pages can hold)");
}

void check_sequences(const Params& p) {
  for (int b = 0; b < p.batch; ++b) {
    const Sequence s = p.sequence(b);
    if (!s.is_valid) refuse_lengths(p, b);
    const int first = p.first_seen(s);
    if (first >= s.end) continue;
    for (int i = p.kv.page_size.divide(first); i <= p.kv.page_size.divide(s.end - 1); ++i) {
      if (const int64_t page = page_of(p, b, i); page < 0 || page >= p.kv.pages) {
        value_error("page_table[", b, ", ", i, "] is ", page, ", expected 0 to ", p.kv.pages - 1,
                    p.is_latent ? " (the pages of kv_cache)" : " (the pages of k_cache)");
      }
    }
  }
}

// How the sequences from `first` to `stop` are cut, which are as many as have slots. It never
// depends on the thread count.
struct Cut {
  Cut(const Params& p, int first) : p(p), first(first) {
    const ScratchLayout& layout = p.layout;
    limit = p.batch_invariant ? layout.piece_limit
                              : std::clamp<int64_t>(layout.slots / p.batch, 1, layout.piece_limit);
    max_pieces = std::min(limit, layout.max_pieces);
    stop =
        max_pieces == 1 ? p.batch : std::min<int64_t>(first + layout.slots / max_pieces, p.batch);
    for (int b = first; b < stop; ++b) {
      const Sequence s = p.sequence(b);
      all_tokens += s.end - s.first, all_pieces += pieces(s);
    }
  }

  int tokens(const Sequence& s) const { return p.layout.piece_tokens(s.end - s.first, limit); }
  int pieces(const Sequence& s) const { return std::max(ceil_div(s.end - s.first, tokens(s)), 1); }
  int64_t slot(int sequence, int piece) const {
    return int64_t(sequence - first) * max_pieces + piece;
  }

  const Params& p;
  int first, stop, limit, max_pieces;
  int64_t all_tokens = 0, all_pieces = 0;
};

void locate(const Params& p, int sequence, int first, int end, KeyTile& tile) {
  tile.first = first, tile.count = std::min(kTileTokens, end - first);
  for (int t = 0; t < kTileTokens; ++t) {
    const int key = std::min(first + t, end - 1), entry = p.kv.page_size.divide(key);
    const int64_t page = page_of(p, sequence, entry);
    tile.k[t] = p.kv.k.address(page, key - entry * p.kv.page_size.value, 0);
    tile.v[t] = p.kv.v.address(page, key - entry * p.kv.page_size.value, 0);
  }
}

// `output` is readable up to a whole vector.
void store_final(const Params& p, int sequence, int head, int row, const float* output, float lse) {
  RowResult result{p.kv.v.scale_of(head) * p.inverse_out_scale, lse * kLn2};
  if (p.sinks) result.join_sink(Strided{1}.load(p.sinks, p.query_head(head, row))[0]);
  const Row out = p.row_of(p.out, sequence, head, row);
  each_vector(Strided{}, 0, p.value_size(), [&](auto access, int64_t column) {
    const Floats values = read<Floats>(output + column) * result.factor;
    out.dtype == DType::kFloat8E4M3 ? access.store_as(Float8E4M3{}, out, column, values)
                                    : access.store(out, column, values);
  });
  if (p.lse) store_scalar(p.row_of(p.lse, sequence, head, row).data, result.lse);
}

template <int kRows>
void attend_piece(const Cut& cut, const Sequence& s, int piece, int first_block, int count) {
  using Block = RowBlock<kRows>;
  const Params& p = cut.p;
  const int blocks_per_head = ceil_div(p.rows, kRows),
            floats = Block::floats_needed(p.kv.head_size);
  static thread_local std::vector<Floats> memory;
  memory.resize(std::max<size_t>(memory.size(), count * floats / kLanes));
  Block blocks[kMaxRun];
  for (int i = 0; i < count; ++i) {
    const int block = first_block + i;
    blocks[i].start(p, s, block / blocks_per_head, block % blocks_per_head * kRows,
                    reinterpret_cast<float*>(memory.data()) + i * floats);
  }

  const auto attend = with_cache_format(
      p.kv.dtype, []<class Format>(Format) { return &Block::template attend<Format>; });
  const int begin = std::max(s.first + piece * cut.tokens(s), p.first_seen(s));
  const int end = std::min<int64_t>(s.first + int64_t(piece + 1) * cut.tokens(s), s.end);
  KeyTile tile, next;
  if (begin < end) locate(p, s.index, begin, end, next);
  for (int key = begin; key < end; key += kTileTokens) {
    tile = next;
    if (key + kTileTokens < end) locate(p, s.index, key + kTileTokens, end, next);
    for (int i = 0; i < count; ++i) {
      Block& block = blocks[i];  // Under UBSan, GCC 12 miscompiles `blocks[i].*attend`.
      (block.*attend)(p, s, tile, i + 1 < count ? tile : next, blocks[(i + 1) % count].head());
    }
  }

  for (const Block& block : std::span(blocks, count)) {
    block.finish(p, [&](int row, const float* output, float lse) {
      if (cut.pieces(s) == 1) return store_final(p, s.index, block.head(), row, output, lse);
      const int64_t slot = cut.slot(s.index, piece), slot_row = block.head() * p.rows + row;
      std::copy_n(output, p.value_size(), p.layout.output(p.scratch, slot, slot_row));
      *p.layout.lse(p.scratch, slot, slot_row) = lse;
    });
  }
}

template <int kRows>
void attend_all(const Cut& cut) {
  const Params& p = cut.p;
  const Work work = p.cpu_work(cut.stop - cut.first, cut.all_tokens);
  const int threads = threads_for(work), blocks = p.kv.heads * ceil_div(p.rows, kRows);
  // Shorter runs, until every thread can have a few items.
  int run = std::min(blocks, kMaxRun);
  while (threads > 1 && run > 1 && cut.all_pieces * ceil_div(blocks, run) < 4 * threads)
    run = ceil_div(run, 2);

  const int runs = ceil_div(blocks, run);
  const int64_t items = int64_t(cut.stop - cut.first) * cut.max_pieces * runs;
  std::atomic<int64_t> next_item = 0;
  parallel_for(work, [&](int64_t, int64_t) {
    for (int64_t item; (item = next_item.fetch_add(1, std::memory_order_relaxed)) < items;) {
      const Sequence s = p.sequence(cut.first + item / runs / cut.max_pieces);
      const int piece = item / runs % cut.max_pieces, first = item % runs * run;
      if (piece < cut.pieces(s))
        attend_piece<kRows>(cut, s, piece, first, std::min(run, blocks - first));
    }
  });
}

void merge_row(const Cut& cut, int sequence, int pieces, int slot_row) {
  const Params& p = cut.p;
  const auto lse_of = [&](int i) {
    return *p.layout.lse(p.scratch, cut.slot(sequence, i), slot_row);
  };
  float top = -FLT_MAX, total = 0;
  for (int i = 0; i < pieces; ++i) top = std::max(top, lse_of(i));
  float sum[kMaxLatentSize] = {};
  for (int i = 0; i < pieces; ++i) {
    const float weight = std::exp2(lse_of(i) - top);
    const float* part = p.layout.output(p.scratch, cut.slot(sequence, i), slot_row);
    for (int column = 0; column < p.value_size(); ++column) sum[column] += weight * part[column];
    total += weight;
  }
  const float inverse = total == 0 ? 0 : 1 / total;
  for (int column = 0; column < p.value_size(); ++column) sum[column] *= inverse;
  store_final(p, sequence, slot_row / p.rows, slot_row % p.rows, sum, top + std::log2(total));
}

void merge_all(const Cut& cut) {
  const Params& p = cut.p;
  const int64_t count = cut.stop - cut.first, slot_rows = p.layout.slot_rows;
  parallel_for({count * slot_rows, cut.all_pieces / count * p.value_size()}, [&](int64_t begin,
                                                                                 int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int sequence = cut.first + row / slot_rows, pieces = cut.pieces(p.sequence(sequence));
      if (pieces > 1) merge_row(cut, sequence, pieces, row % slot_rows);
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const Params& p) {
  check_sequences(p);
  for (int first = 0; first < p.batch;) {
    const Cut cut(p, first);
    p.rows == 1 ? attend_all<1>(cut) : attend_all<4>(cut);
    if (cut.all_pieces > cut.stop - first) merge_all(cut);
    first = cut.stop;
  }
}

}  // namespace tvm_kernels::cpu
