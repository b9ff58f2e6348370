"""The edges of the number formats."""

import ml_dtypes
import numpy as np
import pytest
from calls import Sample, every_operator
from harness import ACTIVATIONS, QUANTIZED, assert_same_bits, bits, call, full, normal, verify
from paged import paged

import tvm_kernels as tk
from tvm_kernels._dtypes import numpy_dtype
from tvm_kernels._reference.expected import LARGEST_QUANTIZED, wide

special_values = pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])


@special_values
@pytest.mark.parametrize("width", [24, 100, 4096, 40000])
def test_a_bad_value_stays_in_its_row_and_visible(backend, value, width, rng):
    x, row = normal(rng, (3, width), "bfloat16"), normal(rng, width, "bfloat16")
    spoiled = x.copy()
    spoiled[1, width - 3] = value
    angles = normal(rng, 8, "float32")
    for op, args, options in [
        (tk.rms_norm, (row,), {}),
        (tk.layer_norm, (row, row), {}),
        (tk.rope, (angles, angles), {"norm_weight": row}),
    ]:
        clean, y = (call(backend, op, a, *args, **options) for a in (x, spoiled))
        assert_same_bits(y[::2], clean[::2])
        assert np.isnan(wide(y[1])).any()
    for quant in QUANTIZED:
        clean, (y, _, scale, *_) = (
            call(backend, tk.fused_rms_norm, a, quant=quant) for a in (x, spoiled)
        )
        assert_same_bits((y[::2], scale[::2]), (clean[0][::2], clean[2][::2]))
        assert np.isnan(scale[1])


@every_operator
@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_different_nans_give_the_same_bits_in_any_layout(backend, name, dtype, rng):
    sample = Sample(name, dtype, head_size=72)
    for array in sample.arrays:
        if array.dtype.name in ACTIVATIONS:
            raw = bits(array)
            nans = ~rng.integers(0, 64, raw.shape, raw.dtype)
            array[...] = np.where(rng.random(raw.shape) < 0.3, nans, raw).view(array.dtype)
    with np.errstate(all="ignore"):
        verify(backend, sample.op, *sample.args, array_layout="stepped", **sample.options)


@pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512"], indirect=True)
def test_the_cpu_stores_the_usual_float32_nan(backend):
    x = np.resize(np.array([np.nan, -np.nan, -0.0, -1e-45, -np.inf], np.float32), 40)
    y = call(backend, tk.residual_gate_add, x, full(40, -0.0, "float32"), full(40, 1, "float32"))
    assert_same_bits(y, np.where(np.isnan(x), np.float32("nan"), x))


def test_a_nan_row_has_nan_group_scales(backend, rng):
    x = normal(rng, (2, 256), "float16")
    x[0, 7] = np.nan
    scale = call(backend, tk.fused_rms_norm, x, quant="int8", group_size=32)[2]
    assert np.isnan(scale[0]).all() and np.isfinite(scale[1]).all()


@pytest.mark.parametrize("place", ["q", "k", "v"])
@pytest.mark.parametrize(
    ("dtype", "stored"), [("float16",) * 2, ("float32",) * 2, ("bfloat16", "float8_e4m3fn")]
)
def test_nan_stays_in_its_sequence_and_head(backend, place, dtype, stored, rng):
    q, (k, v, table, lengths) = normal(rng, (3, 4, 64), dtype), paged(rng, [900] * 3, dtype=stored)
    clean = call(backend, tk.decode_attention, q, k, v, table, lengths)
    {"q": q[1, :2], "k": k[table[1, 30], 5, 0], "v": v[table[1, 30], 5, 0]}[place][..., 9] = np.nan
    o = call(backend, tk.decode_attention, q, k, v, table, lengths)
    assert np.isnan(wide(o[1, :2, 9])).all()
    o[1, :2] = clean[1, :2]
    assert_same_bits(o, clean)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_subnormal_and_largest_values(backend, dtype, rng):
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    tiny = (rng.integers(-9, 9, (3, 200)) * float(limits.smallest_subnormal)).astype(
        numpy_dtype(dtype)
    )
    huge = (rng.choice([-1, 1], (3, 200)) * float(limits.max)).astype(numpy_dtype(dtype))
    half, ones = full((3, 200), 0.5, dtype), full((3, 200), 1, dtype)
    for x in (tiny, huge):
        verify(backend, tk.residual_gate_add, x, x, half)
        verify(backend, tk.rms_norm, ones, x[0], eps=0)
        verify(backend, tk.rope, x, half[0, :100], half[0, :100])
        verify(backend, tk.gated_activation, x, half)
    verify(backend, tk.add_rms_norm, tiny, tiny, eps=1)
    if dtype == "float16":
        verify(backend, tk.fused_rms_norm, huge, quant="int8")
        verify(backend, tk.layer_norm, tiny, eps=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [1e-30, 1e36])
