// The order between streams, and the lives of the graphs that they capture.
#pragma once

#include <cstdint>
#include <vector>

namespace tvm_kernels::cuda {

bool is_capturing(int id, void* stream);

/// Makes later work on `then` wait for what `first` holds now. It does nothing if either is being
/// captured: a graph cannot wait for work outside it.
void order_streams(int id, void* first, void* then);

/// The number of the capture that `stream` is in, or 0.
uint64_t watch_capture(int id, void* stream);

/// Takes the numbers from `watch_capture` whose graphs have since been destroyed, with every copy
/// and executable, and have finished running.
std::vector<uint64_t> take_dead_captures();

}  // namespace tvm_kernels::cuda
