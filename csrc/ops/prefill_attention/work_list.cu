// The first launch of a packed call, of one block. It checks the sequences' indices, and ranks them
// by length. Their order within a bucket varies, and changes no result.
#include <tvm_kernels/device/dependency.cuh>

#include "ops/prefill_attention/work.cuh"

namespace tvm_kernels::cuda {
namespace {

constexpr int kThreads = 1024, kBuckets = 128;

// The largest value of the threads up to this one, and of all in earlier calls.
class RunningMax {
 public:
  TK_DEVICE int operator()(int value) {
    __shared__ int tops[kWarpSize];
    const int warp = threadIdx.x / kWarpSize;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2)
      value = max(value, __shfl_up_sync(kAllLanes, value, step));
    __syncthreads();  // An earlier call's tops may still be read.
    if (lane_index() == kWarpSize - 1) tops[warp] = value;
    __syncthreads();
    const int top = tops[lane_index()];
    value = max(max(value, earlier_), __reduce_max_sync(kAllLanes, lane_index() < warp ? top : 0));
    earlier_ = max(earlier_, __reduce_max_sync(kAllLanes, top));
    return value;
  }

 private:
  int earlier_ = 0;
};

// Entry i ends at offset i, so entry 0 is the padding before the first sequence. A row belongs to
// one entry whatever the offsets are: each counts as the largest so far.
TK_DEVICE void describe_sequences(const PrefillParams& p, WorkList& list) {
  RunningMax running_max;
  for (int first = 0; first < p.batch + 2; first += kThreads) {
    const int i = first + threadIdx.x, b = i - 1;
    const bool is_sequence = b >= 0 && b < p.batch;
    const auto offset = [&](int at) {
      return at < 0 ? 0 : at > p.batch ? p.queries : read_small_index(p.q_offsets, at, 0);
    };
    const int given_begin = offset(b), given_end = offset(i);
    int first_key = 0, key_end = 0;
    if (is_sequence) {
      first_key = read_small_index(p.k_offsets, b, 0);
      key_end =
          p.k_offsets ? read_small_index(p.k_offsets, i, 0) : read_small_index(p.seq_lens, b, 0);
    }
    const int begin = running_max(min(max(given_begin, 0), p.queries));
    const int end = min(max(given_end, begin), p.queries);
    const bool has_keys = first_key >= 0 && first_key <= key_end && key_end <= p.keys;
    if (i >= p.batch + 2) break;
    WorkList::Entry& entry = list.entries[i];
    entry.sequence = {is_sequence ? b : 0, begin, end - begin, has_keys ? first_key : 0,
                      has_keys ? key_end - first_key : 0};
    entry.is_valid = !is_sequence || (begin == given_begin && end == given_end && has_keys);
  }
}

TK_DEVICE void check_pages(const PrefillParams& p, WorkList& list) {
  const int lanes = max(kThreads >> (32 - __clz(max(p.batch, 1) - 1)), 8);
  for (int b = threadIdx.x / lanes; b < p.batch; b += kThreads / lanes) {
    const PrefillSequence s = list.entries[b + 1].sequence;
    if (s.queries == 0 || s.keys == 0) continue;
    const int last = p.page_size.divide(s.keys - 1);
    bool is_bad = false;
#pragma unroll 8
    for (int i = p.page_size.divide(p.seen_by(s, 0).begin) + threadIdx.x % lanes; i <= last;
         i += lanes)
      is_bad |= uint32(p.page_of(b, i)) >= uint32(p.pages);
    if (is_bad) list.entries[b + 1].is_valid = false;
  }
}

// A counting sort, with four buckets to each doubling. A count has sequences in its high half, and
// their works in its low one.
TK_DEVICE void rank_sequences(const PrefillParams& p, const Tiling& tiling, WorkList& list) {
  __shared__ uint64 counts[kBuckets];
  const auto count_each = [&](auto f) {
    for (int i = threadIdx.x; i < p.batch + 2; i += kThreads) {
      const PrefillSequence& s = list.entries[i].sequence;
      const int bucket = kBuckets - 1 - ((__float_as_int(s.keys + 1) >> 21) - 4 * 127);
      f(i, atomicAdd(counts + bucket,
                     uint64(1) << 32 | tiling.tiles_of(s.queries) * tiling.head_tiles));
    }
    __syncthreads();
  };
  if (threadIdx.x < kBuckets) counts[threadIdx.x] = 0;
  __syncthreads();
  count_each([](int, uint64) {});
  uint64 before = 0;
  for (int i = 0; threadIdx.x <= kBuckets && i < threadIdx.x; ++i) before += counts[i];
  __syncthreads();
  if (threadIdx.x < kBuckets) counts[threadIdx.x] = before;
  if (threadIdx.x == kBuckets) list.works = uint32(before), list.claimed = 0;
  __syncthreads();
  count_each([&](int i, uint64 place) {
    list.entries[place >> 32].ranked = i, list.entries[place >> 32].first_work = uint32(place);
  });
}

__global__ void __launch_bounds__(kThreads)
    work_list_kernel(const __grid_constant__ PrefillParams p, Tiling tiling) {
  WorkList& list = WorkList::of(p);
  wait_for_previous_kernel();
  release_next_kernel();
  describe_sequences(p, list);
  rank_sequences(p, tiling, list);
  if (p.page_table) check_pages(p, list);
}

}  // namespace

void launch_work_list(const PrefillParams& p, const Tiling& tiling, const Launcher& launcher) {
  if (!p.q_offsets) return;
  launcher.launch(work_list_kernel, {1, kThreads}, [] { return "work_list"; }, p, tiling);
}

}  // namespace tvm_kernels::cuda
