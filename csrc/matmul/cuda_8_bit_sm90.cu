#include "matmul/hopper_launch.cuh"

namespace tvm_kernels::cuda {

void run_hopper_8_bit(const MatmulParams& p, const Launcher& launcher) {
  constexpr WeightFormat kAsStored = WeightFormat::kPlain;
  // The tensor cores' float8 sums keep about 14 bits, and longer int8 sums could overflow.
  if (p.x.dtype != DType::kInt8) return launch_hopper<float8_e4m3, kAsStored, 128>(p, launcher);
  return p.x_has_groups || p.inputs >= 1 << 17 ? launch_hopper<int8, kAsStored, 128>(p, launcher)
                                               : launch_hopper<int8, kAsStored, 0>(p, launcher);
}

}  // namespace tvm_kernels::cuda
