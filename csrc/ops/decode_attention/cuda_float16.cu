#include "ops/decode_attention/tensor_core.cuh"

namespace tvm_kernels::cuda {
template TensorCoreKernel select_tensor_core_kernel<float16>(int, int);
}
