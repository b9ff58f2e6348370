#include "ops/norm/resident.cuh"

namespace tvm_kernels::cuda {
template ResidentKernel select_resident_kernel<Packed<bfloat16>>(const NormParams&, const RowPlan&);
template ResidentKernel select_staged_kernel<Packed<bfloat16>>(bool);
}  // namespace tvm_kernels::cuda
