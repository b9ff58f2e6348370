"""Bad input gets an error that names the operator and the argument, and nothing is written."""

import numpy as np
import pytest
from calls import Sample, every_operator
from harness import as_tuple, fetch, normal
from hosts import Placed, poison
from hypothesis import given
from hypothesis import strategies as st

import tvm_kernels as tk
from tvm_kernels._operator import OPERATORS


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


X, ROW, HEADS, CACHE = ones(2, 64), ones(64), ones(2, 4, 64), ones(3, 16, 2, 64)
INDEX, TABLE, KV = ones(2, dtype="int32"), ones(2, 1, dtype="int32"), ones(2, 2, 64)
GOOD = {
    "rms_norm": {"x": X},
    "add_rms_norm": {"x": X, "residual": X},
    "fused_rms_norm": {"x": X, "quant": "int8"},
    "layer_norm": {"x": X},
    "norm_modulate": {"x": X, "scale": ROW, "shift": ROW},
    "gate_add_norm_modulate": {
        "residual": X,
        "update": X,
        "gate": ROW,
        "scale": None,
        "shift": None,
    },
    "residual_gate_add": {"residual": X, "update": X, "gate": ROW},
    "gated_activation": {"gate": X, "up": X},
    "timestep_embedding": {"t": INDEX, "dim": 8},
    "rope": {"x": HEADS, "cos": ones(2, 32), "sin": ones(2, 32)},
    "append_kv": {"k_cache": CACHE, "v_cache": CACHE.copy(), "k": KV, "v": KV, "slots": INDEX},
    "decode_attention": {
        "q": HEADS,
        "k_cache": CACHE,
        "v_cache": CACHE,
        "page_table": TABLE,
        "seq_lens": INDEX,
    },
    "merge_attention": {
        "o_a": X,
        "lse_a": ones(2, dtype="f"),
        "o_b": X,
        "lse_b": ones(2, dtype="f"),
    },
}
GOOD["rope_append_kv"] = {
    "q": HEADS,
    "cos": ones(2, 32),
    "sin": ones(2, 32),
    "positions": None,
    **GOOD["append_kv"],
}
GOOD["quantize"] = {"x": X, "quant": "int8"}
GOOD["gated_activation_quantize"] = {**GOOD["gated_activation"], "quant": "int8"}
GOOD["layer_norm_quantize"] = {"x": X, "weight": None, "bias": None, "quant": "int8"}
for _name in ("norm_modulate", "gate_add_norm_modulate"):
    GOOD[f"{_name}_quantize"] = {**GOOD[_name], "quant": "int8"}

