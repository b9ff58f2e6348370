// A few functions of PyTorch's stable C ABI, found in the running process.
#pragma once

#include <dlfcn.h>
#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>

namespace tvm_kernels {

class TorchApi {
 public:
  struct Tensor;
  struct Deleter {
    int32_t (*function)(Tensor*);
    void operator()(Tensor* tensor) const { function(tensor); }
  };
  using OwnedTensor = std::unique_ptr<Tensor, Deleter>;

  /// `library` is the path of `torch._C`.
  explicit TorchApi(const char* library) : library_(dlopen(library, RTLD_LAZY | RTLD_NOLOAD)) {}

  /// Nothing else may be called unless this holds.
  bool is_complete() const { return !lacks_any_; }

  bool is_grad_enabled() const { return is_grad_enabled_(); }

  bool is_current(DLDevice gpu) const {
    int32_t index;
    return current_device_(&index) == 0 && index == gpu.device_id;
  }

  /// For the current stream, and null on any failure. It needs no interpreter's lock.
  OwnedTensor allocate_bytes(int64_t count, DLDevice device) const {
    const bool on_gpu = device.device_type == kDLCUDA;
    const int64_t stride = 1;
    Tensor* tensor = nullptr;
    if (empty_(1, &count, &stride, uint8_(), on_gpu ? cuda_() : cpu_(),
               on_gpu ? device.device_id : -1, &tensor)) {
      return {};
    }
    return {tensor, {delete_}};
  }

  char* data(const OwnedTensor& tensor) const {
    void* address = nullptr;
    return tensor && data_(tensor.get(), &address) == 0 ? static_cast<char*>(address) : nullptr;
  }

 private:
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol find(const char* name) {
    void* address = library_ ? dlsym(library_, name) : nullptr;
    lacks_any_ |= !address;
    return {address};
  }

  void* library_;
  bool lacks_any_ = false;
  bool (*is_grad_enabled_)() = find("aoti_torch_grad_mode_is_enabled");
  int32_t (*current_device_)(int32_t*) = find("aoti_torch_get_current_device_index");
  int32_t (*uint8_)() = find("aoti_torch_dtype_uint8");
  int32_t (*cpu_)() = find("aoti_torch_device_type_cpu");
  int32_t (*cuda_)() = find("aoti_torch_device_type_cuda");
  int32_t (*empty_)(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                    int32_t device_type, int32_t device_index,
                    Tensor**) = find("aoti_torch_empty_strided");
  int32_t (*data_)(Tensor*, void**) = find("aoti_torch_get_data_ptr");
  int32_t (*delete_)(Tensor*) = find("aoti_torch_delete_tensor_object");
};

}  // namespace tvm_kernels
