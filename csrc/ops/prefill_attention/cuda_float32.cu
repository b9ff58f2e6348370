#include "ops/prefill_attention/portable.cuh"

namespace tvm_kernels::cuda {
template void run_portable<float>(const PrefillParams&, const Launcher&);
}  // namespace tvm_kernels::cuda
