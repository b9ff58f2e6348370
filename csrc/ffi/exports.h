// For the exports that are not operators. Those whose names start with an underscore serve the
// Python package: they are private, and may change in any release.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "core/common.h"

namespace tvm_kernels {

namespace ffi = tvm::ffi;

/// Runs `body`, and gives its errors the kind that they name.
template <class Body>
auto translating_errors(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw ffi::Error(error.kind, error.what(), "");
  }
}

/// Between contiguous arrays of one size, on tvm-ffi's stream. Pageable memory makes a copy to or
/// from a GPU blocking.
void copy_on_stream(ffi::TensorView to, ffi::TensorView from);

}  // namespace tvm_kernels
