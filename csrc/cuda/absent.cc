// The CUDA back end of a build that has none.
#include "cuda/user_kernel.h"

namespace tvm_kernels::cuda {
namespace {

[[noreturn]] void refuse() {
  runtime_error(
      "this build of tvm_kernels has no CUDA back end. Reinstall it on Linux without "
      "TVM_KERNELS_CUDA=OFF, or move the arrays to the CPU");
}

}  // namespace

const Device& require_device(int) { refuse(); }
int device_count() { refuse(); }
std::string describe_device(int) { refuse(); }
void* allocate(int, size_t) { refuse(); }
void release(void*) { refuse(); }
void copy(int, void*, void*, const void*, size_t) { refuse(); }
void UserKernel::launch(int, void*, const Shape&, void**) { refuse(); }
std::string version() { return ""; }
std::string architectures() { return ""; }

}  // namespace tvm_kernels::cuda
