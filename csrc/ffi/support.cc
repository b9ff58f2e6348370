// The exports that are not operators. Those whose names start with an underscore serve the Python
// package: they are private, and may change in any release.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm_kernels/abi.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "ffi/call.h"

namespace tvm_kernels {
namespace {

namespace ffi = tvm::ffi;

// Runs `body`, and gives its errors the kind that they name.
template <class Body>
auto translating_errors(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw ffi::Error(error.kind, error.what(), "");
  }
}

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
      size_t bytes = tensor->dtype.bits / 8;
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
        cuda::release(tensor->data);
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

// Between contiguous arrays of one size. Pageable memory makes a copy to or from a GPU blocking.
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

// `tensor` under another dtype of the same size, for the dtypes that NumPy cannot export. It also
// repairs CuPy's negative strides, which were divided by the element size as unsigned numbers.
ffi::Tensor reinterpret(ffi::Tensor tensor, DLDataType dtype) {
  DLTensor view = *tensor.GetDLTensorPtr();
  int64_t strides[kMaxRank];
  const int size = std::max(dtype.bits / 8, 1);
  TVM_FFI_ICHECK(view.ndim <= kMaxRank && view.dtype.bits == dtype.bits);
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

// Wraps an operator for jax-tvm-ffi, which cannot pass None, and frees a string attribute of more
// than 7 bytes before the call. `texts` has one entry per attribute: its string, or None. The
// wrapper takes a mask of the other arguments that are present, then a value for each attribute
// without a string, present or not, then the arrays that are present, and last a result for each
// input in `updated`.
ffi::Function for_xla(ffi::Function function, int array_count, ffi::Array<ffi::Any> texts,
                      ffi::Array<int> updated) {
  constexpr int kMaxArguments = 48;
  std::vector<ffi::Any> constants(array_count);
  constants.insert(constants.end(), texts.begin(), texts.end());
  TVM_FFI_ICHECK_LE(constants.size(), kMaxArguments);
  return ffi::Function::FromPacked([=](ffi::PackedArgs given, ffi::Any* result) {
    const uint64_t present = given[0].cast<int64_t>();
    ffi::AnyView args[kMaxArguments];
    int next = 1;
    for (int i = array_count; i < int(constants.size()); ++i) {
      args[i] = present >> i & 1 ? given[next] : ffi::AnyView(constants[i]);
      next += constants[i] == nullptr;
    }
    for (int i = 0; i < array_count; ++i) {
      if (present >> i & 1) args[i] = given[next++];
    }
    // jax-tvm-ffi restores the thread's previous stream only when that was not the default one.
    struct ResetStream {
      DLDevice device;
      ~ResetStream() { TVMFFIEnvSetStream(device.device_type, device.device_id, nullptr, nullptr); }
    } reset{args[0].cast<ffi::TensorView>().device()};
    // XLA ignores the alias of an operand and a result when it slices either out of a larger array.
    for (int i : updated) {
      const ffi::AnyView target = given[next++];
      copy_on_stream(target.cast<ffi::TensorView>(), args[i].cast<ffi::TensorView>());
      args[i] = target;
    }
    function.CallPacked(args, constants.size(), result);
  });
}

// Takes a function, a CUDA device's number, a stream, and the function's arguments. Setting the
// stream from Python costs as much as the launch.
void call_on_stream(ffi::PackedArgs args, ffi::Any* result) {
  struct RestoreStream {
    int device;
    TVMFFIStreamHandle previous = nullptr;
    ~RestoreStream() { TVMFFIEnvSetStream(kDLCUDA, device, previous, nullptr); }
  } restore{args[1].cast<int>()};
  TVMFFIEnvSetStream(kDLCUDA, restore.device, reinterpret_cast<void*>(args[2].cast<int64_t>()),
                     &restore.previous);
  args[0].cast<ffi::Function>().CallPacked(args.Slice(3), result);
}

ffi::Map<ffi::String, ffi::Any> build_info() {
  ffi::Array<ffi::String> instruction_sets;
  for (int isa = 0; isa <= int(cpu::best_isa()); ++isa) {
    instruction_sets.push_back(cpu::name_of(cpu::Isa(isa)));
  }
  return {{"cuda_version", ffi::String(cuda::version())},
          {"cuda_architectures", ffi::String(cuda::architectures())},
          {"instruction_sets", instruction_sets},
          {"instruction_set", ffi::String(cpu::name_of(cpu::current_isa()))}};
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(_placeholder, placeholder)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_empty, empty)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_copy, copy_on_stream)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_reinterpret, reinterpret)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_for_xla, for_xla)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_stream_caller,
                              [] { return ffi::Function::FromPacked(call_on_stream); })
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_build_info, build_info)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_cuda_device_count,
                              [] { return translating_errors(cuda::device_count); })
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_describe_cuda_device, [](int id) {
  return translating_errors([&] { return cuda::describe_device(id); });
})
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_set_instruction_set, [](std::string name) {
  translating_errors([&] { cpu::set_isa(name); });
})
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_cuda_architecture, [](int id) {
  return translating_errors([&] { return cuda::require_device(id).architecture; });
})
TVM_FFI_DLL_EXPORT_TYPED_FUNC(abi_version, [] { return TVM_KERNELS_ABI_VERSION; })
TVM_FFI_DLL_EXPORT_TYPED_FUNC(set_num_threads, [](int64_t count) {
  translating_errors([&] { cpu::set_thread_count(count); });
})
TVM_FFI_DLL_EXPORT_TYPED_FUNC(get_num_threads, cpu::thread_count)

}  // namespace tvm_kernels