BAD = [
    (
        "rms_norm",
        {"x": ones(2, 64, dtype="int32")},
        TypeError,
        "x has dtype int32, expected float16, bfloat16 or float32",
    ),
    ("rms_norm", {"x": ones()}, ValueError, r"x has shape \[\], expected \[..., D\]"),
    ("rms_norm", {"x": [1.0]}, TypeError, "x is of type list, expected an array"),
    (
        "rms_norm",
        {"weight": ones(63)},
        ValueError,
        r"weight has shape \[63\], expected \[64\] \(the last axis of x\)",
    ),
    ("rms_norm", {"weight": 2.0}, TypeError, "weight is of type float, expected an array"),
    ("rms_norm", {"eps": "small"}, TypeError, "eps is .small., expected a number"),
    ("layer_norm", {"eps": [1]}, TypeError, r"eps is \[1\], expected a number"),
    ("rms_norm", {"eps": float("nan")}, ValueError, "eps is nan, expected a finite"),
    (
        "rms_norm",
        {"rounding": "twice"},
        ValueError,
        'rounding is "twice", expected "once" or "stepwise"',
    ),
    ("rms_norm", {"out_dtype": "int8"}, TypeError, "out_dtype is .int8., expected float16"),
    (
        "add_rms_norm",
        {"residual": ROW},
        ValueError,
        r"residual has shape \[64\], expected \[2, 64\]",
    ),
    ("add_rms_norm", {"residual": None}, TypeError, "residual is None, expected an array"),
    ("fused_rms_norm", {"quant": "int4"}, TypeError, "quant is .int4., expected int8"),
    (
        "fused_rms_norm",
        {"group_size": 48},
        ValueError,
        "group_size is 48, expected 32, 64 or 128(\n|$)",
    ),
    (
        "fused_rms_norm",
        {"group_size": 32, "static_scale": 1.0},
        ValueError,
        "static_scale and group_size",
    ),
    ("fused_rms_norm", {"static_scale": 0.0}, ValueError, "static_scale is 0, expected a positive"),
    (
        "fused_rms_norm",
        {"quant": None, "return_unquantized": True},
        ValueError,
        "return_unquantized is given without quant",
    ),
    ("fused_rms_norm", {"scale_ub": -1.0}, ValueError, "scale_ub is -1, expected a positive"),
    ("fused_rms_norm", {"scale_ub": ones(1)}, TypeError, "scale_ub has dtype float16"),
    (
        "fused_rms_norm",
        {"scale_ub": 2.0, "quant": None},
        ValueError,
        "scale_ub is given without quant",
    ),
    (
        "norm_modulate_quantize",
        {"scale_ub": 2.0, "static_scale": 1.0},
        ValueError,
        "static_scale and scale_ub",
    ),
    ("quantize", {"group_size": 2**64}, TypeError, "group_size is .* 64 bits"),
    ("quantize", {"x": ones()}, ValueError, r"x has shape \[\]"),
    ("quantize", {"x": ones(2, 64, dtype="int8")}, TypeError, "x has dtype int8"),
    ("quantize", {"group_size": 0}, ValueError, "group_size is 0, expected 32"),
    ("gated_activation_quantize", {"up": ROW}, ValueError, r"up has shape \[64\]"),
    ("gated_activation_quantize", {"up": None, "activation": "gpt_oss"}, ValueError, "up is None"),
    ("layer_norm_quantize", {"quant": None}, TypeError, "quant is None, expected int8"),
    ("layer_norm_quantize", {"quant": "int4"}, TypeError, "quant is .int4., expected int8"),
    (
        "gate_add_norm_modulate_quantize",
        {"group_size": 256},
        ValueError,
        "group_size is 256, expected 32, 64 or 128",
    ),
    (
        "layer_norm",
        {"bias": ones(3, 64)},
        ValueError,
        r"bias has shape \[3, 64\], expected one that broadcasts to \[2, 64\]",
    ),
    (
        "layer_norm",
        {"weight": ones(2, 1)},
        ValueError,
        r"weight has shape \[2, 1\], expected \[..., 64\]",
    ),
    ("rms_norm", {"weight": ones(1, 1, 64)}, ValueError, "weight has shape .* one that broadcasts"),
    (
        "rope",
        {"norm_weight": X},
        ValueError,
        r"norm_weight has shape \[2, 64\], expected \[4, 64\]",
    ),
    (
        "norm_modulate",
        {"shift": ones(3, 64)},
        ValueError,
        r"shift has shape \[3, 64\], expected one that broadcasts",
    ),
    (
        "gate_add_norm_modulate",
        {"norm": "batch"},
        ValueError,
        'norm is "batch", expected "layer" or "rms"',
    ),
    ("residual_gate_add", {"gate": ones(1, 2, 64)}, ValueError, r"gate has shape \[1, 2, 64\]"),
    (
        "gated_activation",
        {"activation": "relu"},
        ValueError,
        'activation is "relu", expected "silu"',
    ),
    ("timestep_embedding", {"dim": 2}, ValueError, "downscale_freq_shift"),
    ("timestep_embedding", {"dim": -4}, ValueError, "dim is -4"),
    ("timestep_embedding", {"dim": 8.5}, TypeError, "dim is 8.5, expected an integer"),
    (
        "rope",
        {"cos": X, "sin": X},
        ValueError,
        r"cos has shape \[2, 64\], expected a last axis of at most 32",
    ),
    ("rope", {"sin": ones(2, 16)}, ValueError, r"sin has shape \[2, 16\], expected \[2, 32\]"),
    (
        "rope",
        {"norm_weight": ones(128)},
        ValueError,
        r"norm_weight has shape \[128\], expected \[64\]",
    ),
    (
        "append_kv",
        {"layout": "HND"},
        ValueError,
        r"k has shape \[2, 2, 64\], expected \[2, 16, 64\]",
    ),
    (
        "append_kv",
        {"v_scale": ones(3, dtype="f")},
        ValueError,
        r"v_scale has shape \[3\], expected \[2\]",
    ),
    (
        "rope_append_kv",
        {"slots": ones(2, dtype="f")},
        TypeError,
        "slots has dtype float32, expected int32 or int64",
    ),
    (
        "decode_attention",
        {"q": ones(2, 3, 64)},
        ValueError,
        "q has 3 heads, expected a multiple of 2",
    ),
    (
        "decode_attention",
        {"q": ones(2, 4, 60)},
        ValueError,
        "q has shape .*a multiple of 8, up to 512",
    ),
    ("decode_attention", {"q": ones(2, 4, 32)}, ValueError, "k_cache has shape .*D = 32"),
    ("decode_attention", {"v_cache": CACHE[:2]}, ValueError, "v_cache has shape"),
    ("decode_attention", {"v_cache": ones(3, 16, 2, 32)}, ValueError, "v_cache .*shape of k_cache"),
    ("append_kv", {"v": ones(2, 2, 32)}, ValueError, r"v has .*\[2, 2, 64\] .*the Dv of v_cache"),
    ("decode_attention", {"k_cache": CACHE.astype("f")}, TypeError, "k_cache has dtype float32"),
    (
        "decode_attention",
        {"page_table": TABLE[:1]},
        ValueError,
        r"page_table has shape \[1, 1\], expected \[2, 1\]",
    ),
    ("decode_attention", {"window": 0}, ValueError, "window is 0, expected 1 or more"),
    (
        "decode_attention",
        {"draft_mask": ones(2, 2, dtype="bool")},
        ValueError,
        r"draft_mask has shape \[2, 2\]",
    ),
    (
        "merge_attention",
        {"lse_b": ones(2, 1, dtype="f")},
        ValueError,
        r"lse_b has shape \[2, 1\], expected \[2\]",
    ),
]


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"), BAD, ids=[f"{b[0]}-{'-'.join(b[1])}" for b in BAD]
)
def test_message(host, name, change, kind, message):
    with pytest.raises(kind, match=f"^{name}: .*{message}"):
        getattr(tk, name)(**{key: host.put(value) for key, value in (GOOD[name] | change).items()})


