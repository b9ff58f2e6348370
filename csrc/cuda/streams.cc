#include "cuda/streams.h"

#include <mutex>
#include <set>
#include <utility>

#include "cuda/runtime.h"
#include "cuda/status.h"

namespace tvm_kernels::cuda {
namespace {

struct Capture {
  explicit Capture(void* stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    // The legacy stream is never captured, and asking about it can fail another stream's capture.
    if (stream) {
      check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &number, &graph),
            "query the stream");
    }
    is_active = status == cudaStreamCaptureStatusActive;
  }

  bool is_active;
  unsigned long long number;
  cudaGraph_t graph;
};

struct Watched {
  std::mutex mutex;
  std::set<uint64_t> alive;
  std::vector<uint64_t> dead;
};

// Never destroyed, as CUDA's own thread reports here until the process ends.
Watched& watched = *new Watched;

void report_death(void* number) {
  const std::lock_guard lock(watched.mutex);
  watched.alive.erase(uint64_t(number));
  watched.dead.push_back(uint64_t(number));
}

bool is_new(uint64_t number) {
  const std::lock_guard lock(watched.mutex);
  return watched.alive.insert(number).second;
}

}  // namespace

bool is_capturing(int id, void* stream) {
  const DeviceGuard guard(id);
  return Capture(stream).is_active;
}

void order_streams(int id, void* first, void* then) {
  const DeviceGuard guard(id);
  if (Capture(first).is_active || Capture(then).is_active) return;
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  cudaError_t status = cudaEventRecord(event, static_cast<cudaStream_t>(first));
  if (status == cudaSuccess) status = cudaStreamWaitEvent(static_cast<cudaStream_t>(then), event);
  cudaEventDestroy(event);
  check(status, "order two streams");
}

uint64_t watch_capture(int id, void* stream) {
  const DeviceGuard guard(id);
  const Capture capture(stream);
  if (!capture.is_active) return 0;
  const uint64_t number = capture.number + 1;
  if (is_new(number)) {
    cudaUserObject_t token;
    check(cudaUserObjectCreate(&token, reinterpret_cast<void*>(number), report_death, 1,
                               cudaUserObjectNoDestructorSync),
          "watch the graph");
    check(cudaGraphRetainUserObject(capture.graph, token, 1, cudaGraphUserObjectMove),
          "watch the graph");
  }
  return number;
}

std::vector<uint64_t> take_dead_captures() {
  const std::lock_guard lock(watched.mutex);
  return std::exchange(watched.dead, {});
}

}  // namespace tvm_kernels::cuda
