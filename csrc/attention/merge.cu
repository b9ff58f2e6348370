// The kernel that merges the pieces of each sequence, in a fixed order.
#include "attention/merge.cuh"

#include "attention/results.cuh"

namespace tvm_kernels::cuda {
namespace {

constexpr int kMergeThreads = 128;

/// For sequences that are cut by length, the lanes that share out the pieces for one vector.
TK_INLINE int fixed_lanes_log2(const ScratchLayout& layout) {
  int log2 = 0;
  while (log2 < 5 && 16 << log2 < layout.piece_limit) ++log2;
  return log2;
}

struct MergePlan {
  SchedulePlan schedule;
  Divisor job_blocks, row_vectors, rows;
};

/// A vector is 8 outputs. The kernel before this one had waited before it let this one start, so
/// the lengths and other inputs are final, and the next kernel may start at once.
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ AttentionParams p,
                 const __grid_constant__ MergePlan plan) {
  constexpr int kInFlight = Merger::kBatch;
  const auto& [schedule, job_blocks, row_vectors, rows] = plan;
  const int index = job_blocks.divide(blockIdx.x);
  const int warp =
      ((blockIdx.x - index * job_blocks.value) * kMergeThreads + threadIdx.x) / kWarpSize;
  const int warps = job_blocks.value * (kMergeThreads / kWarpSize);
  release_next_kernel();
  const MergeJob job = find_merge_job(p, schedule, index);
  if (job.pieces < 2) return wait_for_previous_kernel();

  const int vectors = int(p.layout.slot_rows) * row_vectors.value,
            each = ceil_div(vectors, job.parts);
  const int end = min(vectors, (job.part + 1) * each);
  // As many lanes on a vector as leave every vector of the job its own.
  const int lanes_log2 =
      schedule.cut == Cut::kByLength
          ? fixed_lanes_log2(p.layout)
          : min(31 - __clz(max(min(warps * kWarpSize / each, job.parts / 2), 1)), 5);
  const int lanes = 1 << lanes_log2, warp_vectors = kWarpSize >> lanes_log2;
  const int first_piece = lane_index() >> (5 - lanes_log2);
  const int slot_floats = int(p.layout.slot_rows) * p.kv.head_size;
  for (int start = job.part * each + warp * warp_vectors; start < end;
       start += warps * warp_vectors) {
    const int vector = min(start + (lane_index() & (warp_vectors - 1)), end - 1),
              slot_row = row_vectors.divide(vector);
    const int head = rows.divide(slot_row);
    const FinalVector target(p, job.sequence, head, slot_row - head * p.rows,
                             8 * (vector - slot_row * row_vectors.value));
    const float* outputs = p.layout.output(p.scratch, 0, 0) + 8 * vector;
    const float* lses = p.layout.lse(p.scratch, 0, slot_row);
    wait_for_previous_kernel();
    Merger merger;
    for (int i = first_piece; i < job.pieces; i += kInFlight * lanes) {
      Array<Array<Array<float, 4>, 2>, kInFlight> values{};
      auto lse = filled<Array<Array<float, 1>, kInFlight>>(-INFINITY);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int piece = i + k * lanes;
        const uint64 slot = uint32(piece ? job.next_slot + piece - 1 : job.first_slot);
        load_if(piece < job.pieces, lse[k], lses + slot * uint32(p.layout.slot_rows));
        load_if(piece < job.pieces, values[k][0], outputs + slot * uint32(slot_floats));
        load_if(piece < job.pieces, values[k][1], outputs + slot * uint32(slot_floats) + 4);
      }
      merger.add(bit_cast<Array<Array<float, 8>, kInFlight>>(values),
                 bit_cast<Array<float, kInFlight>>(lse));
    }
    merger.join_lanes(warp_vectors);
    if (first_piece == 0 && start + lane_index() < end) target.store(merger.result());
  }
  wait_for_previous_kernel();  // So that this kernel's end implies that one's.
}

}  // namespace

void launch_merge(const AttentionParams& p, const SchedulePlan& schedule,
                  const Launcher& launcher) {
  if (!schedule.merges) return;
  const int row_vectors = p.kv.head_size / 8;
  const bool by_length = schedule.cut == Cut::kByLength;
  const int lanes_log2 = by_length ? fixed_lanes_log2(p.layout) : 0;
  const int64_t jobs = by_length ? p.batch : schedule.shares.value;
  // Few enough blocks to be resident beside the kernels before and after.
  const int64_t most = launcher.device().multiprocessors * (by_length && p.batch >= 8 ? 4 : 2);
  const int blocks = std::clamp<int64_t>(
      most / jobs, 1,
      ceil_div<int64_t>(p.layout.slot_rows * row_vectors << lanes_log2, kMergeThreads));
  const MergePlan plan{schedule, Divisor::of(blocks), Divisor::of(row_vectors),
                       Divisor::of(p.rows)};
  launcher.launch(merge_kernel, {jobs * blocks, kMergeThreads}, [] { return "merge"; }, p, plan);
}

}  // namespace tvm_kernels::cuda