@every_operator
def test_any_array_of_another_shape_or_dtype_is_refused_before_a_write(torch_host, name):
    sample = Sample(name)
    results = as_tuple(fetch(torch_host, sample.function(*sample.on(torch_host))))
    fresh = results[: len(OPERATORS[name].outputs)]
    outs = [None if r is None else poison(r.shape, r.dtype) for r in fresh]
    values = [*sample.arrays, *outs]
    for i in (i for i, value in enumerate(values) if value is not None):
        for kind, wrong in (
            (ValueError, np.stack([values[i]] * 3)),
            (TypeError, np.zeros(values[i].shape, "c8")),
        ):
            placed = [
                v if v is None else Placed(torch_host, wrong if k == i else v, "contiguous")
                for k, v in enumerate(values)
            ]
            arrays = [p and p.array for p in placed]
            inputs, out = arrays[: len(sample.arrays)], arrays[len(sample.arrays) :]
            with pytest.raises(kind, match=f"^{name}: "):
                sample.function(
                    *inputs, **({"out": out if len(out) > 1 else out[0]} if out else {})
                )
            for array in filter(None, placed):
                array.assert_unchanged()


def test_overlaps(torch_host, rng):
    buffer = torch_host.put(normal(rng, (8, 128), "float32"))
    x, cache = buffer[:, :64], buffer.view(2, 4, 2, 64)
    for out in (buffer[:, 1:65], buffer.view(16, 64)[:8]):
        with pytest.raises(
            ValueError, match="out overlaps x, expected separate memory or the very same view"
        ):
            tk.rms_norm(x, out=out)
    with pytest.raises(ValueError, match="out overlaps itself"):
        tk.rms_norm(x, out=buffer[:1, 64:].expand(8, 64))
    with pytest.raises(ValueError, match="residual_out overlaps out"):
        tk.add_rms_norm(x, x, out=x, residual_out=x)
    scale = buffer[1, :1]
    with pytest.raises(ValueError, match=r"out\.inv_rms overlaps static_scale"):
        options = {"quant": "int8", "static_scale": scale, "return_inv_rms": True}
        tk.fused_rms_norm(x[0], **options, out=tk.RmsNormResult(inv_rms=scale))
    per_token = buffer[:, 64:65]
    with pytest.raises(ValueError, match=r"out\.scale overlaps shift"):
        tk.norm_modulate_quantize(x, None, per_token, "int8", out=(None, per_token))
    with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
        tk.append_kv(cache, cache, *map(torch_host.put, (KV.astype("f"), KV.astype("f"), INDEX)))
    with pytest.raises(ValueError, match="k_cache has a stride of 2 on its last axis"):
        tk.decode_attention(
            x.view(2, 4, 64)[..., :32],
            cache[..., ::2],
            cache[..., ::2],
            None,
            torch_host.put(INDEX),
        )


