// PyTorch through DLPack's exchange table, its stable C ABI and Python calls. No change in its C++
// can crash this.
#include "ffi/tensor.h"
#include "ffi/torch_access.h"

namespace tvm_kernels {
namespace {

namespace py = python;
using py::Object;
using py::Ref;

// A view of a storage that was freed has its offset for an address, which is then below this.
constexpr uintptr_t kLowAddresses = uintptr_t(1) << 40;

Ref tuple_of(const int64_t* values, int count) {
  return py::tuple(count, [&](int i) { return Ref(py::api().PyLong_FromLongLong(values[i])); });
}

class StableAccess final : public TorchAccess {
 public:
  StableAccess(Object* parts, const DLPackExchangeAPI& exchange)
      : parts_(parts), symbols_(parts), to_dlpack_(exchange.dltensor_from_py_object_no_sync) {
    for (int i = 0; i <= int(DType::kNone); ++i) {
      dtypes_[i] = py::call(part("find_dtype"), py::interned(name_of(DType(i))));
    }
  }

  bool is_complete() const { return to_dlpack_ && !symbols_.lacks_any; }

  bool is_watched() const override {
    for (int i = 0, count = py::size(watchers_); i < count; ++i) {
      if (py::is_true(py::call(py::item(watchers_, i)))) return true;
    }
    return false;
  }

  bool describe(Object* tensor, DLTensor& view) const override {
    if (to_dlpack_(tensor, &view)) throw py::Raised();
    if (py::is_true(py::call(is_neg_, tensor))) return false;
    if (is_grad_enabled_() && py::is_true(py::attribute(tensor, requires_grad_))) return false;
    const uintptr_t address = uintptr_t(view.data) + view.byte_offset;
    if (address == 0 || address >= kLowAddresses) return true;
    const uintptr_t offset = py::to_integer(py::call(storage_offset_, tensor));
    return address != offset * element_size(view.dtype);
  }

  Ref allocate(Object* first, const Layout& layout, DLTensor& view) const override {
    Object* dtype = dtypes_[int(layout.dtype)];
    if (dtype == py::none()) return {};
    const int rank = layout.shape.size();
    int64_t contiguous[kMaxRank];
    uint64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      contiguous[axis] = stride;
      stride *= std::max<int64_t>(layout.shape[axis], 1);
    }
    const Ref shape = tuple_of(layout.shape.data(), rank);
    const Ref strides = tuple_of(layout.strides ? layout.strides : contiguous, rank);
    Object* quick = quick_allocator(layout.device);
    Ref result = quick != py::none() ? py::call(quick, shape, strides, dtype)
                                     : py::call(empty_beside_, first, shape, strides, dtype);
    if (to_dlpack_(result, &view)) throw py::Raised();
    return result;
  }

  char* allocate_bytes(int64_t count, DLDevice device, OwnedTensor& owner) const override {
    const bool on_gpu = device.device_type == kDLCUDA;
    const int64_t stride = 1;
    Tensor* tensor = nullptr;
    void* data = nullptr;
    if (empty_(1, &count, &stride, uint8_(), on_gpu ? cuda_() : cpu_(),
               on_gpu ? device.device_id : -1, &tensor)) {
      return nullptr;
    }
    owner = {tensor, {delete_}};
    return data_(tensor, &data) == 0 ? static_cast<char*>(data) : nullptr;
  }

 private:
  Ref part(const char* name) const { return py::attribute(parts_, name); }

  Object* quick_allocator(DLDevice device) const {
    if (device.device_type == kDLCPU) return empty_on_cpu_;
    int32_t current;
    if (current_device_(&current) != 0 || current != device.device_id) return py::none();
    return empty_on_current_gpu_;
  }

  Object* parts_;  // Valid only in the constructor.
  Symbols symbols_;
  DLPackDLTensorFromPyObjectNoSync to_dlpack_;
  Ref dtypes_[int(DType::kNone) + 1];  // None where PyTorch has no such dtype.
  Ref watchers_ = part("watchers"), is_neg_ = part("is_neg");
  Ref storage_offset_ = part("storage_offset"), requires_grad_ = py::interned("requires_grad");
  Ref empty_beside_ = part("empty_beside"), empty_on_cpu_ = part("empty_on_cpu");
  Ref empty_on_current_gpu_ = part("empty_on_current_gpu");
  bool (*is_grad_enabled_)() = symbols_.need("aoti_torch_grad_mode_is_enabled");
  int32_t (*current_device_)(int32_t*) = symbols_.need("aoti_torch_get_current_device_index");
  int32_t (*uint8_)() = symbols_.need("aoti_torch_dtype_uint8");
  int32_t (*cpu_)() = symbols_.need("aoti_torch_device_type_cpu");
  int32_t (*cuda_)() = symbols_.need("aoti_torch_device_type_cuda");
  int32_t (*empty_)(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                    int32_t device_type, int32_t device_index,
                    Tensor**) = symbols_.need("aoti_torch_empty_strided");
  int32_t (*data_)(Tensor*, void**) = symbols_.need("aoti_torch_get_data_ptr");
  int32_t (*delete_)(Tensor*) = symbols_.need("aoti_torch_delete_tensor_object");
};

}  // namespace

std::unique_ptr<TorchAccess> stable_torch_access(Object* parts, const DLPackExchangeAPI& exchange) {
  auto access = std::make_unique<StableAccess>(parts, exchange);
  return access->is_complete() ? std::move(access) : nullptr;
}

}  // namespace tvm_kernels
