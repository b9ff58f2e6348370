// PyTorch through the C++ functions behind its Python calls, which saves a call 2 to 5 µs. Their
// mangled names fix their parameters, but no return type or layout. So this is only for the
// releases that it was tested with, which torch_shortcut.py lists.
#include <algorithm>
#include <optional>

#include "ffi/tensor.h"
#include "ffi/torch_access.h"

namespace tvm_kernels {
namespace {

namespace py = python;

class DirectAccess final : public TorchAccess {
 public:
  explicit DirectAccess(py::Object* parts)
      : symbols_(parts), keys_(py::integers(py::attribute(parts, "watching_keys"))) {
    for (int i = 0; i < int(DType::kNone); ++i) {
      int32_t (*code)() = symbols_.find(concat("aoti_torch_dtype_", name_of(DType(i))).c_str());
      if (code) dtypes_[i] = code();
    }
  }

  bool is_complete(py::Object* example) const {
    return !symbols_.lacks_any && int64_t(unwrap(example).implementation) ==
                                      py::to_integer(py::attribute(example, "_cdata"));
  }

  bool is_watched() const override {
    return mode_count_() > 0 || std::ranges::any_of(keys_, includes_key_);
  }

  bool describe(py::Object* object, DLTensor& view) const override {
    const Tensor& tensor = unwrap(object);
    const bool needs_gradient = requires_grad_(tensor.implementation) && is_grad_enabled_();
    return !needs_gradient && !is_neg_(tensor) && view_memory(tensor, view);
  }

  py::Ref allocate(py::Object*, const Layout& layout, DLTensor& view) const override {
    OwnedTensor tensor;
    {
      const py::Unlocked unlocked;
      tensor = empty(layout);
    }
    return tensor && view_memory(*tensor, view) ? py::Ref(wrap_(std::move(*tensor))) : py::Ref();
  }

  char* allocate_bytes(int64_t count, DLDevice device, OwnedTensor& owner) const override {
    DLTensor view;
    owner = empty({{&count, 1}, nullptr, DType::kUInt8, device});
    const bool is_there =
        owner && view_memory(*owner, view) && view.device.device_id == device.device_id;
    return is_there ? static_cast<char*>(view.data) + view.byte_offset : nullptr;
  }

 private:
  struct Sizes {
    const int64_t* data;
    size_t count;
  };
  struct Device {
    int8_t type, index;
  };
  using MemoryFormat = std::optional<int8_t>;

  // It follows the Python object's header.
  const Tensor& unwrap(py::Object* tensor) const {
    return *reinterpret_cast<Tensor*>(reinterpret_cast<char*>(tensor) + header_bytes_);
  }

  bool view_memory(const Tensor& tensor, DLTensor& view) const {
    int64_t offset = 0;
    try {
      to_dlpack_(tensor, &view);
    } catch (const std::exception&) {
      return false;
    }
    if (storage_offset_(&tensor, &offset)) return false;
    // A view of a storage that was freed has its offset for an address.
    const uintptr_t address = uintptr_t(view.data) + view.byte_offset;
    return offset == 0 || address != uintptr_t(offset) * element_size(view.dtype);
  }

  OwnedTensor empty(const Layout& layout) const {
    const auto& [shape, strides, dtype, device] = layout;
    const Sizes sizes{shape.data(), shape.size()}, steps{strides, shape.size()};
    const std::optional<int8_t> code = dtypes_[int(dtype)];
    try {
      if (code && device.device_type == kDLCPU) {
        return {new Tensor(strides ? strided_cpu_(sizes, steps, *code, false)
                                   : empty_cpu_(sizes, *code, false, {})),
                {delete_}};
      }
      if (code && device.device_type == kDLCUDA && empty_cuda_ && strided_cuda_) {
        const Device gpu{.type = 1, .index = int8_t(device.device_id)};
        return {new Tensor(strides ? strided_cuda_(sizes, steps, *code, gpu)
                                   : empty_cuda_(sizes, *code, gpu, {})),
                {delete_}};
      }
    } catch (const std::exception&) {
    }
    return {};
  }

  Symbols symbols_;
  std::vector<int> keys_;  // The dispatch keys that mean a watcher.
  std::optional<int8_t> dtypes_[int(DType::kNone) + 1];
  int header_bytes_ = py::to_integer(py::attribute(py::api().PyBaseObject_Type, "__basicsize__"));

  int64_t (*mode_count_)() = symbols_.need("_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv");
  bool (*includes_key_)(uint16_t) =
      symbols_.need("_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE");
  bool (*is_grad_enabled_)() = symbols_.need("_ZN3c108GradMode10is_enabledEv");
  bool (*requires_grad_)(void*) = symbols_.need("_ZNK3c1010TensorImpl13requires_gradEv");
  bool (*is_neg_)(const Tensor&) = symbols_.need("_ZN2at6native6is_negERKNS_6TensorE");
  void (*to_dlpack_)(const Tensor&, DLTensor*) =
      symbols_.need("_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor");
  int32_t (*storage_offset_)(const Tensor*,
                             int64_t*) = symbols_.need("aoti_torch_get_storage_offset");
  int32_t (*delete_)(Tensor*) = symbols_.need("aoti_torch_delete_tensor_object");
  py::Object* (*wrap_)(Tensor&&) = symbols_.need("_Z16THPVariable_WrapON2at10TensorBaseE");
  Tensor (*empty_cpu_)(Sizes, int8_t, bool, MemoryFormat) = symbols_.need(
      "_ZN2at6detail9empty_cpuEN3c108ArrayRefIlEENS1_10ScalarTypeEbSt8optionalINS1_"
      "12MemoryFormatEE");
  Tensor (*empty_cuda_)(Sizes, int8_t, std::optional<Device>, MemoryFormat) = symbols_.find(
      "_ZN2at6detail10empty_cudaEN3c108ArrayRefIlEENS1_10ScalarTypeESt8optionalINS1_6DeviceEES5_"
      "INS1_12MemoryFormatEE");
  Tensor (*strided_cpu_)(Sizes, Sizes, int8_t, bool) =
      symbols_.need("_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb");
  Tensor (*strided_cuda_)(Sizes, Sizes, int8_t, std::optional<Device>) = symbols_.find(
      "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeESt8optionalINS1_"
      "6DeviceEE");
};

}  // namespace

std::unique_ptr<TorchAccess> direct_torch_access(py::Object* parts) {
  auto access = std::make_unique<DirectAccess>(parts);
  return access->is_complete(py::attribute(parts, "example")) ? std::move(access) : nullptr;
}

}  // namespace tvm_kernels
