import itertools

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

WIDTHS = (1, 7, 24, 100, 128, 520, 1024, 3420, 4096, 12288, 40000, 70001)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    x, update = (normal(rng, (2, 3, 320), dtype, mean=1) for _ in range(2))
    weight, bias = (normal(rng, 320, dtype) for _ in range(2))
    gate, scale, shift = (normal(rng, (2, 1, 320), dtype) for _ in range(3))
    verify(host, tk.layer_norm, x, weight, bias, array_layout=layout)
    verify(host, tk.norm_modulate, x, scale, shift, rounding="stepwise", array_layout=layout)
    arrays = (x, update, gate, scale, shift)
    verify(host, tk.gate_add_norm_modulate, *arrays, norm="rms", weight=weight, array_layout=layout)
    verify(
        host, tk.layer_norm_quantize, x, weight, bias, "int8", group_size=64, array_layout=layout
    )
    verify(host, tk.gate_add_norm_modulate_quantize, *arrays, "float8_e4m3fn", array_layout=layout)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_widths(backend, dtype, rng):
    for width in WIDTHS:
        x, weight, bias = (
            normal(rng, shape, dtype, mean=2) for shape in [(3, width), width, width]
        )
        verify(backend, tk.layer_norm, x, weight, bias, array_layout="misaligned")


def random_call(rng, shape, dtype):
    def operand(*shapes):
        return pick(
            rng, None, *[normal(rng, pick(rng, *shapes), pick(rng, *[dtype] * 4, *ACTIVATIONS))] * 3
        )

    broadcasts = (shape, shape[2:], (shape[0], 1, shape[2]), (*shape[:2], 1))
    x, update = normal(rng, shape, dtype), normal(rng, shape, pick(rng, dtype, dtype, "float32"))
    options = {
        "norm": pick(rng, "layer", "rms"),
        "weight": pick(rng, None, operand(shape[2:], shape[2:], shape[1:])),
        "bias": pick(rng, None, operand(shape[2:], broadcasts[2])),
        "eps": pick(rng, 1e-6, 0.5),
        "rounding": pick(rng, "once", "stepwise"),
    }
    return (x, update, *(operand(*broadcasts) for _ in range(3))), options


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_options_combine_with_the_bits_of_two_calls(backend, dtype, rng):
    for _ in range(80):
        args, options = random_call(rng, (2, 3, pick(rng, *WIDTHS[:-1])), dtype)
        layout = pick(rng, *backend.layouts)
        y, total = verify(backend, tk.gate_add_norm_modulate, *args, array_layout=layout, **options)
        assert_same_bits(verify(backend, tk.norm_modulate, total, *args[3:], **options), y)


@pytest.mark.parametrize(("dtype", "other"), [*itertools.permutations(ACTIVATIONS, 2)])
def test_any_one_parameter_may_have_another_dtype(backend, dtype, other, rng):
    names = ("gate", "scale", "shift", "weight", "bias")
    for odd, width, rounding in itertools.product(names, (181, 192), ("once", "stepwise")):
        x, update = (normal(rng, (3, width), dtype) for _ in range(2))
        options = {name: normal(rng, width, other if name == odd else dtype) for name in names}
        verify(
            backend,
            tk.gate_add_norm_modulate,
            x,
            update,
            **options,
            rounding=rounding,
            array_layout="stepped",
        )


