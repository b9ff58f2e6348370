#include <tvm_kernels/device/dependency.cuh>

#include <algorithm>

#include "cuda/row_access.cuh"
#include "cuda/runtime.h"
#include "ops/timestep_embedding/params.h"

namespace tvm_kernels::cuda {
namespace {

using Params = TimestepParams;

constexpr int kThreads = 128;

// Of a multiprocessor. The widest kernel's fill its registers: with room for more, blocks would be
// spread unevenly beside those of the kernel before. Narrow stores are faster from fewer blocks.
template <int kRun>
constexpr int kBlocks = kRun > 1 ? 6 : 4;

// Of any dtype but float32.
TK_DEVICE double load_timestep(const Row& t) {
  const auto read = [&]<class T>(Tag<T>) { return *reinterpret_cast<T*>(t.data); };
  switch (t.dtype) {  // clang-format off
    case DType::kFloat16: return cast<float>(read(Tag<float16>{}));
    case DType::kBFloat16: return cast<float>(read(Tag<bfloat16>{}));
    case DType::kFloat8E4M3: return cast<float>(read(Tag<float8_e4m3>{}));
    case DType::kFloat8E5M2: return cast<float>(read(Tag<float8_e5m2>{}));
    default: return with_integer_or_double(t.dtype, [&](auto tag) { return double(read(tag)); });
  }  // clang-format on
}

struct TimestepPlan {
  int64_t row_threads;
  Divisor row_of_thread;  // All zeros, and so is its quotient, where the threads share one row.
  int rows;               // Side by side.
  double small_t;         // Below this, all angles are less than 2^51 half-turns.
  // In bytes: from a thread's run to its next, from its row to its next if the rows are flat, and
  // from the start of a row.
  int64_t run_step, t_step, out_step, sin_offset, cos_offset, pad_offset;
};

// Both leave what is beyond whole turns, exactly. The additions spare the unit for conversions,
// which `sincospif` keeps busy.
TK_DEVICE float reduce_angle(double half_turns) {
  return fma(-2.0, rint(0.5 * half_turns), half_turns);
}
TK_DEVICE float reduce_small_angle(double half_turns) {
  constexpr double kRoundsToEven = 0x1.8p53;
  return half_turns + (kRoundsToEven - (half_turns + kRoundsToEven));
}

// A thread's N frequencies, in runs of kRun neighbours that are stored as aligned vectors. It keeps
// them for all of its rows, as they cost more than a row does.
template <int N, int kRun>
class Frequencies {
 public:
  TK_DEVICE Frequencies(const Params& p, const TimestepPlan& plan, int64_t thread)
      : p_(p), plan_(plan), pads_(thread == 0 && p.rows.width % 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int64_t column = (thread + i / kRun * plan.row_threads) * kRun + i % kRun;
      values_[i] = p.frequency(column);
      if (i % kRun == 0) runs_ += column < p.half;
    }
  }

  // `out` is at the column of the first frequency.
  TK_DEVICE void embed(double t, char* out) const {
    const Array<double, N> half_turns = values_ * t;
    const Array<float, N> angles =
        N > 1 && fabs(t) < plan_.small_t
            ? map(
                  half_turns, [](double angle) { return reduce_small_angle(angle); })
            : map(half_turns, [](double angle) { return reduce_angle(angle); });
    Array<float, N> sines, cosines;
#pragma unroll
    for (int i = 0; i < N; ++i) sincospif(angles[i], &sines[i], &cosines[i]);
    with_float_type(p_.out.dtype, [&]<class T>(Tag<T>) {
      store_runs(out + plan_.sin_offset, cast<T>(sines));
      store_runs(out + plan_.cos_offset, cast<T>(cosines));
      if (kRun == 1 && pads_)
        store(reinterpret_cast<T*>(out + plan_.pad_offset), cast<T>(Array<float, 1>{}));
    });
  }

