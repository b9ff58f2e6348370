// What the driver and each device offer.
#include <atomic>
#include <mutex>

#include "cuda/probe.h"
#include "cuda/runtime.h"
#include "cuda/status.h"

namespace tvm_kernels::cuda {
namespace {

constexpr int kMaxDevices = 64;

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

int attribute(cudaDeviceAttr which, int id) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, id), "query the device");
  return value;
}

int architecture_of(int id) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, id) +
         attribute(cudaDevAttrComputeCapabilityMinor, id);
}

int code_architecture(int id) {
  const DeviceGuard guard(id);
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel());
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilationDisabled) {
    cudaGetLastError();
    const int needed = architecture_of(id);
    runtime_error("this build has no code that cuda:", id, " (sm_", needed, ") can run; it was ",
                  "compiled for ", architectures(), ". ",
                  needed < 80 ? "tvm_kernels needs sm_80 or later, so use the CPU back end"
                              : concat("Reinstall with TVM_KERNELS_CUDA_ARCHITECTURES=", needed));
  }
  check(status, "load the kernels");
  return attributes.ptxVersion;
}

bool loads_sm90_code(int id) {
  if constexpr (kHasSm90Code) {
    const DeviceGuard guard(id);
    cudaFuncAttributes attributes;
    if (architecture_of(id) != 90) return false;
    if (cudaFuncGetAttributes(&attributes, probe_kernel_sm90()) == cudaSuccess) return true;
    cudaGetLastError();
  }
  return false;
}

// A cluster lies within one group of multiprocessors, and the groups differ in size.
void count_clusters(int id, Device& device) {
  device.clusters[0] = device.multiprocessors;
  if (!device.has_clusters()) return;
  const DeviceGuard guard(id);
  check(cudaFuncSetAttribute(probe_kernel(), cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes_per_block),
        "query the device");
  for (int log2 = 1; log2 <= Device::kMaxClusterLog2; ++log2) {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {1u << log2, 1, 1};
    const cudaLaunchConfig_t config{.gridDim = dim3(1 << log2),
                                    .blockDim = dim3(1),
                                    .dynamicSmemBytes = size_t(device.shared_bytes_per_block),
                                    .attrs = &cluster,
                                    .numAttrs = 1};
    // A device that has no room for such a cluster keeps its count of 0.
    if (cudaOccupancyMaxActiveClusters(&device.clusters[log2], probe_kernel(), &config))
      cudaGetLastError();
  }
}

void require_visible(int id) {
  const int count = std::min(device_count(), kMaxDevices);
  if (id < 0 || id >= count) {
    value_error("the arrays are on cuda:", id, ", expected a device below ", count);
  }
}

}  // namespace

std::string version() { return version_text(CUDART_VERSION); }
std::string architectures() { return TK_CUDA_ARCHITECTURES; }

int device_count() {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  cudaDriverGetVersion(&driver);
  if (driver == 0 || status == cudaErrorStubLibrary) {
    runtime_error("no NVIDIA driver is installed. Install one that supports CUDA ", version(),
                  ", or move the arrays to the CPU");
  }
  if (status == cudaErrorInsufficientDriver) {
    runtime_error("the NVIDIA driver is too old: it supports CUDA ", version_text(driver),
                  ", and this build needs ", version(),
                  ". Update the driver, or reinstall with CUDACXX naming the nvcc of CUDA ",
                  version_text(driver));
  }
  runtime_error("the NVIDIA driver offers no GPU (", cudaGetErrorString(status),
                "). Check nvidia-smi and CUDA_VISIBLE_DEVICES");
}

const Device& require_device(int id) {
  static Device devices[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  if (id >= 0 && id < kMaxDevices && known[id].load(std::memory_order_acquire)) return devices[id];

  require_visible(id);
  const std::lock_guard lock(mutex);
  if (!known[id]) {
    devices[id] = {attribute(cudaDevAttrMultiProcessorCount, id),
                   attribute(cudaDevAttrMaxThreadsPerMultiProcessor, id),
                   attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, id),
                   architecture_of(id),
                   code_architecture(id),
                   loads_sm90_code(id)};
    // Old code on a new GPU keeps to what most GPUs have, so that one GPU can test it for all.
    constexpr int kLeastSharedBytes = 99 * 1024;
    if (devices[id].code_architecture < 90 && devices[id].architecture >= 90)
      devices[id].shared_bytes_per_block = kLeastSharedBytes;
    count_clusters(id, devices[id]);
    known[id].store(true, std::memory_order_release);
  }
  return devices[id];
}

std::string describe_device(int id) {
  const Device& device = require_device(id);
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, id), "query the device");
  return concat(properties.name, ", sm_", architecture_of(id), ", ", device.multiprocessors,
                " multiprocessors, ", properties.totalGlobalMem >> 20, " MiB, running code for sm_",
                device.code_architecture, device.has_wgmma() ? " and sm_90a" : "");
}

}  // namespace tvm_kernels::cuda
