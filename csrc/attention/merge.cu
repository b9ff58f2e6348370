// The kernel that merges the pieces of each sequence, in a fixed order.
#include "attention/merge.cuh"

#include "attention/results.cuh"

namespace tvm_kernels::cuda {
namespace {

constexpr int kMergeWarps = 4, kMergeThreads = kMergeWarps * kWarpSize;

struct MergePlan {
  SchedulePlan schedule;
  Divisor job_warps, row_vectors, rows;
};

/// The 2^lanes_log2 lanes of a warp that share out the pieces for one vector of 8 outputs.
struct Gather {
  const AttentionParams& p;
  const MergeJob& job;
  int lanes_log2;

  TK_DEVICE int lane() const { return lane_index() >> (5 - lanes_log2); }
  TK_DEVICE int warp_vectors() const { return kWarpSize >> lanes_log2; }

  TK_DEVICE Attended in_turns(int slot_row, int vector) const {
    constexpr int kInFlight = Merger::kBatch;
    const int lanes = 1 << lanes_log2;
    const float* outputs = p.layout.output(p.scratch, 0, 0) + 8 * vector;
    const float* lses = p.layout.lse(p.scratch, 0, slot_row);
    wait_for_previous_kernel();
    Merger merger;
    for (int i = lane(); i < job.pieces; i += kInFlight * lanes) {
      Array<Array<Array<float, 4>, 2>, kInFlight> values{};
      auto lse = filled<Array<Array<float, 1>, kInFlight>>(-INFINITY);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int piece = i + k * lanes;
        const uint32 slot = piece ? job.next_slot + piece - 1 : job.first_slot;
        const uint64 offset = uint64(slot) * uint32(p.layout.slot_floats);
        load_if(piece < job.pieces, lse[k], lses + offset);
        load_if(piece < job.pieces, values[k][0], outputs + offset);
        load_if(piece < job.pieces, values[k][1], outputs + offset + 4);
      }
      merger.add(bit_cast<Array<Array<float, 8>, kInFlight>>(values),
                 bit_cast<Array<float, kInFlight>>(lse));
    }
    merger.join_lanes(warp_vectors());
    return merger.result();
  }

  /// By the tree of piece_tree.cuh. A subtree stands in for its first piece, and its others are
  /// empty. The lanes take 4 pieces each, in up to four rounds.
  TK_DEVICE Attended by_tree(int slot_row, int column) const {
    static_assert(ScratchLayout::kMostPieces <= 4 * 4 * kWarpSize);
    const int round = 4 << lanes_log2;
    Attended all{{}, -INFINITY};
    TK_NO_UNROLL
    for (int half = 0; half < job.pieces; half += 2 * round) {
      Attended two{{}, -INFINITY};
      TK_NO_UNROLL
      for (int first = half; first < min(half + 2 * round, job.pieces); first += round)
        two = join(two, join_round(first + 4 * lane(), slot_row, column));
      all = join(all, two);
    }
    return all;
  }

