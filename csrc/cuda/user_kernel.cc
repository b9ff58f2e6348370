#include "cuda/user_kernel.h"

#include "cuda/status.h"

namespace tvm_kernels::cuda {

const void* UserKernel::load(int architecture) {
  const std::lock_guard lock(mutex_);
  if (loaded_.contains(architecture)) return loaded_[architecture];
  if (!images_.contains(architecture)) {
    runtime_error("the arrays' GPU is sm_", architecture,
                  ", which is not among the kernel's architectures");
  }
#if CUDART_VERSION >= 12080
  cudaLibrary_t library;
  cudaKernel_t kernel;
  check(cudaLibraryLoadData(&library, images_.at(architecture).data(), nullptr, nullptr, 0, nullptr,
                            nullptr, 0),
        "load the kernel");
  check(cudaLibraryGetKernel(&kernel, library, symbol_.c_str()), "find the kernel");
  return loaded_[architecture] = kernel;
#else
  runtime_error("this build has CUDA ", version(), ", and loading a kernel needs 12.8 or later");
#endif
}

void UserKernel::launch(int device_id, void* stream, const Shape& shape, void** args) {
  const Device& device = require_device(device_id);
  const DeviceGuard guard(device_id);
  const void* kernel = load(device.architecture);
  allow_shared_memory(kernel, device_id, shape.shared_bytes);
  const auto as_dim3 = [](const auto& sizes) { return dim3(sizes[0], sizes[1], sizes[2]); };
  check(cudaLaunchKernel(kernel, as_dim3(shape.grid), as_dim3(shape.block), args,
                         shape.shared_bytes, static_cast<cudaStream_t>(stream)),
        "launch the kernel with this grid, block and shared_bytes");
}

}  // namespace tvm_kernels::cuda
