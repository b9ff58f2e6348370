// Operators in the forms that frameworks call.
#include <vector>

#include "ffi/exports.h"

namespace tvm_kernels {
namespace {

constexpr int kMaxArguments = 48;

// Argument i of `function` is the result's argument `sources[i]`.
ffi::Function reordered(ffi::Function function, ffi::Array<int> given_sources) {
  const std::vector<int> sources(given_sources.begin(), given_sources.end());
  TVM_FFI_ICHECK_LE(sources.size(), kMaxArguments);
  return ffi::Function::FromPacked([=](ffi::PackedArgs given, ffi::Any* result) {
    ffi::AnyView args[kMaxArguments];
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i] < given.size()) args[i] = given[sources[i]];
    }
    function.CallPacked(args, sources.size(), result);
  });
}

// Wraps an operator for jax-tvm-ffi, which cannot pass None, and frees a string attribute of more
// than 7 bytes before the call. `texts` has, for each attribute, the strings that it may be. The
// wrapper takes a mask of the arguments that are present, then a number for each attribute, which
// for a string is its position, then the arrays that are present, and last a result for each input
// in `updated`.
ffi::Function for_xla(ffi::Function function, int array_count,
                      ffi::Array<ffi::Array<ffi::Any>> texts, ffi::Array<int> updated) {
  TVM_FFI_ICHECK_LE(array_count + texts.size(), kMaxArguments);
  return ffi::Function::FromPacked([=](ffi::PackedArgs given, ffi::Any* result) {
    const uint64_t present = given[0].cast<int64_t>();
    ffi::Any strings[kMaxArguments];
    ffi::AnyView args[kMaxArguments];
    int next = 1, count = array_count;
    for (const ffi::Array<ffi::Any>& own : texts) {
      if (present >> count & 1) {
        if (!own.empty()) strings[count] = own[given[next].cast<int64_t>()];
        args[count] = own.empty() ? given[next] : ffi::AnyView(strings[count]);
      }
      ++next, ++count;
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
    function.CallPacked(args, count, result);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(_reordered, reordered)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_for_xla, for_xla)

}  // namespace tvm_kernels
