#include "ops/prefill_attention/hopper_launch.cuh"

namespace tvm_kernels::cuda {
template bool try_hopper<bfloat16>(const PrefillParams&, const Launcher&);
}  // namespace tvm_kernels::cuda
