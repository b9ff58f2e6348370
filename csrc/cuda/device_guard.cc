// The guard restores a context, and not a device: making device 0 current for a thread that had
// none would create a context there, of about half a gigabyte.
#include <cuda.h>
#include <dlfcn.h>

#include "cuda/runtime.h"
#include "cuda/status.h"

namespace tvm_kernels::cuda {
namespace {

struct Driver {
  Driver() {
    device_count();  // It loads and starts the driver, or says why it cannot.
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    get_context = reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent"));
    set_context = reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"));
    get_device = reinterpret_cast<decltype(get_device)>(dlsym(library, "cuCtxGetDevice"));
  }

  CUresult (*get_context)(CUcontext*);
  CUresult (*set_context)(CUcontext);
  CUresult (*get_device)(CUdevice*);
};

const Driver& driver() {
  static const Driver found;
  return found;
}

}  // namespace

DeviceGuard::DeviceGuard(int id) {
  CUdevice current;
  if (driver().get_device(&current) == CUDA_SUCCESS && current == id) return;
  CUcontext previous = nullptr;
  driver().get_context(&previous);
  check(cudaSetDevice(id), "switch to the arrays' device");
  previous_ = previous;
}

DeviceGuard::~DeviceGuard() {
  if (previous_) driver().set_context(static_cast<CUcontext>(*previous_));
}

}  // namespace tvm_kernels::cuda
