#include "matmul/hopper_launch.cuh"

namespace tvm_kernels::cuda {
template void run_hopper<bfloat16>(const MatmulParams&, const Launcher&);
}  // namespace tvm_kernels::cuda