@given(st.data())
def test_overlap_is_exact_for_equal_strides(data):
    buffer = np.ones((9, 10, 11), np.float32).transpose(data.draw(st.permutations(range(3))))
    shape = data.draw(st.tuples(*[st.integers(2, 3)] * 3))
    steps = data.draw(st.tuples(*[st.sampled_from([1, 2, -1])] * 3))
    x, out = (
        buffer[tuple(slice(start, start + 2 * n) for start, n in zip(starts, shape, strict=True))][
            tuple(slice(None, None, step) for step in steps)
        ][tuple(map(slice, shape))]
        for starts in data.draw(st.tuples(*[st.tuples(*[st.integers(0, 3)] * 3)] * 2))
    )
    if np.shares_memory(x, out) and x.ctypes.data != out.ctypes.data:
        with pytest.raises(ValueError, match="overlaps"):
            tk.rms_norm(x, out=out)
    else:
        assert tk.rms_norm(x, out=out) is out


def test_numpy_scalars_are_options(host, rng):
    t = host.put(normal(rng, 3, "float32"))
    plain, of_numpy = (
        host.get(tk.timestep_embedding(t, dim, flip_sin_to_cos=flip, scale=scale))
        for dim, flip, scale in ((8, True, 2.0), (np.int64(8), np.True_, np.float32(2)))
    )
    assert (plain == of_numpy).all()


def test_a_dtype_that_dlpack_lacks():
    with pytest.raises(TypeError, match=r"x has dtype datetime64.*, expected one that DLPack has"):
        tk.rms_norm(np.zeros(8, "M8[s]"))
    with pytest.raises(TypeError, match=r"x has dtype .f4, expected this machine's byte order"):
        tk.rms_norm(np.zeros(8, np.dtype("f").newbyteorder()))


@pytest.mark.parametrize(
    "framework",
    [
        *("numpy-cpu", "torch-cpu", "dlpack-cpu"),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch-cuda", "cupy-cuda")),
    ],
)
def test_a_call_past_a_limit_is_refused_before_its_result_is_allocated(get_host, framework):
    """No allocator could give these results."""
    host = get_host(framework)

    def repeated(*shape, dtype="float16"):
        buffer = host.upload(np.zeros(64, np.uint8))
        return host.view(buffer, np.dtype(dtype), shape, 0, [0] * (len(shape) - 1) + [1])

    cache, lengths = repeated(1, 16, 1, 8), repeated(1, dtype="int32")
    with pytest.raises(ValueError, match=r"rope: x has shape .*, expected H \* D at most"):
        tk.rope(repeated(2**46, 8), repeated(4), repeated(4))
    with pytest.raises(ValueError, match=r"q has shape .*, expected at most 4194304 sequences"):
        tk.decode_attention(repeated(2**46, 1, 8), cache, cache, None, lengths)
    with pytest.raises(ValueError, match=r"timestep_embedding: out has shape .* 2\^56 bytes"):
        tk.timestep_embedding(repeated(4), 2**54)
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \[4\]"):
        tk.rms_norm(repeated(2**46, 8), repeated(4))


def test_block_scales_and_packed_values_are_known_by_name(get_host):
    torch = get_host("torch-cpu").torch
    for name in ("float8_e8m0fnu", "float4_e2m1fn_x2"):
        with pytest.raises(TypeError, match=f"rms_norm: x has dtype {name}, expected float16"):
            tk.rms_norm(torch.zeros(8, dtype=torch.uint8).view(getattr(torch, name)))
    with pytest.raises(TypeError, match="rms_norm: x has dtype float8_e8m0fnu, expected float16"):
        tk.rms_norm(normal(np.random.default_rng(0), 8, "float8_e8m0fnu", mean=9))
