// The CUDA back end of a build that has none.
#include "cuda/memory.h"
#include "cuda/streams.h"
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
void release(int, void*) noexcept {}
void copy(int, void*, void*, const void*, size_t) { refuse(); }
bool is_capturing(int, void*) { refuse(); }
void order_streams(int, void*, void*) { refuse(); }
uint64_t watch_capture(int, void*) { refuse(); }
std::vector<uint64_t> take_dead_captures() { return {}; }
void UserKernel::launch(int, void*, const Shape&, void**) { refuse(); }
std::string version() { return ""; }
std::string architectures() { return ""; }

}  // namespace tvm_kernels::cuda