 private:
  template <class T>
  TK_DEVICE void store_runs(char* target, const Array<T, N>& values) const {
    const auto runs = bit_cast<Array<Array<T, kRun>, N / kRun>>(values);
#pragma unroll
    for (int i = 0; i < runs.kSize; ++i, target += plan_.run_step) {
      if (i < runs_) store(reinterpret_cast<T*>(target), runs[i]);
    }
  }

  const Params& p_;
  const TimestepPlan& plan_;
  const bool pads_;  // An odd row's last column.
  int runs_ = 0;     // That lie in the row.
  Array<double, N> values_;
};

// Threads are numbered across rows, so that no width leaves them idle.
template <int N, int kRun>
__global__ void __launch_bounds__(kThreads, kBlocks<kRun>)
    embedding_kernel(const __grid_constant__ Params p, const __grid_constant__ TimestepPlan plan) {
  // The set-up is most of a small call, so the next kernel's may run beside it.
  if constexpr (N == 1) release_next_kernel();
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= plan.rows * plan.row_threads) return;
  int64_t row = plan.row_of_thread.divide(thread);
  const int64_t own = thread - row * plan.row_threads;
  const Frequencies<N, kRun> frequencies(p, plan, own);
  Row t, out;
  const auto find_row = [&] {
    p.rows.at_row(row, [&](const RowIndex& at) { t = p.t[at], out = p.out[at]; });
    out.data = out.address(own * kRun);
  };
  find_row();
  if (own == 0) prefetch_l2(t.data);
  wait_for_previous_kernel();
  release_next_kernel();

  // A float32 timestep is loaded a row ahead.
  const bool is_float = p.t.dtype == DType::kFloat32;
  Array<float, 1> next{};
  load_if(is_float, next, reinterpret_cast<const float*>(t.data));
#pragma unroll 1
  for (bool has_more = true; has_more;) {
    const double timestep = __builtin_expect(is_float, 1) ? next[0] : load_timestep(t);
    char* target = out.data;
    has_more = (row += plan.rows) < p.rows.count;
    t.data += plan.t_step, out.data += plan.out_step;
    if (__builtin_expect(p.rows.axes > 1, 0) && has_more) find_row();
    load_if(is_float && has_more, next, reinterpret_cast<const float*>(t.data));
    frequencies.embed(timestep, target);
  }
}

template <int N, int kRun>
void launch(const Params& p, const Launcher& launcher) {
  const int wave = launcher.device().multiprocessors * kBlocks<kRun> * kThreads;
  const int64_t row_threads = std::max<int64_t>(ceil_div<int64_t>(p.half, N), 1);
  const int rows = std::clamp<int64_t>(wave / row_threads, 1, p.rows.count);
  const TimestepPlan plan{.row_threads = row_threads,
                          .row_of_thread = rows > 1 ? Divisor::of(row_threads) : Divisor{},
                          .rows = rows,
                          .small_t = N > 1 ? 0x1p51 / std::max(std::abs(p.frequency(0)),
                                                               std::abs(p.frequency(p.half - 1)))
                                           : 0,
                          .run_step = row_threads * kRun * p.out.step,
                          .t_step = rows * p.t.stride[0],
                          .out_step = rows * p.out.stride[0],
                          .sin_offset = p.sin_column * p.out.step,
                          .cos_offset = p.cos_column * p.out.step,
                          .pad_offset = 2 * p.half * p.out.step};
  launcher.launch(
      embedding_kernel<N, kRun>, {ceil_div<int64_t>(rows * row_threads, kThreads), kThreads},
      [] { return concat("embedding<", N, kRun > 1 ? ", aligned>" : ">"); }, p, plan);
}

}  // namespace

template <>
void run(const Params& p, const Launcher& launcher) {
  // A small call is decided by one thread's latency, so it spreads as thinly as it can.
  if (p.rows.count * p.half <= launcher.device().resident_threads() / 2)
    return launch<1, 1>(p, launcher);
  if (p.rows.width % 8 == 0 && hold_vectors(4, p.out)) return launch<8, 4>(p, launcher);
  launch<4, 1>(p, launcher);
}

}  // namespace tvm_kernels::cuda
