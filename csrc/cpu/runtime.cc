#include "cpu/runtime.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <fstream>

#include "cpu/arithmetic.h"

namespace tvm_kernels::cpu {
namespace {

// Waking a thread costs about as much as this many elements.
constexpr int64_t kCostPerThread = 16384;
constexpr int kMaxThreads = 1024;

// Whether this process is a fork that has not called exec: PF_FORKNOEXEC in proc(5)'s ninth field.
bool started_by_fork() {
  std::ifstream file("/proc/self/stat");
  const std::string stat(std::istreambuf_iterator<char>(file), {});
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return flags & 0x40;
}

// A forked child inherits OpenMP's pool without its threads, and would wait for them for ever. The
// pool may be another library's doing, and the fork may have come before this one was loaded.
bool forked = [] {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return started_by_fork();
}();

std::atomic<int> chosen_threads = 0;
std::atomic<int32_t (*)(uint32_t*)> thread_count_source = nullptr;
std::atomic<Isa> chosen_isa = best_isa();

}  // namespace

const char* name_of(Isa isa) {
  return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline";
}

Isa best_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

Isa current_isa() { return chosen_isa.load(std::memory_order_relaxed); }

void set_isa(std::string_view name) {
  for (int isa = 0; isa <= int(best_isa()); ++isa) {
    if (name != name_of(Isa(isa))) continue;
    chosen_isa = Isa(isa);
    return;
  }
  value_error("instruction set \"", name, "\" is not available; this CPU has up to \"",
              name_of(best_isa()), '"');
}

int thread_count() {
  if (forked) return 1;
  if (const int chosen = chosen_threads.load(std::memory_order_relaxed)) return chosen;
  const auto source = thread_count_source.load(std::memory_order_relaxed);
  uint32_t count = 0;
  return source && source(&count) == 0 ? count : omp_get_max_threads();
}

void follow_thread_count(int32_t (*source)(uint32_t*)) { thread_count_source = source; }

void set_thread_count(int64_t count) {
  if (count < 1 || count > kMaxThreads) {
    value_error("set_num_threads: n is ", count, ", expected 1 to ", kMaxThreads);
  }
  chosen_threads = count;
}

int threads_for(Work work) {
  const int64_t useful = std::min(work.items, work.items * work.cost / kCostPerThread);
  return useful <= 1 ? 1 : std::min<int64_t>(useful, thread_count());
}

std::string explain(Isa isa, int threads) {
  return concat("cpu ", name_of(isa), ", ", threads, threads == 1 ? " thread" : " threads");
}

void run_ranges(Work work, void (*body)(const void*, int64_t, int64_t), const void* context) {
  const int wanted = threads_for(work);
  if (wanted == 1) return body(context, 0, work.items);
  // libgomp ends and restarts threads whenever the size of a team changes, so the team is always
  // whole, and the threads that are not needed sit out.
#pragma omp parallel num_threads(thread_count())
  {
    const DefaultArithmetic arithmetic;  // Another library may have started this worker.
    const int64_t threads = std::min(wanted, omp_get_num_threads()), index = omp_get_thread_num();
    const auto start = [&](int64_t i) {
      return work.items / threads * i + std::min(i, work.items % threads);
    };
    if (index < threads) body(context, start(index), start(index + 1));
  }
}

}  // namespace tvm_kernels::cpu
