#include <set>

#include "cuda/handover.h"
#include "cuda/runtime.h"
#include "cuda/status.h"

namespace tvm_kernels::cuda {

// 48 KB, less what a kernel declares for itself.
constexpr int kSharedBytesWithoutAsking = 47 * 1024;

static thread_local int last_shared_bytes = 0;

bool should_release_early(const Device& device) {
  return 2 * last_shared_bytes > device.shared_bytes_per_block;
}

Launcher::Launcher(int device_id, void* stream, std::string* explanation)
    : device_(require_device(device_id)),
      device_id_(device_id),
      guard_(device_id),
      stream_(stream),
      explanation_(explanation) {}

void Launcher::launch(const void* kernel, const LaunchShape& shape, void** args) const {
  if (shape.blocks > INT32_MAX) value_error("the arrays need more than 2^31 - 1 blocks");
  allow_shared_memory(kernel, device_id_, shape.shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.threads_x, shape.threads_y, shape.threads_z);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream_);
  config.attrs = attributes;
  if (device_.has_dependent_launch()) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  check(cudaLaunchKernelExC(&config, kernel, args), "launch the kernel");
  last_shared_bytes = shape.shared_bytes;
}

void allow_shared_memory(const void* kernel, int id, int bytes) {
  if (bytes <= kSharedBytesWithoutAsking) return;
  static thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.contains({kernel, id})) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "load the kernel");
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           require_device(id).shared_bytes_per_block - attributes.sharedSizeBytes),
      "raise the limit on shared memory");
  allowed.insert({kernel, id});
}

void Launcher::explain(const std::string& variant, const LaunchShape& shape) const {
  *explanation_ +=
      concat(explanation_->empty() ? "" : "; ", "cuda sm_", device_.code_architecture, " ", variant,
             ", grid ", shape.blocks, ", block ", shape.threads_x, "x", shape.threads_y);
  if (shape.threads_z > 1) *explanation_ += concat("x", shape.threads_z);
  if (shape.cluster > 1) *explanation_ += concat(", cluster ", shape.cluster);
  if (shape.shared_bytes > 0) *explanation_ += concat(", ", shape.shared_bytes, " shared bytes");
  if (device_.has_dependent_launch()) *explanation_ += ", dependent launch";
}

}  // namespace tvm_kernels::cuda
