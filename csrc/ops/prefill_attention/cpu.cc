// Threads take blocks as they become free. A block is a few panels of one KV head's rows in one
// sequence, which go through its keys side by side, so that each tile is converted once for all.
#include <atomic>
#include <span>
#include <vector>

#include "ops/prefill_attention/cpu_panel.h"
#include "ops/prefill_attention/host_indices.h"

namespace tvm_kernels::cpu {
namespace {

using Params = PrefillParams;

constexpr int kMaxPanels = 16;
// Of a block's queries and outputs. More would save conversions, and leave an L2 of 512 KB.
constexpr int kBlockBytes = 256 << 10;

void attend_block(const KvHeadRows& rows, int first, int count) {
  const Params& p = rows.p;
  const int panel_count = ceil_div(count, kPanelWidth);
  const int panel_vectors = QueryPanel::vectors_needed(p);
  const int tile_vectors = FloatTile::floats_needed(p) / kLanes;
  static thread_local std::vector<Floats> memory;
  memory.resize(std::max<size_t>(memory.size(), tile_vectors + panel_count * panel_vectors));

  FloatTile tile(p, reinterpret_cast<float*>(memory.data()));
  QueryPanel storage[kMaxPanels];
  const std::span panels(storage, panel_count);
  for (int i = 0; i < panel_count; ++i) {
    panels[i].start(rows, first + i * kPanelWidth, std::min(count - i * kPanelWidth, kPanelWidth),
                    memory.data() + tile_vectors + i * panel_vectors);
  }
  const KeySpan keys = rows.seen_by_any(first, count);
  for (int key = keys.begin; key < keys.end; key = tile.span.end) {
    tile.load(p, rows.s, rows.head, {key, std::min(round_up(key + 1, kTileKeys), keys.end)});
    for (QueryPanel& panel : panels) panel.attend(rows, tile);
  }
  for (const QueryPanel& panel : panels) panel.finish(rows);
}

// As many as fit the cache, or fewer until every thread can have several blocks.
int rows_per_block(const Params& p) {
  const Work work = p.cpu_work();
  const int64_t fitting = kBlockBytes / (QueryPanel::vectors_needed(p) * sizeof(Floats));
  const int threads = threads_for(work);
  const int64_t shared = threads == 1 ? fitting : work.items / (4 * threads * kPanelWidth);
  return kPanelWidth * std::clamp<int64_t>(std::min(fitting, shared), 1, kMaxPanels);
}

void attend_all(const Params& p) {
  const int64_t block_rows = rows_per_block(p);
  std::vector<int64_t> starts(p.batch + 1);  // Each sequence's first block.
  for (int b = 0; b < p.batch; ++b) {
    const int64_t rows = host_sequence(p, b).queries * p.group.value;
    starts[b + 1] = starts[b] + p.kv_heads * ceil_div(rows, block_rows);
  }
  std::atomic<int64_t> next = 0;
  parallel_for(p.cpu_work(), [&](int64_t, int64_t) {
    int b = 0;
    for (int64_t block; (block = next.fetch_add(1, std::memory_order_relaxed)) < starts.back();) {
      while (block >= starts[b + 1]) ++b;
      // A head's last blocks see the most keys, so they go first.
      const int64_t per_head = (starts[b + 1] - starts[b]) / p.kv_heads;
      const int64_t from_end = starts[b + 1] - 1 - block, first = from_end % per_head * block_rows;
      const KvHeadRows rows{p, host_sequence(p, b), int(from_end / per_head)};
      attend_block(rows, first, std::min(rows.s.queries * p.group.value - first, block_rows));
    }
  });
}

void fill_padding(const Params& p, int begin, int end) {
  parallel_for({end - begin, int64_t(p.q_heads) * p.value_size}, [&](int64_t from, int64_t to) {
    for (int token = begin + from; token < begin + to; ++token) {
      for (int head = 0; head < p.q_heads; ++head) {
        each_vector(Strided{}, 0, p.value_size, [&](Strided access, int64_t column) {
          access.store(p.out.at(0, token, head), column, Floats{});
        });
        if (p.lse) store_scalar(p.lse.at(0, token, head).data, -INFINITY);
      }
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const Params& p) {
  attend_all(p);
  if (!p.q_offsets) return;
  fill_padding(p, 0, read_index(p.q_offsets, 0));
  fill_padding(p, read_index(p.q_offsets, p.batch), p.queries);
}

}  // namespace tvm_kernels::cpu
