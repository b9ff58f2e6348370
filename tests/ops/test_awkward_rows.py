"""Shapes and views beside the usual ones. On CUDA most have a kernel of their own, and `verify`
compares its bits with those of the contiguous call."""

import numpy as np
import pytest
from harness import (
    ACTIVATIONS,
    QUANTIZED,
    assert_same_bits,
    call,
    explain,
    fetch,
    normal,
    pick,
    random_quantization,
    verify,
)
from layouts import Arbitrary

import tvm_kernels as tk


def shifted(offset, padding=0, rank=2):
    return Arbitrary(list(range(rank)), [1] * rank, padding, offset)


def channels_first(rank):
    return Arbitrary([0, rank - 1, *range(1, rank - 1)], [1] * rank, 0, 0)


def assert_view_has_the_same_bits(host, op, layout, x, *args, **options):
    """With x alone in `layout`, for a new result and, unless that is a tuple, in place."""
    expected = verify(host, op, x, *args, **options)
    view, others = host.put(x, layout), [host.put(array) for array in args]
    options = {name: host.put(value) for name, value in options.items()}
    assert_same_bits(fetch(host, op(view, *others, **options)), expected)
    if not isinstance(expected, tuple):
        assert_same_bits(fetch(host, op(view, *others, **options, out=view)), expected)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("width", [3, 9, 81, 1025, 4095, 20001])
def test_rows_at_every_misalignment(backend, dtype, width, rng):
    """An odd width starts each of 17 rows at another byte of a vector."""
    x, update = (normal(rng, (17, width), dtype, mean=1) for _ in range(2))
    weight = normal(rng, width, pick(rng, dtype, "float32"))
    scale, shift = (normal(rng, pick(rng, width, x.shape), dtype) for _ in range(2))
    quantizing = {"residual": update, "quant": "int8", "return_unquantized": True}
    for op, args, options in (
        (tk.rms_norm, (x, weight), {}),
        (tk.fused_rms_norm, (x, weight), quantizing),
        (tk.gate_add_norm_modulate, (x, update, weight, scale, shift), {}),
        (tk.residual_gate_add, (x, update, weight), {}),
        (tk.gated_activation, (x, update), {}),
    ):
        verify(backend, op, *args, array_layout="stepped", **options)
        layout = shifted(int(rng.integers(1, 8)), padding=2)
        assert_view_has_the_same_bits(backend, op, layout, *args, **options)


