#include "ops/norm/resident.cuh"

namespace tvm_kernels::cuda {
template ResidentKernel select_resident_kernel<Mixed>(const NormParams&, const RowPlan&);
}  // namespace tvm_kernels::cuda
