// A decode step from C++. On a GPU it is captured once, on its own stream, and then replayed.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm_kernels/abi.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

namespace ffi = tvm::ffi;

#ifdef WITH_CUDA
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

const DLDevice kDevice = [] {
#ifdef WITH_CUDA
  if (int count; cudaGetDeviceCount(&count) == cudaSuccess) return DLDevice{kDLCUDAManaged, 0};
#endif
  return DLDevice{kDLCPU, 0};
}();

// Zeros that the host and the device can both reach, for the life of the program.
template <class T>
struct Buffer {
  Buffer(std::vector<int64_t> extents, DLDataTypeCode code) : shape(std::move(extents)) {
    for (int64_t extent : shape) size *= extent;
#ifdef WITH_CUDA
    if (kDevice.device_type != kDLCPU)
      check(cudaMallocManaged(reinterpret_cast<void**>(&data), size * sizeof(T)));
#endif
    if (!data) data = new T[size];
    std::fill_n(data, size, T{});
    tensor = {data, kDevice, int(shape.size()), {uint8_t(code), 8 * sizeof(T), 1}, shape.data()};
  }
  Buffer(const Buffer&) = delete;

  std::vector<int64_t> shape;
  int64_t size = 1;
  T* data = nullptr;
  DLTensor tensor;
};

// An exported function as a C++ callable, which throws ffi::Error.
ffi::Function wrap(TvmKernelsFunction* function) {
  return ffi::Function::FromExternC(nullptr, function, nullptr);
}

// Returns a function that runs `step` and waits for it.
std::function<void()> record(std::function<void()> step) {
#ifdef WITH_CUDA
  if (kDevice.device_type != kDLCPU) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t replayable;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    TVMFFIEnvSetStream(kDLCUDA, kDevice.device_id, stream, nullptr);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    step();
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&replayable, graph, 0));
    return [=] {
      check(cudaGraphLaunch(replayable, stream));
      check(cudaStreamSynchronize(stream));
    };
  }
#endif
  return step;
}

}  // namespace

int main() {
  constexpr int kQHeads = 8, kKvHeads = 2, kHeadSize = 64, kPages = 8, kPageSize = 16;
  constexpr int kLongest = kPages * kPageSize;
  Buffer<float> q({1, kQHeads, kHeadSize}, kDLFloat), o(q.shape, kDLFloat);
  Buffer<float> k({1, kKvHeads, kHeadSize}, kDLFloat), v(k.shape, kDLFloat);
  Buffer<float> k_cache({kPages, kPageSize, kKvHeads, kHeadSize}, kDLFloat),
      v_cache(k_cache.shape, kDLFloat);
  Buffer<int32_t> table({1, kPages}, kDLInt), length({1}, kDLInt), slot({1}, kDLInt);
  const auto bytes = wrap(__tvm_ffi_decode_attention_scratch_bytes)(1, 1, kQHeads, kKvHeads,
                                                                    kHeadSize, kLongest, false);
  Buffer<uint8_t> scratch({bytes.cast<int64_t>()}, kDLUInt);
  for (int i = 0; i < kPages; ++i) table.data[i] = kPages - 1 - i;

  const auto step = record([&] {
    constexpr std::nullptr_t none{};
    wrap(__tvm_ffi_rms_norm)(&k.tensor, none, &k.tensor);
    wrap(__tvm_ffi_append_kv)(&k_cache.tensor, &v_cache.tensor, &k.tensor, &v.tensor, &slot.tensor);
    wrap(__tvm_ffi_decode_attention)(&q.tensor, &k_cache.tensor, &v_cache.tensor, &table.tensor,
                                     &length.tensor, none, none, none, none, none, none, &o.tensor,
                                     none, &scratch.tensor);
  });

  // Token t has the value t. Its key, once normalised, gives a logit of 1, or -1 for odd t.
  std::fill_n(q.data, q.size, 1 / std::sqrt(float(kHeadSize)));
  double weighted = 0, total = 0;
  for (int t = 0; t < kLongest; ++t) {
    const int sign = t % 2 ? -1 : 1;
    std::fill_n(k.data, k.size, 5.0f * sign);
    std::fill_n(v.data, v.size, float(t));
    *slot.data = table.data[t / kPageSize] * kPageSize + t % kPageSize;
    *length.data = t + 1;
    step();
    weighted += std::exp(sign) * t, total += std::exp(sign);
    for (int64_t i = 0; i < o.size; ++i) {
      if (std::abs(o.data[i] - weighted / total) < 1e-3) continue;
      std::cerr << "step " << t << " gave " << o.data[i] << ", expected " << weighted / total
                << '\n';
      return EXIT_FAILURE;
    }
  }
  std::cout << kLongest << " decode steps are right on the "
            << (kDevice.device_type == kDLCPU ? "CPU" : "GPU, from a graph") << '\n';
}
