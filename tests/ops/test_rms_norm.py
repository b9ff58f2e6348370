import numpy as np
import pytest
from harness import (
    ACTIVATIONS,
    QUANTIZED,
    assert_same_bits,
    call,
    fetch,
    full,
    normal,
    pick,
    random_quantization,
    verify,
)

import tvm_kernels as tk
from tvm_kernels._dtypes import numpy_dtype
from tvm_kernels._reference.expected import LARGEST_QUANTIZED, wide

WIDTHS = (1, 7, 8, 24, 64, 100, 128, 256, 520, 1024, 3420, 3584, 4096, 8192, 12288, 40000, 70001)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    x, residual = (normal(rng, (2, 3, 320), dtype) for _ in range(2))
    weight = normal(rng, 320, dtype)
    verify(host, tk.rms_norm, x, weight, array_layout=layout)
    verify(host, tk.add_rms_norm, x, residual, weight, rounding="stepwise", array_layout=layout)
    verify(
        host,
        tk.fused_rms_norm,
        x,
        weight,
        residual=residual,
        quant="float8_e4m3fn",
        smooth_scale=normal(rng, 320, "float32"),
        group_size=64,
        return_inv_rms=True,
        return_unquantized=True,
        array_layout=layout,
    )


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_widths(backend, dtype, rng):
    for width in WIDTHS:
        x, residual = (normal(rng, (3, width), dtype) for _ in range(2))
        weight = normal(rng, width, dtype)
        verify(backend, tk.rms_norm, x, weight, array_layout="misaligned")
        verify(backend, tk.fused_rms_norm, x, weight, residual=residual, quant="int8")


def random_options(rng, rows, width, dtype):
    options = {
        "eps": pick(rng, 1e-6, 0.0, 0.5),
        "weight": pick(
            rng,
            None,
            normal(
                rng, pick(rng, width, width, (rows, width)), pick(rng, dtype, dtype, *ACTIVATIONS)
            ),
        ),
        "residual": pick(rng, None, normal(rng, (rows, width), pick(rng, dtype, dtype, "float32"))),
        "store_residual": pick(rng, True, False),
        "weight_offset": pick(rng, 0.0, 1.0),
        "rounding": pick(rng, "once", "stepwise"),
        "out_dtype": pick(rng, None, None, dtype, *ACTIVATIONS),
        "return_inv_rms": pick(rng, True, False),
        "quant": pick(rng, None, *QUANTIZED),
    }
    if options["quant"]:
        options["return_unquantized"] = pick(rng, True, False)
        options |= random_quantization(rng, width)
    return options


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_options_combine(backend, dtype, rng):
    for _ in range(120):
        rows, width = int(rng.choice([1, 5])), int(rng.choice([*WIDTHS[:-2], 32, 384, 33024]))
        options = random_options(rng, rows, width, dtype)
        layout = str(rng.choice(backend.layouts))
        x = normal(rng, (rows, width), dtype, scale=3)
        verify(backend, tk.fused_rms_norm, x, array_layout=layout, **options)


@pytest.mark.parametrize("width", [64, 256, 1024, 4096, 32768])
def test_options_combine_on_many_rows(backend, width, rng):
    for dtype in ACTIVATIONS:
        rows = 1_200_000 // width
        x = normal(rng, (rows, width), dtype)
        verify(backend, tk.fused_rms_norm, x, **random_options(rng, rows, width, dtype))


def test_float32_stream_beside_16_bit_weight(backend, rng):
    x, residual = normal(rng, (4, 512), "float32"), normal(rng, (4, 512), "bfloat16")
    weight = normal(rng, 512, "bfloat16")
    y, total = verify(backend, tk.add_rms_norm, x, residual, weight, out_dtype="bfloat16")
    assert (y.dtype.name, total.dtype.name) == ("bfloat16", "float32")


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_fused_add_has_the_bits_of_two_calls(backend, dtype, rng):
    x, residual = (normal(rng, (9, 3584), dtype) for _ in range(2))
    y, total = call(backend, tk.add_rms_norm, x, residual)
    assert_same_bits((y, total), (call(backend, tk.rms_norm, x + residual), x + residual))


@pytest.mark.parametrize("width", [128, 4096, 4100, 32768])
def test_batch_does_not_change_the_bits(backend, width, rng):
    x = np.tile(normal(rng, (1, width), "bfloat16"), (4096 if width < 5000 else 256, 1))
    alone = call(backend, tk.fused_rms_norm, x[:1], return_inv_rms=True)
    for rows in (255, 256, len(x)):
        among = call(backend, tk.fused_rms_norm, x[:rows], return_inv_rms=True)
        assert_same_bits([None if r is None else r[-1:] for r in among], alone)


@pytest.mark.parametrize("width", [96, 4096, 70001])
def test_in_place(backend, width, rng):
    values = [normal(rng, (5, width), "float16") for _ in range(2)]
    expected = call(backend, tk.add_rms_norm, *values)
    for order in (1, -1):
        x, residual = map(backend.put, values)
        out, residual_out = (x, residual)[::order]
        tk.add_rms_norm(x, residual, out=out, residual_out=residual_out)
        assert_same_bits(fetch(backend, (out, residual_out)), expected)


