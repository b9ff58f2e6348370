// What the back ends have, and their settings.
#include <dlfcn.h>
#include <tvm/ffi/container/map.h>
#include <tvm_kernels/abi.h>

#include "cpu/runtime.h"
#include "cuda/runtime.h"
#include "ffi/exports.h"

namespace tvm_kernels {
namespace {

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

// OpenMP keeps a count for each thread. PyTorch passes its own on to a thread only at that thread's
// first use of it, for which this function of its stable ABI counts.
void follow_torch_threads(std::string library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* function = handle ? dlsym(handle, "torch_get_num_threads") : nullptr;
  cpu::follow_thread_count(reinterpret_cast<int32_t (*)(uint32_t*)>(function));
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(_follow_torch_threads, follow_torch_threads)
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