def test_attention_to_values_at_the_ends_of_the_range(backend, dtype, size, rng):
    q, k, v = (normal(rng, (1, 20, 1, 64), dtype, scale) for scale in (1, 1, size))
    verify(backend, tk.decode_attention, q[:, 0], k, v, None, np.array([20]))


def test_eps_zero(backend, rng):
    x = normal(rng, (2, 64), "float32", 1e-15)
    x[1] = 0
    for op in (tk.rms_norm, tk.layer_norm):
        y = verify(backend, op, x, eps=0)
        assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


def test_scales_at_the_ends_of_float32(backend, rng):
    x = normal(rng, (2, 64), "float32")
    for size in (1e-42, 1e-37, 1e37):
        verify(backend, tk.fused_rms_norm, x, full(64, size, "float32"), quant="float8_e4m3fn")


@pytest.mark.parametrize("quant", QUANTIZED)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_through_the_8_bit_conversions(backend, dtype, quant):
    values = np.arange(65536, dtype=np.uint16).view(numpy_dtype(dtype))
    with np.errstate(all="ignore"):
        exact = np.clip(wide(values), -LARGEST_QUANTIZED[quant], LARGEST_QUANTIZED[quant])
        exact = wide(
            (np.rint(np.nan_to_num(exact)) if quant == "int8" else exact).astype(numpy_dtype(quant))
        )
    y = call(
        backend, tk.fused_rms_norm, full(65536, 1, dtype), values, 0, quant=quant, static_scale=1.0
    )[0]
    np.testing.assert_array_equal(wide(y), exact)
    if quant != "float8_e5m2":
        cache, new = full((1, 512, 1, 128), 0, quant), values.reshape(512, 1, 128)
        stored = call(backend, tk.append_kv, cache, cache, new, new, np.arange(512))
        np.testing.assert_array_equal(wide(stored).reshape(2, -1), [exact] * 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_in_even_and_odd_columns(backend, dtype, rng):
    values = np.arange(65536, dtype=np.uint16).view(numpy_dtype(dtype))
    for row in (values, np.roll(values, 1)):
        with np.errstate(all="ignore"):
            verify(
                backend,
                tk.residual_gate_add,
                rng.permutation(row),
                row,
                normal(rng, 65536, dtype),
                array_layout="stepped",
            )
            weighted = call(backend, tk.rms_norm, full(65536, 1, dtype), row, 0)
            np.testing.assert_array_equal(wide(weighted), wide(row))


@pytest.mark.parametrize("stored", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_every_8_bit_value_is_read_back(backend, dtype, stored):
    v = np.arange(256, dtype=np.uint8).view(numpy_dtype(stored)).reshape(1, 1, 1, 256)
    o = call(
        backend,
        tk.decode_attention,
        full((1, 1, 256), 1, dtype),
        np.zeros_like(v),
        v,
        None,
        np.array([1]),
    )
    np.testing.assert_allclose(wide(o).ravel(), wide(v).ravel(), rtol=2.0**-22)
