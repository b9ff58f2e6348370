// The CPU back end's choice of instruction set, and its threads.
#pragma once

#include <string_view>

#include "core/common.h"

namespace tvm_kernels::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

const char* name_of(Isa isa);
Isa best_isa();
Isa current_isa();
void set_isa(std::string_view name);

/// Each operator's cpu.cc is compiled once per instruction set, and defines this for its Params.
template <Isa kIsa, class Params>
void run(const Params& params);

/// An operator whose loop gains nothing from wider vectors has a cpu_once.cc in place of that,
/// which is compiled for the baseline alone. Its Params declare `using CpuOnce = void`.
template <class Params>
constexpr bool kIsCompiledOnce = requires { typename Params::CpuOnce; };

template <class Params>
Isa isa_for() {
  return kIsCompiledOnce<Params> ? Isa::kBaseline : current_isa();
}

template <class Params>
void dispatch(const Params& params) {
#ifdef __x86_64__
  if constexpr (!kIsCompiledOnce<Params>) {
    if (current_isa() == Isa::kAvx512) return run<Isa::kAvx512>(params);
    if (current_isa() == Isa::kAvx2) return run<Isa::kAvx2>(params);
  }
#endif
  run<Isa::kBaseline>(params);
}

/// A job of independent items, each costing about as much as normalising `cost` elements.
struct Work {
  int64_t items;
  int64_t cost;
};

int thread_count();
void set_thread_count(int64_t count);
/// Until a count is set, it comes from `source`, which returns 0 on success, and not from OpenMP.
void follow_thread_count(int32_t (*source)(uint32_t* count));
int threads_for(Work work);
std::string explain(Isa isa, int threads);

/// Calls `body(context, begin, end)` on ranges that cover the items, one range per thread.
void run_ranges(Work work, void (*body)(const void*, int64_t, int64_t), const void* context);

template <class Body>
void parallel_for(Work work, const Body& body) {
  const auto call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_ranges(work, call, &body);
}

}  // namespace tvm_kernels::cpu