@pytest.mark.parametrize("width", [64, 1024, 4096, 32768])
def test_many_rows_have_the_bits_of_few(backend, width, rng):
    for dtype in ACTIVATIONS:
        args, options = random_call(rng, (2, 600_000 // width, width), dtype)
        results = verify(backend, tk.gate_add_norm_modulate, *args, **options)
        last = [a if a is None or a.ndim == 1 else a[-1:, -1:] for a in args]
        options |= {n: a.reshape(-1, width)[-1] for n, a in options.items() if np.ndim(a)}
        alone = call(backend, tk.gate_add_norm_modulate, *last, **options)
        assert_same_bits(alone, [result[-1:, -1:] for result in results])


@pytest.mark.parametrize("width", [100, 3584])
def test_large_mean(backend, width, rng):
    verify(backend, tk.layer_norm, normal(rng, (4, width), "float32", mean=1e4))
    assert (verify(backend, tk.layer_norm, full((2, width), 1000, "float16")) == 0).all()


@pytest.mark.parametrize("width", [96, 4096, 70001])
def test_in_place(backend, width, rng):
    values = [normal(rng, (5, width), "float16") for _ in range(5)]
    arrays = [backend.put(array) for array in values]
    results = tk.gate_add_norm_modulate(*arrays, out=arrays[1], residual_out=arrays[0])
    assert_same_bits(fetch(backend, results), call(backend, tk.gate_add_norm_modulate, *values))


@pytest.mark.parametrize("shape", [(3, 0, 8), (3, 0)])
def test_empty(host, shape):
    x = full(shape, 1, "float16")
    verify(host, tk.gate_add_norm_modulate, x, x, x, x, None)
    verify(host, tk.gate_add_norm_modulate_quantize, x, x, x, x, None, "int8")


@pytest.mark.parametrize(
    "dtypes", [("bfloat16",) * 2, ("bfloat16", "float16"), ("float16", "bfloat16")]
)
def test_stepwise_has_the_bits_of_eager_pytorch(torch_host, dtypes, rng):
    x = torch_host.put(normal(rng, (2, 50, 3072), dtypes[0]))
    scale, shift = torch_host.put(normal(rng, (2, 2, 1, 3072), dtypes[1]))
    eager = torch_host.torch.nn.functional.layer_norm(x, [3072], eps=1e-6) * (1 + scale) + shift
    ours = tk.norm_modulate(x, scale, shift, rounding="stepwise")
    assert np.mean(torch_host.get(ours) == torch_host.get(eager.to(x.dtype))) > 0.995


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("width", [7, 100, 1025, 3000, 4096, 8191, 40000, 65544, 70001])
def test_a_constant_row_gives_the_bias(backend, dtype, width, rng):
    levels = np.concatenate([[777.7, -0.0123], 10 ** rng.uniform(-4, 4.7, 10)])
    x = np.repeat(levels[:, None], width, axis=1).astype(np.float32).astype(dtype)
    x[5] = normal(rng, width, dtype)  # A usual row among them.
    weight, bias = normal(rng, (2, width), dtype)
    y = verify(backend, tk.layer_norm, x, weight, bias, array_layout="stepped")
    assert (np.delete(y, 5, axis=0) == bias).all()
    y, _ = verify(backend, tk.gate_add_norm_modulate, x, x * 0, None, weight, bias)
    assert (np.delete(y, 5, axis=0) == bias).all()


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_quantized_options_combine_with_the_bits_of_two_calls(backend, dtype, rng):
    for _ in range(40):
        width, layout = pick(rng, 32, 128, 384, *WIDTHS[:-2]), pick(rng, *backend.layouts)
        args, options = random_call(rng, (2, 3, width), dtype)
        options |= {"quant": pick(rng, *QUANTIZED), **random_quantization(rng, width)}
        y, total, scale = verify(
            backend, tk.gate_add_norm_modulate_quantize, *args, array_layout=layout, **options
        )
        assert_same_bits(
            call(backend, tk.norm_modulate_quantize, total, *args[3:], **options), (y, scale)
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [3072, 20001, 40960, 140001])
def test_quantizing_wide_rows_beside_a_constant_one(backend, dtype, width, rng):
    """On CUDA a constant row takes a third sum before its maximum, across blocks or launches."""
    x, bias = normal(rng, (3, width), dtype, mean=1), normal(rng, width, "float32")
    x[1] = 777.7
    _, scale = verify(
        backend, tk.layer_norm_quantize, x, None, bias, "int8", array_layout="stepped"
    )
    assert scale[1, 0] == pytest.approx(np.abs(bias).max() / 127, rel=1e-6)


@pytest.mark.parametrize("width", [96, 9000])
def test_quantizing_with_the_add_in_place(backend, width, rng):
    values = [normal(rng, (5, width), "float16") for _ in range(5)]
    expected = verify(backend, tk.gate_add_norm_modulate_quantize, *values, "int8")
    for target in range(5):
        arrays = [backend.put(array) for array in values]
        results = tk.gate_add_norm_modulate_quantize(
            *arrays, "int8", out=(None, arrays[target], None)
        )
        assert_same_bits(fetch(backend, results), expected)
