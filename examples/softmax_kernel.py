"""A kernel of your own: a soft-capped softmax that reads each row once."""

import torch

import tvm_kernels as tk

SOURCE = """
#include <tvm_kernels/device/cast.cuh>
#include <tvm_kernels/device/reduce.cuh>
using namespace tvm_kernels::device;

// A block takes a row, and each of its threads one vector of 16 bytes.
__global__ void capped_softmax(const Array<bfloat16, 8>* x, Array<bfloat16, 8>* y,
                               int row_vectors, float cap) {
  const long index = long(blockIdx.x) * row_vectors + threadIdx.x;
  const bool inside = threadIdx.x < row_vectors;

  // Load and cap. A thread past the row holds minus infinity, which changes neither reduction.
  auto v = filled<Array<float, 8>>(Max::identity());
  if (inside) v = cap * map(cast<float>(x[index]) / cap, [](float t) { return tanhf(t); });

  // Reduce, within the thread and then over the block.
  const float top = block_max(fold(v, Max{}));
  v = map(v - top, [](float t) { return expf(t); });
  const float total = block_sum(fold(v, Sum{}));

  if (inside) y[index] = cast<bfloat16>(v / total);
}
"""

kernel = tk.compile_kernel(SOURCE, "capped_softmax")


def capped_softmax(x: torch.Tensor, cap: float) -> torch.Tensor:
    """Of `[rows, width]`, for a width that is a multiple of 8, up to 8192."""
    rows, vectors = x.shape[0], x.shape[1] // 8
    return kernel(x, torch.empty_like(x), vectors, cap, grid=rows, block=-(-vectors // 32) * 32)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("The kernel compiled. Running it needs a GPU, and PyTorch with CUDA.")
    x = 10 * torch.randn(64, 5000, device="cuda", dtype=torch.bfloat16)
    expected = (30 * (x.double() / 30).tanh()).softmax(-1)
    torch.testing.assert_close(capped_softmax(x, 30.0).double(), expected, rtol=2**-7, atol=0)
    print("capped_softmax agrees with PyTorch")
