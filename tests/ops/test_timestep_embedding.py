import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, verify

import tvm_kernels as tk
from tvm_kernels._dtypes import numpy_dtype

INTEGERS = [f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64)]


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    t = rng.uniform(0, 1000, (2, 3)).astype(np.float32)
    verify(host, tk.timestep_embedding, t, 256, dtype=dtype, array_layout=layout)


@pytest.mark.parametrize(
    "dtype", [*ACTIVATIONS, "float64", "float8_e4m3fn", "float8_e5m2", *INTEGERS]
)
@pytest.mark.parametrize("dim", [64, 66])
def test_every_timestep_dtype(backend, dtype, dim, rng):
    t = rng.uniform(0 if dtype[0] == "u" else -120, 120, 9).astype(numpy_dtype(dtype))
    verify(backend, tk.timestep_embedding, t, dim)


@pytest.mark.parametrize("dim", [0, 1, 4, 7, 33, 320, 2049, 5000])
@pytest.mark.parametrize("flip", [False, True])
def test_options(backend, dim, flip, rng):
    t = rng.uniform(0, 1, 5)
    options = {"downscale_freq_shift": 0.5, "scale": 1000.0, "max_period": 500}
    verify(backend, tk.timestep_embedding, t, dim, flip_sin_to_cos=flip, **options)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (3000,)])
def test_shapes(host, shape, rng):
    t = np.asarray(rng.uniform(0, 1000, shape), np.float32)
    assert verify(host, tk.timestep_embedding, t, 512).shape == (*shape, 512)


@pytest.mark.parametrize(("count", "dim"), [(150001, 3), (150001, 6), (70001, 33)])
def test_many_narrow_rows(backend, count, dim, rng):
    t = rng.uniform(0, 1000, count).astype(np.float32)
    verify(backend, tk.timestep_embedding, t, dim, downscale_freq_shift=0)


@pytest.mark.parametrize("dim", [99, 264, 515])
@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_many_rows_on_two_axes(backend, dim, layout, rng):
    t = rng.uniform(0, 1000, (70, 90)).astype(np.float32)
    verify(backend, tk.timestep_embedding, t, dim, dtype="bfloat16", array_layout=layout)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("dim", [99, 512, 515])
def test_a_row_does_not_depend_on_the_others(backend, dtype, dim, rng):
    t = rng.uniform(0, 1000, 5000).astype(np.float32)
    t[1:10] = np.nan, np.inf, 0, -0.0, -5e15, 8e15, 2e16, -1e17, 3e38
    few, many = (call(backend, tk.timestep_embedding, own, dim, dtype=dtype) for own in (t[:20], t))
    assert_same_bits(few, many[:20])


def test_large_angles_keep_float32_accuracy(backend):
    verify(backend, tk.timestep_embedding, np.array([999.123456789, 123456.789, -1e7]), 128)


def test_order_of_halves(backend):
    options = {"flip_sin_to_cos": True, "downscale_freq_shift": 0}
    embedding = verify(backend, tk.timestep_embedding, np.array([1]), 4, **options)
    np.testing.assert_allclose(embedding, [[0.5403, 0.99995, 0.8415, 0.0100]], atol=5e-5)


@pytest.mark.parametrize(("dim", "flip", "shift"), [(256, True, 0), (320, False, 1), (33, True, 1)])
def test_agrees_with_diffusers(torch_host, module, dim, flip, shift, rng):
    embeddings = module("diffusers.models.embeddings")
    t = torch_host.put(rng.uniform(0, 1000, 16).astype(np.float32))
    theirs = embeddings.get_timestep_embedding(t, dim, flip, shift)
    ours = tk.timestep_embedding(t, dim, flip_sin_to_cos=flip, downscale_freq_shift=shift)
    # Their float32 angles, of up to 1000, carry a few roundings.
    np.testing.assert_allclose(torch_host.get(ours), torch_host.get(theirs), atol=1000 * 2.0**-22)