def random_norm(rng, x):
    """An operator with its other arguments and options, and operands of any dtype and extent."""
    batch, _, width = x.shape

    def operand(*others):
        shape = pick(rng, width, width, (batch, 1, width), *others)
        return normal(rng, shape, pick(rng, x.dtype.name, *ACTIVATIONS))

    update = normal(rng, x.shape, pick(rng, x.dtype.name, "float32"))
    options = {"weight": pick(rng, None, operand()), "rounding": pick(rng, "once", "stepwise")}
    quantizing = {"quant": pick(rng, *QUANTIZED), **random_quantization(rng, width)}
    if rng.random() < 0.3:
        options |= {"residual": pick(rng, None, update), "return_inv_rms": True}
        options |= pick(rng, {}, quantizing | {"return_unquantized": pick(rng, False, True)})
        return tk.fused_rms_norm, (), options | {"weight_offset": pick(rng, 0.0, 1.0)}
    gate, scale, shift = (operand(x.shape, (batch, 1, 1)) for _ in range(3))
    name, args = pick(
        rng,
        ("norm_modulate", (scale, shift)),
        ("gate_add_norm_modulate", (update, gate, scale, shift)),
    )
    options |= {"bias": pick(rng, None, operand()), "norm": pick(rng, "layer", "rms")}
    if rng.random() < 0.5:
        return getattr(tk, name), args, options
    return getattr(tk, f"{name}_quantize"), args, options | quantizing


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("width", [1, 70, 256, 293, 1050, 4321, 8192, 10273, 40001])
def test_streamed_rows_have_the_bits_of_the_general_kernel(get_host, dtype, width, rng):
    host = get_host("torch-cuda")
    for _ in range(6):
        x = normal(rng, (3, min(20000 // width + 1, 77), width), dtype, mean=1)
        op, args, options = random_norm(rng, x)
        verify(host, op, x, *args, array_layout="stepped", **options)
        verify(host, op, x, *args, array_layout="misaligned", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [70, 1050, 10273, 40001])
def test_a_block_streams_many_rows(get_host, dtype, width, rng):
    """Each block has several turns, and in some the modulation changes between them."""
    host, shape = get_host("torch-cuda"), (7, 2 * 10**6 // width, width)
    x, row = normal(rng, shape, dtype, mean=1), normal(rng, (7, 1, width), "float32")
    x[:, ::5] = 777.7
    for op, args in (
        (tk.norm_modulate_quantize, (row, -row, "int8")),
        (tk.gate_add_norm_modulate, (x[::-1].copy(), row, x, row)),
    ):
        ran = explain(host, op, x, *args)
        assert "streaming" in ran or (" sm_80 " in ran and width > 10000)
        assert_same_bits(call(host, op, x, *args), call(host, op, host.put(x, "stepped"), *args))


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize("width", [128, 384, 4096])
def test_groups_of_misaligned_rows(backend, group_size, width, rng):
    x, options = normal(rng, (9, width), "bfloat16"), {"quant": "int8", "group_size": group_size}
    verify(backend, tk.fused_rms_norm, x, array_layout="misaligned", **options)


@pytest.mark.parametrize("width", [64, 80, 520, 776])
def test_many_narrow_rows_have_the_bits_of_few(backend, width, rng):
    x, weight = normal(rng, (10**7 // width, width), "float16"), normal(rng, width, "float16")
    many = call(backend, tk.rms_norm, x, weight)
    assert_same_bits(many[-50:], verify(backend, tk.rms_norm, x[-50:], weight))


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("channels", [3, 96, 100, 512, 2056])
def test_channels_first(backend, dtype, channels, rng):
    x = normal(rng, (2, 6, 14, channels), dtype, mean=1)
    weight, bias = (normal(rng, channels, dtype) for _ in range(2))
    scale, shift = (normal(rng, (2, 1, 1, channels), dtype) for _ in range(2))
    for op, args, options in (
        (tk.rms_norm, (x, weight), {}),
        (tk.layer_norm, (x, weight, bias), {}),
        (
            tk.norm_modulate,
            (x, scale, shift),
            {"norm": "rms", "bias": bias, "rounding": "stepwise"},
        ),
    ):
        assert_view_has_the_same_bits(backend, op, channels_first(4), *args, **options)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("width", [300_001, 2**19])
def test_very_wide_rows(backend, dtype, width, rng):
    x, update = (normal(rng, (3, width), dtype, mean=1) for _ in range(2))
    weight, bias = (normal(rng, width, dtype) for _ in range(2))
    assert_view_has_the_same_bits(backend, tk.rms_norm, "contiguous", x, weight)
    assert_view_has_the_same_bits(backend, tk.layer_norm, "contiguous", x, weight, bias)
    options = {"residual": update, "quant": "int8", "return_inv_rms": True}
    verify(backend, tk.fused_rms_norm, x, weight, array_layout="stepped", **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "layout"),
    [(100, "misaligned"), (70001, "misaligned"), (3000, "transposed"), (300_001, "contiguous")],
)
def test_a_constant_row_among_others(get_host, width, layout, rng):
    host = get_host("torch-cuda")
    x, bias = normal(rng, (4, width), "float32", mean=1), normal(rng, width, "float32")
    x[2] = 777.7
    assert_view_has_the_same_bits(host, tk.layer_norm, layout, x, None, bias)
    assert_same_bits(call(host, tk.layer_norm, x, None, bias)[2], bias)


@pytest.mark.parametrize("heads", [1024, 3600])
def test_rope_with_weights_that_fill_shared_memory(backend, heads, rng):
    x, angles = normal(rng, (300_000 // heads, heads, 8), "bfloat16"), normal(rng, 4, "float32")
    angles = np.tile(angles, (len(x), 1))
    verify(backend, tk.rope, x, angles, angles, norm_weight=normal(rng, (heads, 8), "float32"))


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize(("size", "pairs"), [(72, 36), (96, 48), (80, 10), (100, 50), (520, 259)])
def test_rope_at_any_count_of_pairs(backend, dtype, size, pairs, rng):
    for heads, norm_heads in ((6, 0), (13, 1), (13, 13)):
        x = normal(rng, (37, heads, size), dtype)
        table_dtype = pick(rng, dtype, "float32")
        angles = [normal(rng, (37, pairs), table_dtype) for _ in range(2)]
        options = {
            "norm_weight": normal(rng, norm_heads * size, dtype) if norm_heads else None,
            "interleaved": pick(rng, False, True),
            "rounding": pick(rng, "once", "stepwise"),
        }
        verify(backend, tk.rope, x, *angles, array_layout="stepped", **options)
        assert_view_has_the_same_bits(backend, tk.rope, shifted(8, 8, 3), x, *angles, **options)