def test_a_nan_sum_has_the_same_bits_in_every_column(backend):
    x, residual = (np.full(67, v, numpy_dtype("bfloat16")) for v in (np.inf, -np.inf))
    _, total = call(backend, tk.add_rms_norm, x, residual)
    assert (total.view(np.uint16) == 0x7FFF).all()


def test_the_sum_may_replace_the_weight(backend, rng):
    values = [normal(rng, 4096, "bfloat16") for _ in range(3)]
    x, residual, weight = map(backend.put, values)
    results = tk.add_rms_norm(x, residual, weight, residual_out=weight)
    assert_same_bits(fetch(backend, results), verify(backend, tk.add_rms_norm, *values))


def test_scales_may_be_column_major(backend, rng):
    x = normal(rng, (6, 512), "bfloat16")
    options = {"quant": "float8_e4m3fn", "group_size": 128}
    out = tk.RmsNormResult(scale=backend.poisoned((6, 4), "float32", "transposed"))
    result = tk.fused_rms_norm(backend.put(x), out=out, **options)
    assert result.scale is out.scale
    assert_same_bits(fetch(backend, result), call(backend, tk.fused_rms_norm, x, **options))


def test_many_axes_that_do_not_merge(backend, rng):
    verify(
        backend, tk.rms_norm, normal(rng, (2, 3, 2, 2, 3, 2, 8), "float32"), array_layout="stepped"
    )


def test_column_stride(backend):
    x = backend.put(np.array([[3, 6], [4, 8]], np.float32)).T
    np.testing.assert_allclose(backend.get(tk.rms_norm(x)), [[0.8485, 1.1314]] * 2, atol=1e-4)


@pytest.mark.parametrize("width", [3584, 16384, 262144])
@pytest.mark.parametrize("quant", [None, *QUANTIZED])
def test_ones_at_awkward_widths(backend, width, quant):
    ones = full((2, width), 1, "bfloat16")
    y, total, scale, *_ = verify(backend, tk.fused_rms_norm, ones, residual=ones, quant=quant)
    largest = LARGEST_QUANTIZED.get(quant, 1)
    assert (wide(total) == 2).all() and (wide(y) == largest).all()
    assert quant is None or scale == pytest.approx(1 / largest, rel=1e-6)


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 8), (3, 0), (0,)])
def test_empty(host, shape):
    x = full(shape, 1, "float16")
    assert verify(host, tk.rms_norm, x).shape == shape
    verify(host, tk.fused_rms_norm, x, residual=x, quant="int8", return_inv_rms=True)


def test_squares_that_overflow_half(backend):
    assert (verify(backend, tk.rms_norm, full((2, 4096), 300, "float16")) == 1).all()


@pytest.mark.parametrize("quant", QUANTIZED)
def test_zero_row(backend, quant):
    y, _, scale, *_ = verify(backend, tk.fused_rms_norm, full((2, 256), 0, "float16"), quant=quant)
    assert (wide(y) == 0).all() and (scale > 0).all() and np.isfinite(scale).all()


def test_each_float8_has_its_own_limit(backend):
    x, weight = full((1, 64), 1, "float16"), full(64, 1024, "float16")
    for quant, value in (("float8_e5m2", 1024), ("float8_e4m3fn", 448), ("int8", 127)):
        for sign in (1, -1):
            y = verify(backend, tk.fused_rms_norm, x * sign, weight, quant=quant, static_scale=1.0)
            assert (wide(y[0]) == sign * value).all()


def test_float32_weight_with_offset(backend):
    x, weight = full((2, 64), 1, "bfloat16"), full(64, 0.5, "float32")
    assert (wide(verify(backend, tk.rms_norm, x, weight, weight_offset=1)) == 1.5).all()


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_a_weight_per_head_has_the_bits_of_a_call_per_head(backend, dtype, rng):
    x, weight = normal(rng, (2, 5, 3, 128), dtype), normal(rng, (3, 128), dtype)
    heads = [call(backend, tk.rms_norm, x[:, :, h], weight[h]) for h in range(3)]
    assert_same_bits(verify(backend, tk.rms_norm, x, weight), np.stack(heads, axis=2))


@pytest.mark.parametrize("bound", [3.5, full(1, 3.5, "float32")], ids=["number", "array"])
def test_scale_ub_bounds_the_scale_and_keeps_nan(backend, bound):
    x, weight = full((3, 64), 1, "float16"), full((3, 64), 1, "float16")
    weight[:, 0] = 100, 1.75, np.nan
    options = {"eps": 0.0, "quant": "float8_e4m3fn", "scale_ub": bound}
    y, _, scale, *_ = verify(backend, tk.fused_rms_norm, x, weight, **options)
    np.testing.assert_allclose(scale[:, 0], [2**-7, 2**-8, np.nan], rtol=1e-6)
    assert wide(y[:2, :2]).tolist() == [[448, 128], [448, 256]]
