// Streams and graphs, for frameworks that tvm-ffi does not know.
#include "cuda/streams.h"

#include "ffi/exports.h"

namespace tvm_kernels {
namespace {

void* as_stream(int64_t handle) { return reinterpret_cast<void*>(handle); }

// Takes a function, a CUDA device's number, a stream, and the function's arguments. Setting the
// stream from Python costs as much as the launch.
void call_on_stream(ffi::PackedArgs args, ffi::Any* result) {
  struct RestoreStream {
    int device;
    TVMFFIStreamHandle previous = nullptr;
    ~RestoreStream() { TVMFFIEnvSetStream(kDLCUDA, device, previous, nullptr); }
  } restore{args[1].cast<int>()};
  TVMFFIEnvSetStream(kDLCUDA, restore.device, as_stream(args[2].cast<int64_t>()),
                     &restore.previous);
  args[0].cast<ffi::Function>().CallPacked(args.Slice(3), result);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(_stream_caller,
                              [] { return ffi::Function::FromPacked(call_on_stream); })
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_is_capturing, [](int id, int64_t stream) {
  return translating_errors([&] { return cuda::is_capturing(id, as_stream(stream)); });
})
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_order_streams, [](int id, int64_t first, int64_t then) {
  translating_errors([&] { cuda::order_streams(id, as_stream(first), as_stream(then)); });
})
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_watch_capture, [](int id, int64_t stream) {
  return translating_errors([&] { return int64_t(cuda::watch_capture(id, as_stream(stream))); });
})
TVM_FFI_DLL_EXPORT_TYPED_FUNC(_take_dead_captures, [] {
  const std::vector<uint64_t> numbers = cuda::take_dead_captures();
  return ffi::Shape(numbers.begin(), numbers.end());
})

}  // namespace tvm_kernels
