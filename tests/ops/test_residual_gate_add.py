import itertools

import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, full, normal, verify

import tvm_kernels as tk


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    residual, update = (normal(rng, (2, 5, 136), dtype) for _ in range(2))
    gate = normal(rng, (2, 1, 136), dtype)
    verify(host, tk.residual_gate_add, residual, update, gate, array_layout=layout)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("width", [1, 13, 64, 3420])
def test_every_broadcast(backend, dtype, width, rng):
    shape = (2, 3, 4, width)
    residual, update = (normal(rng, shape, dtype) for _ in range(2))
    shapes = [*itertools.product(*((1, n) for n in shape)), (width,), (4, 1), ()]
    for gate_shape, gate_dtype in itertools.product(shapes, ACTIVATIONS):
        verify(backend, tk.residual_gate_add, residual, update, normal(rng, gate_shape, gate_dtype))


@pytest.mark.parametrize(
    "dtypes",
    [
        *((dtype, dtype, dtype) for dtype in ACTIVATIONS),
        ("bfloat16", "bfloat16", "float32"),
        ("float32", "bfloat16", "bfloat16"),
        ("float32", "float16", "float32"),
        ("float32", "float32", "bfloat16"),
        ("float16", "float16", "bfloat16"),
        ("float16", "float32", "float16"),
    ],
    ids="-".join,
)
def test_has_the_bits_of_eager_pytorch(torch_host, dtypes, rng):
    shapes = [(3, 70, 2048), (3, 70, 2048), (3, 1, 2048)]
    values = [normal(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    residual, update, gate = map(torch_host.put, values)
    eager = torch_host.get((residual + update * gate).to(residual.dtype))
    assert_same_bits(verify(torch_host, tk.residual_gate_add, *values), eager)


def test_in_place(backend, rng):
    values = [normal(rng, (7, 1000), "bfloat16") for _ in range(3)]
    for target in range(3):
        arrays = [backend.put(array) for array in values]
        tk.residual_gate_add(*arrays, out=arrays[target])
        assert_same_bits(backend.get(arrays[target]), call(backend, tk.residual_gate_add, *values))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 8), (300_001,)])
def test_extreme_shapes(host, shape, rng):
    residual, update = (normal(rng, shape, "float32") for _ in range(2))
    verify(host, tk.residual_gate_add, residual, update, full((), 0.3, "float32"))


def test_broadcast_views_as_inputs(get_host, rng):
    row, gate = normal(rng, 64, "float16"), normal(rng, (5, 1), "float16")
    views = [np.broadcast_to(array, (5, 64)) for array in (row, gate, gate)]
    expected = verify(get_host("numpy-cpu"), tk.residual_gate_add, *views)
    assert_same_bits(tk.residual_gate_add(*views), expected)
