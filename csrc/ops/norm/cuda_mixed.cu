#include "ops/norm/resident.cuh"

namespace tvm_kernels::cuda {
template ResidentKernel select_resident_kernel<Mixed>(const NormParams&, const RowPlan&);
template ResidentKernel select_staged_kernel<Mixed>(const NormParams&, bool);
}  // namespace tvm_kernels::cuda
