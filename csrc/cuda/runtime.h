// The CUDA back end as the rest of the library sees it. This header needs no CUDA toolkit: in a
// build without one, absent.cc stands in for the files that do.
#pragma once

#include <optional>

#include "core/common.h"

namespace tvm_kernels::cuda {

constexpr bool kBuilt = TK_WITH_CUDA;
/// Whether the *_sm90.cu files were built. Refer to their functions under `if constexpr` of this.
constexpr bool kHasSm90Code = TK_WITH_SM90;

struct Device {
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_bytes_per_block;
  int architecture;  ///< As in 90.
  /// The architecture that the code in use was compiled for. It is below the device's own
  /// when the driver compiled older PTX, and the newer instructions are then missing.
  int code_architecture;
  bool loads_sm90_code;
  static constexpr int kMaxClusterLog2 = 3;
  /// How many clusters of 2^i blocks run at once, if each block has a multiprocessor to itself.
  int clusters[kMaxClusterLog2 + 1];

  int resident_threads() const { return multiprocessors * threads_per_multiprocessor; }
  bool has_clusters() const { return code_architecture >= 90; }
  bool has_dependent_launch() const { return code_architecture >= 90; }
  /// Whether the kernels of the *_sm90.cu files run here. No later architecture has them.
  bool has_wgmma() const { return loads_sm90_code; }

  /// The blocks of a launch that can be resident while the previous kernel still runs. They have
  /// time to spare before their wait, which later blocks do not.
  int prefetching_blocks(int block_threads) const {
    return has_dependent_launch() ? threads_per_multiprocessor / block_threads * multiprocessors
                                  : 0;
  }
};

struct LaunchShape {
  int64_t blocks;
  int threads_x;
  int threads_y = 1;
  int cluster = 1;
  int shared_bytes = 0;
  int threads_z = 1;
};

/// Makes a device current until the end of the scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int id);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  std::optional<void*> previous_;  // The context to restore, which may be null.
};

/// Queues kernels on one stream of one device, or describes them in place of that.
class Launcher {
 public:
  Launcher(int device_id, void* stream, std::string* explanation);

  const Device& device() const { return device_; }

  /// A kernel must call `wait_for_previous_kernel` before it writes global memory, or reads any
  /// that the kernel before it may write, except for a guess that no result depends on. `variant()`
  /// names the kernel, and is called only for an explanation.
  template <class Variant, class... Args>
  void launch(void (*kernel)(Args...), const LaunchShape& shape, Variant variant,
              const std::type_identity_t<Args>&... args) const {
    if (explanation_) return explain(variant(), shape);
    const void* pointers[] = {&args...};
    launch(reinterpret_cast<const void*>(kernel), shape, const_cast<void**>(pointers));
  }

 private:
  void launch(const void* kernel, const LaunchShape& shape, void** args) const;
  void explain(const std::string& variant, const LaunchShape& shape) const;

  const Device& device_;
  int device_id_;
  DeviceGuard guard_;
  void* stream_;
  std::string* explanation_;
};

/// Lets a kernel have `bytes` of dynamic shared memory on the current device, which is `id`.
void allow_shared_memory(const void* kernel, int id, int bytes);

/// Each operator's cuda.cu defines this for its Params.
template <class Params>
void run(const Params& params, const Launcher& launcher);

/// And this, if it has scratch memory.
template <class Params>
bool uses_scratch(const Params& params, const Device& device);

// These raise a RuntimeError that gives the cause and the cure when CUDA cannot be used.
const Device& require_device(int id);
int device_count();
std::string describe_device(int id);

// Both are empty in a build without CUDA.
std::string version();
std::string architectures();

}  // namespace tvm_kernels::cuda
