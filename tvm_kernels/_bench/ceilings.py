"""How fast the hardware is: a copy, a kernel that only reads, and a matrix product."""

import functools

import torch

import tvm_kernels as tk

from .case import Call, random

_THREADS, _VECTORS = 256, 4

_READ = f"""
#include <tvm_kernels/device/global.cuh>
using namespace tvm_kernels::device;

__global__ void read(const int* data, int* sink, long vectors) {{
  Array<int, 4> sum{{}};
#pragma unroll
  for (int k = 0; k < {_VECTORS}; ++k) {{
    const long i = (long(blockIdx.x) * {_VECTORS} + k) * {_THREADS} + threadIdx.x;
    sum += load<4, Cache::kReadOnly>(data + 4 * min(i, vectors - 1));
  }}
  if ((sum[0] ^ sum[1]) == 1 && (sum[2] ^ sum[3]) == 2) *sink = 0;  // Keeps the loads.
}}
"""


_COPY = """
__global__ void copy(const int4* from, int4* to, long vectors) {
  const long i = long(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < vectors) to[i] = from[i];
}
"""


def _words(count: int, device: str) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (count,), dtype=torch.int32, device=device)


@functools.cache
def _kernel(source: str, name: str) -> tk.Kernel:
    return tk.compile_kernel(source, name)


def library_copy(size: int, device: str) -> Call:
    source = _words(size // 8, device)
    return functools.partial(torch.zeros_like(source).copy_, source)


def _kernel_copy(size: int, device: str) -> Call:
    vectors = size // 32
    arguments = (_words(4 * vectors, device), _words(4 * vectors, device), vectors)
    return functools.partial(
        _kernel(_COPY, "copy"), *arguments, grid=-(-vectors // _THREADS), block=_THREADS
    )


def _read(size: int, device: str) -> Call:
    vectors = size // 16
    arguments = (_words(4 * vectors, device), _words(1, device), vectors)
    grid = -(-vectors // (_THREADS * _VECTORS))
    return functools.partial(_kernel(_READ, "read"), *arguments, grid=grid, block=_THREADS)


def product(flops: int, device: str) -> Call:
    """Of nearly square matrices: in bfloat16 on a GPU, and in float32 on the CPU."""
    side = 256 * max(round((flops / 2) ** (1 / 3) / 256), 1)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    rows = max(round(flops / (2 * side**2)), 1)
    a, b = random(device, rows, side, dtype=dtype), random(device, side, side, dtype=dtype)
    return functools.partial(torch.mm, a, b.T, out=torch.empty_like(a))


#: Of a GPU. The fastest counts, since in a graph `copy_` sometimes goes to the slower copy engine.
CEILINGS = {"copy": (library_copy, _kernel_copy), "read": (_read,), "product": (product,)}
