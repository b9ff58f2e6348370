// A kernel that was compiled at run time.
#pragma once

#include <array>
#include <map>
#include <mutex>

#include "cuda/runtime.h"

namespace tvm_kernels::cuda {

class UserKernel {
 public:
  struct Shape {
    std::array<unsigned, 3> grid, block;
    int shared_bytes;
  };

  /// `images` holds a cubin per architecture, as in 90.
  UserKernel(std::string symbol, std::map<int, std::string> images)
      : symbol_(std::move(symbol)), images_(std::move(images)) {}

  void launch(int device_id, void* stream, const Shape& shape, void** args);

 private:
  const void* load(int architecture);

  const std::string symbol_;
  const std::map<int, std::string> images_;
  std::mutex mutex_;
  std::map<int, const void*> loaded_;  // Never unloaded, as a captured graph may outlive this.
};

}  // namespace tvm_kernels::cuda