 private:
  TK_DEVICE Attended join_round(int first, int slot_row, int column) const {
    SlotVector places[4];
#pragma unroll
    for (int k = 0; k < 4; ++k)
      places[k] = {p, job.runs.slot_at(p.layout, job.sequence, first + k), slot_row, column};
    wait_for_previous_kernel();
    Attended parts[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) parts[k] = places[k].read();
    Attended own = join(join(parts[0], parts[1]), join(parts[2], parts[3]));
    TK_NO_UNROLL
    for (int step = warp_vectors(); step < kWarpSize; step *= 2) {
      const auto other = [&](float v) { return __shfl_xor_sync(kAllLanes, v, step); };
      own = join(own, {map(own.values, other), other(own.lse)});
    }
    return own;
  }
};

/// The kernel before this one had waited before it let this one start, so the lengths and other
/// inputs are final, and the next kernel may start at once. Without the bound on blocks, the
/// assembler saves registers by waiting for the loads one after another.
template <Cut kCut>
__global__ void __launch_bounds__(kMergeThreads, kCut == Cut::kByLength ? 5 : 7)
    merge_kernel(const __grid_constant__ AttentionParams p,
                 const __grid_constant__ MergePlan plan) {
  const auto& [schedule, job_warps, row_vectors, rows] = plan;
  const int grid_warp = blockIdx.x * kMergeWarps + threadIdx.x / kWarpSize, warps = job_warps.value;
  const int share = job_warps.divide(grid_warp), warp = grid_warp - share * warps;
  release_next_kernel();
  __shared__ int sums[kMergeThreads];
  Schedule line(p, schedule, share);
  if (p.batch > 1 && p.batch <= FewLengths::kMost && p.has_plain_sequences()) {
    line.find(FewLengths::of(p, [&](int i) { return read_small_index(p.seq_lens, i, 0); }));
  } else {
    line.find(sums);
  }
  const MergeJob job = line.merge_job<kCut>();
  // One block's wait is enough. The others make room for blocks that have not started.
  if (job.pieces < 2) return blockIdx.x == 0 ? wait_for_previous_kernel() : void();

  const int vectors = int(p.layout.slot_rows) * row_vectors.value,
            each = ceil_div(vectors, job.parts);
  const int end = min(vectors, (job.part + 1) * each);
  // As many lanes on a vector as the tree needs, or as leave every vector of the job its own.
  const int lanes_log2 = kCut == Cut::kByLength
                             ? 32 - __clz((job.pieces - 1) / 4)
                             : 31 - __clz(max(min(warps * kWarpSize / each, job.parts / 2), 1));
  const Gather gather{p, job, min(lanes_log2, 5)};
  const int warp_vectors = gather.warp_vectors();
  for (int start = job.part * each + warp * warp_vectors; start < end;
       start += warps * warp_vectors) {
    const int vector = min(start + (lane_index() & (warp_vectors - 1)), end - 1),
              slot_row = row_vectors.divide(vector);
    const int head = rows.divide(slot_row), column = 8 * (vector - slot_row * row_vectors.value);
    const FinalVector target(p, job.place, head, slot_row - head * p.rows, column);
    const Attended result = kCut == Cut::kByLength ? gather.by_tree(slot_row, column)
                                                   : gather.in_turns(slot_row, vector);
    if (gather.lane() == 0 && start + lane_index() < end) target.store(result);
  }
  wait_for_previous_kernel();  // So that this kernel's end implies that one's.
}

}  // namespace

void launch_merge(const AttentionParams& p, const SchedulePlan& schedule, const Launcher& launcher,
                  Room room) {
  if (!schedule.merges) return;
  const int row_vectors = p.value_size() / 8;
  const bool by_length = schedule.cut == Cut::kByLength;
  const int64_t jobs = schedule.shares.value;
  const int64_t vectors = p.layout.slot_rows * row_vectors;
  // With room, few enough blocks to be resident beside the kernels before and after. Without, more,
  // unless few rows in very many parts would leave most of their warps idle.
  const bool is_thin = jobs >= kWarpSize * p.batch && vectors <= 8 * kMergeThreads;
  const int blocks_per_multiprocessor = room == Room::kSome || is_thin ? 2 : 4;
  // Unused shared memory keeps them from crowding onto the multiprocessors that are free first.
  const int shared_bytes =
      room == Room::kSome
          ? 0
          : launcher.device().shared_bytes_per_block / blocks_per_multiprocessor - 2048;
  const int blocks =
      std::clamp<int64_t>(launcher.device().multiprocessors * blocks_per_multiprocessor / jobs, 1,
                          ceil_div<int64_t>(vectors, kMergeThreads));
  // Every block reads all lengths, so with very many of both, the jobs share blocks.
  constexpr int64_t kMostLengthsRead = 1 << 21;
  const int warps = std::clamp<int64_t>(kMostLengthsRead * kMergeWarps / (jobs * p.batch), 1,
                                        blocks * kMergeWarps);
  const MergePlan plan{schedule, Divisor::of(warps), Divisor::of(row_vectors), Divisor::of(p.rows)};
  launcher.launch(
      by_length ? merge_kernel<Cut::kByLength> : merge_kernel<Cut::kByShare>,
      {ceil_div<int64_t>(jobs * warps, kMergeWarps), kMergeThreads, 1, 1, shared_bytes},
      [&] { return by_length ? "merge by tree" : "merge"; }, p, plan);
}

}  // namespace tvm_kernels::cuda
