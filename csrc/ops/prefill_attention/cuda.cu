// Chooses a kernel.
#include <tvm_kernels/device/base.cuh>

#include "ops/prefill_attention/kernels.h"

namespace tvm_kernels::cuda {
namespace {

template <class T>
void run_16_bit(const PrefillParams& p, const Launcher& launcher) {
  if constexpr (kHasSm90Code) {
    const TokenRows& out = p.out;
    const int key_size = p.k.dtype == p.q.dtype ? 2 : 1;
    const bool is_contiguous =
        p.q.step == 2 && out.step == 2 && p.k.step == key_size && p.v.step == key_size;
    const auto out_bits =
        uintptr_t(out.data) | out.batch_stride | out.token_stride | out.head_stride;
    if (launcher.device().has_wgmma() && is_contiguous && out_bits % 16 == 0 &&
        try_hopper<T>(p, launcher))
      return;
  }
  run_portable<T>(p, launcher);
}

}  // namespace

template <>
void run(const PrefillParams& p, const Launcher& launcher) {
  if (p.q.dtype == DType::kFloat32) return run_portable<float>(p, launcher);
  p.q.dtype == DType::kFloat16 ? run_16_bit<device::float16>(p, launcher)
                               : run_16_bit<device::bfloat16>(p, launcher);
}

template <>
bool uses_scratch(const PrefillParams& p, const Device&) {
  return bool(p.q_offsets);
}

}  // namespace tvm_kernels::cuda
