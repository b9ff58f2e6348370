import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, explain, full, normal, pick, verify
from weights import FLOAT8, KINDS, random_codes, random_weight

import tvm_kernels as tk
from tvm_kernels import _reference
from tvm_kernels._declare.annotations import Activation

GATES = Activation.__metadata__[0].texts


def random_x(rng, shape, kind, is_8_bit):
    """x, and the options that go with it."""
    if not is_8_bit:
        return normal(rng, shape, pick(rng, *ACTIVATIONS, "float16", "bfloat16"), 0.1), {}
    dtype = pick(rng, FLOAT8, "int8") if kind == "plain" else KINDS[kind][0]
    sizes = pick(rng, (), (1,), (*shape[:-1], 1), (*shape[:-1], -(-shape[-1] // 128)))
    scale = np.asarray(rng.uniform(1, 3, sizes) / (30000 if kind == "plain" else 1000), np.float32)
    return random_codes(rng, shape, dtype), {"x_scale": scale if sizes else pick(rng, scale, 1e-3)}


def random_call(rng, kind):
    tokens = pick(rng, 1, 1, 2, 8, 9, 16, 31, 64, 65, 130, 257, int(rng.integers(1, 100)))
    leading = pick(rng, (tokens,), (tokens,), (tokens,), (2, tokens // 2 + 1), (3, 1, 2))
    outputs = pick(rng, 1, 7, 16, 64, 128, 136, 256, 300, int(rng.integers(1, 400)))
    inputs = pick(rng, 8, 32, 96, 128, 256, 416, 1024, 1168, int(rng.integers(1, 700)))
    is_8_bit = kind.startswith(("plain", "float8", "int8")) and rng.random() < 0.4
    x, options = random_x(rng, (*leading, inputs), kind, is_8_bit)
    options["out_dtype"] = pick(rng, None, None, "float32", "float32", "bfloat16")

    def weight(rows):
        return random_weight(rng, kind, (rows, inputs), x.dtype.name)

    if rng.random() < 0.6:
        bias = pick(rng, None, normal(rng, outputs, pick(rng, *ACTIVATIONS)))
        return tk.linear, (x, weight(outputs), bias), options
    both = weight(2 * outputs)
    pairs = (both[:outputs], both[outputs:]), (both[::2], both[1::2])
    gate, up = pick(rng, *pairs, (weight(outputs), weight(outputs)))
    return tk.gated_linear, (x, gate, up), options | {"activation": pick(rng, *GATES)}


@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_random_calls(backend, kind, rng):
    for _ in range(40 if backend.device == "cuda" else 8):
        op, args, options = random_call(rng, kind)
        layout = pick(rng, "padded", *backend.layouts)
        try:
            verify(backend, op, *args, array_layout=layout, **options)
        except AssertionError as error:
            error.add_note(f"{op.__name__} of {args[0].dtype} {args[0].shape} by {args[1].shape}")
            error.add_note(f"{layout}; { {k: getattr(v, 'shape', v) for k, v in options.items()} }")
            raise


@pytest.mark.parametrize("kind", ["plain", "float8", "int4 ordered"])
def test_every_framework(host_and_layout, kind, rng):
    host, layout = host_and_layout
    x, options = random_x(rng, (2, 3, 136), kind, is_8_bit=kind == "float8")
    gate, up = (random_weight(rng, kind, (40, 136), x.dtype.name) for _ in range(2))
    verify(host, tk.linear, x, gate, normal(rng, 40, "float32"), array_layout=layout, **options)
    verify(host, tk.gated_linear, x, gate, up, array_layout=layout, **options)


def test_a_gate_and_an_up_that_are_unlike(backend, rng):
    kinds = ["plain", *KINDS]
    for gate, up in zip(kinds, [*kinds[1:], "plain"], strict=True):
        x = normal(rng, (2, pick(rng, 1, 40), 200), pick(rng, *ACTIVATIONS), 0.1)
        weights = [random_weight(rng, kind, (137, 200), x.dtype.name) for kind in (gate, up)]
        assert (
            "join products" in explain(backend, tk.gated_linear, x, *weights)
            or backend.device == "cpu"
        )
        options = {"activation": pick(rng, *GATES), "array_layout": pick(rng, *backend.layouts)}
        verify(backend, tk.gated_linear, x, *weights, **options)


@pytest.mark.parametrize("kind", ["plain", "int8"])
def test_leading_axes_in_any_order(backend, kind, rng):
    for shape in [(2, 70, 48), (3, 2, 2, 3, 2, 2, 40)]:
        x, options = random_x(rng, shape, kind, is_8_bit=kind == "int8")
        options |= {"x_scale": normal(rng, (*shape[:-1], 1), "float32")} if options else {}
        weight = random_weight(rng, kind, (24, shape[-1]), x.dtype.name)
        for layout in ("stepped", "transposed"):
            verify(backend, tk.linear, x, weight, array_layout=layout, **options)


@pytest.mark.parametrize("kind", ["plain", "float8 blocks", "int4 128", "mxfp4"])
@pytest.mark.parametrize(
    "sizes", [((0,), 8, 32), ((2, 0), 8, 32), ((3,), 0, 32), ((3,), 8, 0), ((), 5, 7)]
)
def test_extreme_shapes(backend, kind, sizes, rng):
    leading, outputs, inputs = sizes
    x, weight = normal(rng, (*leading, inputs), "bfloat16"), random_weight(rng, kind, sizes[1:])
    verify(backend, tk.linear, x, weight, normal(rng, outputs, "bfloat16"))
    verify(backend, tk.gated_linear, x, weight, weight, activation="sigmoid")


@pytest.mark.parametrize("kind", ["plain", *KINDS])
@pytest.mark.parametrize("inputs", [1001, 2048])
def test_a_row_does_not_depend_on_the_others(backend, kind, inputs, rng):
    for is_8_bit in (False, True)[: 1 + kind.startswith(("plain", "float8", "int8"))]:
        x, options = random_x(rng, (64, inputs), kind, is_8_bit)
        scales = normal(rng, (64, pick(rng, 1, -(-inputs // 128))), "float32", 1e-3)
        weight = backend.put(random_weight(rng, kind, (2 * 72, inputs), x.dtype.name))
        op, weights = pick(
            rng, (tk.linear, [weight]), (tk.gated_linear, [weight[::2], weight[1::2]])
        )
        options, whole = {"out_dtype": "float32"}, None
        for rows in (np.s_[:], np.s_[5:6], np.s_[3:11], np.s_[40:57], np.s_[31:]):
            options |= {"x_scale": scales[rows]} if is_8_bit else {}
            y = call(backend, op, x[rows], *weights, **options)
            whole = y if whole is None else whole
            assert_same_bits(y, whole[rows])


@pytest.mark.parametrize("kind", ["plain", "float8 blocks", "int4 ordered", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 48, 300])
def test_bits_repeat_on_two_streams_at_once(gpu, get_host, kind, tokens, rng, request):
    host = get_host("torch-cuda")
    xs = [host.put(normal(rng, (tokens, 4096), "bfloat16")) for _ in range(2)]
    weight = host.put(random_weight(rng, kind, (512, 4096)))
    expected = [tk.linear(x, weight, out_dtype="float32") for x in xs]
    streams, results = [host.torch.cuda.Stream() for _ in xs], []
    host.torch.cuda.synchronize()
    for i in range(4 if request.config.getoption("sanitized") else 100):
        with host.torch.cuda.stream(streams[i % 2]):
            results.append(tk.linear(xs[i % 2], weight, out_dtype="float32"))
    host.torch.cuda.synchronize()
    assert all(y.equal(expected[i % 2]) for i, y in enumerate(results))


@pytest.mark.parametrize("tokens", [1, 130])
def test_float8_sums_keep_all_their_bits(backend, tokens):
    ones = full((max(tokens, 16), 32768), 1, FLOAT8)
    y = call(backend, tk.linear, ones[:tokens], ones[:16], x_scale=1.0, out_dtype="float32")
    assert (y == 32768).all()


@pytest.mark.parametrize("tokens", [1, 130])
def test_a_sum_is_scaled_before_it_is_narrowed(backend, tokens):
    tensors = {
        "weight": full((16, 4096), 448, FLOAT8),
        "weight_scale_inv": full((), 1e-4, "float32"),
    }
    weight = tk.load_weight(tensors, {"quant_method": "fp8"})
    assert (call(backend, tk.linear, full((tokens, 4096), 1, "float16"), weight) == 183.5).all()


@pytest.mark.parametrize("inputs", [7392, 10944])
@pytest.mark.parametrize("kind", ["float8 blocks", "int4 128"])
def test_sizes_after_a_tensor_parallel_cut(backend, inputs, kind, rng):
    def kernel(size):
        x = normal(rng, (5, size), "bfloat16")
        weight = random_weight(rng, kind, (130, size), scale_dtype="float16")
        verify(backend, tk.linear, x, weight)
        return explain(backend, tk.linear, x, weight).split(",")[0]

    assert kernel(inputs) == kernel(inputs // 128 * 128)


@pytest.mark.parametrize(
    ("inputs", "dtype", "kernel"),
    [
        (8, "float16", "reorder"),
        (9000, "bfloat16", "reorder"),
        (49152 + 8, "float16", "gather"),
        (100, "float16", "gather"),
        (64, "float32", "gather"),
    ],
)
def test_each_way_to_reorder_x(backend, inputs, dtype, kernel, rng):
    x, weight = (
        normal(rng, (2, 2, inputs), dtype, 0.1),
        random_weight(rng, "int4 ordered", (3, inputs)),
    )
    verify(backend, tk.linear, x, weight, array_layout="padded")
    assert backend.device == "cpu" or f"{kernel} inputs" in explain(backend, tk.linear, x, weight)


def test_a_bad_order_touches_nothing_outside_on_cuda(gpu, get_host, rng):
    host = get_host("torch-cuda")
    for inputs in (64, 63):
        weight = random_weight(rng, "int4 ordered", (8, inputs))
        weight._parts[3][:] = rng.choice([inputs, -2, 2**31 - 1], weight._parts[3].shape)
        assert (call(host, tk.linear, normal(rng, (2, inputs), "float16"), weight) == 0).all()
        host.get(host.put(weight).dequantize())


def test_an_awkward_x_takes_the_same_kernel(gpu, get_host, rng):
    host, weight = get_host("torch-cuda"), random_weight(rng, "int8", (64, 1024))
    x = normal(rng, (8, 1024), "bfloat16")
    usual = explain(host, tk.linear, x, weight).removeprefix("linear: ")
    for layout in ("misaligned", "transposed"):
        ran = tk.explain(tk.linear, host.put(x, layout), host.put(weight))
        assert "gather inputs" in ran and ran.endswith(usual)


@pytest.mark.parametrize("kind", ["plain", "float8", "int4 32", "int4 ordered"])
def test_a_nan_stays_in_its_row(backend, kind, rng):
    x, weight = normal(rng, (9, 100), "bfloat16"), random_weight(rng, kind, (20, 100))
    before = call(backend, tk.linear, x, weight)
    x[4, 0] = np.nan
    after = call(backend, tk.linear, x, weight)
    assert np.isnan(after[4].astype("f")).all()
    assert_same_bits(np.delete(after, 4, 0), np.delete(before, 4, 0))


@pytest.mark.parametrize("quant", ["int8", FLOAT8])
@pytest.mark.parametrize("options", [{}, {"group_size": 128}, {"static_scale": 0.05}], ids=str)
def test_takes_what_the_quantisers_return(host, quant, options, rng):
    x, dense = normal(rng, (6, 384), "bfloat16"), normal(rng, (32, 384), "bfloat16")
    normed = tk.fused_rms_norm(host.put(x), quant=quant, **options)
    scale = options.get("static_scale", normed.scale)
    y = host.get(tk.linear(normed.y, tk.quantize_weight(host.put(dense), quant), x_scale=scale))
    exact = tk.rms_norm(x).astype("d") @ dense.astype("d").T
    assert y.dtype.name == "bfloat16"
    assert np.linalg.norm(y.astype("d") - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("far", ["x", "weight", "out"])
def test_offsets_past_32_bits(torch_host, far, rng):
    """Most of the memory is never touched."""
    torch, shapes = torch_host.torch, {"x": (2, 64), "weight": (2, 64), "out": (2, 2)}
    values = {name: normal(rng, shape, "bfloat16") for name, shape in shapes.items()}
    arrays = {name: torch_host.put(value) for name, value in values.items()}
    memory = torch.empty(2**31 + 128, dtype=torch.bfloat16, device=torch_host.device)
    arrays[far] = memory.as_strided(shapes[far], (2**31 + 64, 1)).copy_(arrays[far])
    y = torch_host.get(tk.linear(**arrays).contiguous())
    _reference.check(y, _reference.linear(values["x"], values["weight"]))


def ones(*shape, dtype="float16"):
    return full(shape, 1, dtype)


BYTES = {"x": ones(3, 256, dtype="int8"), "weight": ones(8, 256, dtype="int8"), "x_scale": 1.0}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": ones()}, ValueError, r"x has shape \[\], expected \[..., K\]"),
        ({"x": ones(3, 255)}, ValueError, r"weight has shape \[8, 256\], expected \[8, 255\]"),
        ({"x": ones(3, 255), "weight": "int4 32"}, ValueError, r"weight has shape \[8, 256\]"),
        ({"weight": None}, TypeError, "weight is None"),
        ({"weight": ones(2, 8, 256)}, ValueError, r"weight has shape .*, expected \[N, K\]"),
        ({"weight": ones(8, 256, dtype="bfloat16")}, TypeError, "weight has .*the dtype of x"),
        ({"bias": ones(1, 8)}, ValueError, r"bias has shape \[1, 8\], expected \[8\]"),
        ({"x_scale": 1.0}, TypeError, r"x has dtype float16, .*\(x_scale is given"),
        (BYTES | {"x_scale": None}, TypeError, r"x has dtype int8, .*\(x_scale is None"),
        (BYTES | {"weight": "int4 32"}, TypeError, "weight has the format int4, expected int8"),
        (BYTES | {"weight": "float8"}, TypeError, "weight has the format float8_e4m3fn"),
        (BYTES | {"x_scale": ones(3, 1)}, TypeError, "x_scale has dtype float16"),
        (BYTES | {"x_scale": ones(2, dtype="float32")}, ValueError, r"x_scale has shape \[2\]"),
        (BYTES | {"x_scale": ones(3, 4, dtype="float32")}, ValueError, "x_scale .* per 128 inputs"),
        (BYTES | {"x_scale": ones(2, 1, dtype="float32")}, ValueError, "x_scale .*the rows of x"),
        ({"out_dtype": "int8"}, TypeError, 'out_dtype is "int8"'),
    ],
)
def test_bad_arguments(host, change, error, message, rng):
    arguments = {"x": ones(3, 256), "weight": ones(8, 256)} | change
    if isinstance(arguments["weight"], str):
        arguments["weight"] = random_weight(rng, arguments["weight"], (8, 256))
    with pytest.raises(error, match=f"linear: {message}"):
        call(host, tk.linear, **arguments)


def test_other_refusals(rng):
    x, weight = ones(8, 8), random_weight(rng, "int4 ordered", (8, 8))
    with pytest.raises(ValueError, match=r"up has shape \[4, 8\], expected \[8, 8\]"):
        tk.gated_linear(x, weight, weight[:4])
    with pytest.raises(ValueError, match=r"weight has shape \[3, 4, 8\], expected \[N, K\]"):
        tk.linear(x, random_weight(rng, "int4 32", (3, 4, 8)))
    with pytest.raises(ValueError, match="out overlaps x"):
        tk.linear(x, weight, out=x)
    weight._parts[3][0] = 8
    with pytest.raises(ValueError, match="the order of weight holds 8, expected -1 to 7"):
        tk.linear(x, weight)
