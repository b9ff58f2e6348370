// Making, viewing and copying arrays.
#include <cstdlib>
#include <cstring>

#include "cuda/memory.h"
#include "ffi/exports.h"
#include "ffi/tensor.h"

namespace tvm_kernels {
namespace {

// A contiguous array with no data, for checking and explaining calls on shapes alone.
ffi::Tensor placeholder(ffi::Shape shape, DLDataType dtype, DLDevice device) {
  struct NoData {
    void AllocData(DLTensor* tensor) { tensor->data = nullptr; }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAlloc(NoData{}, shape, dtype, device);
}

// A result for a producer that has no allocator that we know.
ffi::Tensor empty(ffi::Shape shape, DLDataType dtype, DLDevice device) {
  struct OwnedData {
    void AllocData(DLTensor* tensor) {
      size_t bytes = element_size(tensor->dtype);
      for (int axis = 0; axis < tensor->ndim; ++axis) {
        if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) bytes = SIZE_MAX / 2;
      }
      bytes = round_up<size_t>(std::max<size_t>(bytes, 1), 64);
      tensor->data = tensor->device.device_type == kDLCUDA
                         ? cuda::allocate(tensor->device.device_id, bytes)
                         : std::aligned_alloc(64, bytes);
      if (!tensor->data) throw Error("MemoryError", concat("cannot allocate ", bytes, " bytes"));
    }
    void FreeData(DLTensor* tensor) {
      if (tensor->device.device_type == kDLCUDA) {
        cuda::release(tensor->device.device_id, tensor->data);
      } else {
        std::free(tensor->data);
      }
    }
  };
  const bool on_gpu = device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged;
  const DLDevice place = on_gpu ? DLDevice{kDLCUDA, device.device_id} : DLDevice{kDLCPU, 0};
  return translating_errors(
      [&] { return ffi::Tensor::FromNDAlloc(OwnedData{}, shape, dtype, place); });
}

// `tensor` under another dtype of the same size, for the dtypes that NumPy cannot export. It also
// repairs CuPy's negative strides, which were divided by the element size as unsigned numbers.
ffi::Tensor reinterpret(ffi::Tensor tensor, DLDataType dtype) {
  DLTensor view = *tensor.GetDLTensorPtr();
  int64_t strides[kMaxRank];
  const int size = element_size(dtype);
  TVM_FFI_ICHECK(view.ndim <= kMaxRank && element_size(view.dtype) == size);
  for (int axis = 0; axis < view.ndim; ++axis) {
    strides[axis] = int64_t(uint64_t(view.strides[axis]) * size) / size;
  }
  view.strides = strides;
  view.dtype = dtype;
  struct Borrowed {
    ffi::Tensor owner;
    void AllocData(DLTensor* tensor) {
      tensor->data = static_cast<char*>(owner.data_ptr()) + owner.byte_offset();
    }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAllocStrided(Borrowed{tensor}, tensor.shape(),
                                         ffi::ShapeView(strides, view.ndim), dtype, view.device);
}

}  // namespace

void copy_on_stream(ffi::TensorView to, ffi::TensorView from) {
  translating_errors([&] {
    const size_t bytes = GetDataSize(to);
    if (!to.IsContiguous() || !from.IsContiguous() || bytes != GetDataSize(from)) {
      value_error("a copy needs contiguous arrays of one size");
    }
    char* target = static_cast<char*>(to.data_ptr()) + to.byte_offset();
    const char* source = static_cast<char*>(from.data_ptr()) + from.byte_offset();
    if (target == source || bytes == 0) return;
    const DLDevice device = to.device().device_type == kDLCPU ? from.device() : to.device();
    if (device.device_type == kDLCPU) return void(std::memcpy(target, source, bytes));
    cuda::copy(device.device_id, TVMFFIEnvGetStream(kDLCUDA, device.device_id), target, source,
               bytes);
  });
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(_placeholder, placeholder)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_empty, empty)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_copy, copy_on_stream)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_reinterpret, reinterpret)

}  // namespace tvm_kernels
