import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, fetch, normal, verify
from paged import paged

import tvm_kernels as tk
from tvm_kernels import _reference


def parts(rng, shape, dtype):
    """Two of them, each empty in some rows, where its output is NaN."""
    arrays = []
    for _ in range(2):
        o, lse = normal(rng, shape, dtype), normal(rng, shape[:-1], "float32", 5)
        is_empty = rng.random(shape[:-1]) < 0.3
        o[is_empty], lse[is_empty] = np.nan, -np.inf
        arrays += [o, lse]
    return arrays


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    verify(host, tk.merge_attention, *parts(rng, (5, 8, 64), dtype), array_layout=layout)


@pytest.mark.parametrize("shape", [(8,), (0, 8), (4, 0), (30, 1), (30, 46), (9, 5000), (3000, 128)])
def test_shapes(backend, shape, rng):
    verify(backend, tk.merge_attention, *parts(rng, shape, "bfloat16"))


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("width", [9, 72, 250, 264, 1025])
def test_rows_off_alignment(backend, dtype, width, rng):
    verify(
        backend, tk.merge_attention, *parts(rng, (7, 13, width), dtype), array_layout="misaligned"
    )


@pytest.mark.parametrize("width", [64, 77, 5000, 5001])
def test_in_place(backend, width, rng):
    values = parts(rng, (40, width), "float16")
    for first in (0, 2):
        arrays = [backend.put(array) for array in values]
        merged = tk.merge_attention(*arrays, out=arrays[first : first + 2])
        assert_same_bits(fetch(backend, merged), call(backend, tk.merge_attention, *values))


def test_parts_of_a_sequence_give_the_whole(backend, rng):
    q, sinks = normal(rng, (3, 4, 64), "float32"), normal(rng, 4, "float32")
    *cache, lengths = paged(rng, [300, 90, 10], dtype="float32")
    cut = np.array([128, 33, 10])
    head = call(backend, tk.decode_attention, q, *cache, cut, sinks=sinks, return_lse=True)
    tail = call(backend, tk.decode_attention, q, *cache, lengths, seq_starts=cut, return_lse=True)
    whole = _reference.decode_attention(q, *cache, lengths, sinks=sinks, return_lse=True)
    _reference.check(call(backend, tk.merge_attention, *head, *tail), whole)


@pytest.mark.parametrize("marks", [(np.inf, np.inf), (np.inf, -np.inf), (-np.inf, np.inf)])
def test_an_lse_of_plus_infinity_is_empty_too(backend, marks, rng):
    o, lse = normal(rng, (3, 64), "float16"), normal(rng, 3, "float32", 5)
    first, second = ([np.full_like(o, np.nan), np.full_like(lse, mark)] for mark in marks)
    assert_same_bits(verify(backend, tk.merge_attention, *first, o, lse), (o, lse))
    assert_same_bits(verify(backend, tk.merge_attention, o, lse, *second), (o, lse))
    nothing, least = verify(backend, tk.merge_attention, *first, *second)
    assert not nothing.any() and (least == -np.inf).all()
