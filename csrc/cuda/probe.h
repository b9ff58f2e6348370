// Empty kernels, compiled as the real ones are. They show which code a device gets, if any.
#pragma once

namespace tvm_kernels::cuda {

const void* probe_kernel();
const void* probe_kernel_sm90();  ///< Only in a build with kHasSm90Code.

}  // namespace tvm_kernels::cuda
