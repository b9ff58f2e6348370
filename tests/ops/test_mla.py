import re

import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, explain, fetch, full, normal, pick, verify
from paged import UNUSED_PAGE, latent
from programs import ROOT

import tvm_kernels as tk
from tvm_kernels import _reference
from tvm_kernels._reference.expected import wide

SCALE = 192**-0.5
FLOAT8 = "float8_e4m3fn"


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    q, cache = normal(rng, (3, 2, 3, 576), dtype), latent(rng, [150, 0, 7], dtype=dtype)
    options = {"kv_scale": np.array([0.5], np.float32), "q_lens": np.array([2, 2, 1], np.int32)}
    verify(
        host, tk.mla_decode, q, *cache, scale=SCALE, return_lse=True, array_layout=layout, **options
    )


def random_call(rng, dtype, is_narrow=False):
    batch, drafts = pick(rng, 1, 3, 6), pick(rng, 1, 1, 2, 3)
    heads = pick(rng, 1, 5, 16, 16, 40, 128 // drafts, 128)
    if is_narrow:
        batch, heads = pick(rng, 4, 9), pick(rng, 1, 5, 16 // drafts, 16 // drafts)
    size, value_dim = pick(
        rng, *[(576, 512)] * 6, (576, 576), (568, 264), (520, 8), (320, 256), (288, 256), (72, 64)
    )
    longest = [40, 200, 600 if heads < 64 else 300]
    lengths = [pick(rng, 0, drafts, *rng.integers(drafts, longest)) for _ in range(batch)]
    stored, page_size = (
        FLOAT8 if is_narrow else pick(rng, dtype, FLOAT8),
        pick(rng, None, 1, 5, 16, 24, 64, 64, 128),
    )
    cache, table, lengths = latent(rng, lengths, size, stored, page_size)
    index = pick(rng, np.int32, np.int64)
    if table is not None:
        spare = ((0, 0), (0, pick(rng, 0, 3000)))
        table = np.pad(table, spare, constant_values=UNUSED_PAGE).astype(index)
    options = {
        "scale": pick(rng, SCALE, 0.3, -0.1),
        "value_dim": value_dim,
        "kv_scale": pick(rng, 1.0, 0.7, rng.uniform(0.5, 1, 1).astype("f")),
        "q_lens": pick(rng, None, rng.integers(0, drafts + 1, batch).astype(index)),
        "return_lse": pick(rng, True, True, False),
    }
    shape = pick(rng, (batch, drafts), (batch, drafts) if drafts > 1 else (batch,))
    q = normal(rng, (*shape, heads, size), dtype)
    return (q, cache, table, lengths.astype(index)), options


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("round_", range(3))
def test_options_combine(backend, dtype, round_, rng):
    for _ in range(20 if backend.device == "cuda" else 5):
        args, options = random_call(rng, dtype)
        layout = pick(rng, "contiguous", *backend.layouts)
        verify(backend, tk.mla_decode, *args, array_layout=layout, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_options_combine_over_few_rows_of_float8(get_host, dtype, rng):
    """On Hopper most of these calls have a kernel of their own."""
    host = get_host("torch-cuda")
    for _ in range(25):
        args, options = random_call(rng, dtype, is_narrow=True)
        layout = pick(rng, "contiguous", *host.layouts)
        verify(host, tk.mla_decode, *args, array_layout=layout, **options)


@pytest.mark.parametrize("stored", ["bfloat16", FLOAT8])
@pytest.mark.parametrize(
    ("kinds", "batch", "heads"),
    [([9000], 1, 16), ([2100, 0, 1, 64, 65], 40, 128), ([3000, 0, 2, 130, 700], 700, 4)],
)
def test_long_and_uneven_batches(backend, stored, kinds, batch, heads, rng):
    """Sequences of a few kinds share their pages, which keeps the reference quick."""
    q, (cache, table, lengths) = (
        normal(rng, (len(kinds), heads, 576), "bfloat16"),
        latent(rng, kinds, dtype=stored),
    )
    expected = _reference.mla_decode(q, cache, table, lengths, scale=SCALE)
    order = rng.permutation(np.r_[0, rng.integers(1, max(len(kinds), 2), batch - 1)])
    o = call(backend, tk.mla_decode, q[order], cache, table[order], lengths[order], scale=SCALE)
    _reference.Expected(expected.value[order], "bfloat16", expected.slack[order]).check(o)


@pytest.mark.parametrize(
    ("dtype", "stored"), [*zip(ACTIVATIONS, ACTIVATIONS, strict=True), ("bfloat16", FLOAT8)]
)
def test_logits_that_keep_rising(backend, dtype, stored, rng):
    """So many sequences that none is cut, and each rescales its own sums."""
    cache, _, lengths = latent(rng, [400], dtype=stored, page_size=None)
    cache[0, :400] = (np.linspace(-1, 1, 400)[:, None] + wide(cache[0, :400]) / 8).astype(
        cache.dtype
    )
    q, table = normal(rng, (1, 2, 576), dtype, mean=2), np.zeros((1, 1), np.int32)
    expected = _reference.mla_decode(q, cache, table, lengths, scale=SCALE)
    many = [array.repeat(264, axis=0) for array in (q, table, lengths)]
    for o in call(backend, tk.mla_decode, many[0], cache, *many[1:], scale=SCALE)[::60]:
        expected.check(o[None])


@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
@pytest.mark.parametrize("batch", [1, 4])
def test_bfloat16_queries_keep_their_range_over_a_float8_cache(backend, magnitude, batch, rng):
    q, cache = (
        normal(rng, (batch, 16, 576), "bfloat16", magnitude),
        latent(rng, [90] * batch, dtype=FLOAT8),
    )
    verify(backend, tk.mla_decode, q, *cache, scale=SCALE / magnitude, return_lse=True)


@pytest.mark.parametrize("stored", ["bfloat16", FLOAT8])
@pytest.mark.parametrize("heads", [16, 128])
def test_foreign_rows_change_no_bit(backend, stored, heads, rng):
    q, cache = normal(rng, (2, heads, 576), "bfloat16"), normal(rng, (4, 64, 576), stored)
    indices = (np.array([[2, 0], [3, 1]]), np.array([1, 65]))
    clean = verify(backend, tk.mla_decode, q, cache, *indices, scale=SCALE, return_lse=True)
    cache[2, 10] = cache[0] = np.nan
    assert_same_bits(
        call(backend, tk.mla_decode, q, cache, *indices, scale=SCALE, return_lse=True), clean
    )


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_nothing_to_attend_to(host, lengths, rng):
    q, cache = normal(rng, (len(lengths), 4, 576), "float16"), latent(rng, lengths, 576, "float16")
    o, lse = verify(host, tk.mla_decode, q, *cache, scale=SCALE, return_lse=True)
    assert o.shape[-1] == 512 and (o == 0).all() and (lse == -np.inf).all()


BAD_SEQUENCES = {
    "page past the cache": ("page_table", (1, 40), 10**6),
    "negative page": ("page_table", (1, 0), -1),
    "page that wraps to a good one": ("page_table", (1, 3), 2**32),
    "negative length": ("seq_lens", 1, -5),
    "length beyond the table": ("seq_lens", 1, 2**32 + 9),
    "length below the drafts": ("seq_lens", 1, 1),
    "too many drafts": ("q_lens", 1, 3),
}


@pytest.mark.parametrize("stored", ["float16", FLOAT8])
@pytest.mark.parametrize(("batch", "heads"), [(3, 2), (400, 2), (3, 32)])
def test_bad_sequence(backend, stored, batch, heads, rng):
    """In the larger batch, good sequences follow the bad one in its worker."""
    q, (cache, table, lengths) = (
        normal(rng, (3, 2, heads, 576), "float16"),
        latent(rng, [80, 700, 33], 576, stored, 16),
    )
    expected = _reference.mla_decode(q, cache, table, lengths, scale=SCALE)
    expected.value[1] = np.nan
    order = np.r_[:3, np.full(batch - 3, 2)]
    for name, position, value in BAD_SEQUENCES.values():
        indices = {"page_table": table, "seq_lens": lengths, "q_lens": np.full(3, 2)}
        indices = {key: array[order].astype(np.int64) for key, array in indices.items()}
        indices[name][position] = value
        arrays = {key: backend.put(array) for key, array in indices.items()}
        arrays |= {"q": backend.put(q[order]), "kv_cache": backend.put(cache)}
        out = backend.put(full((batch, 2, heads, 512), 7, "float16"))
        if backend.device == "cpu":
            with pytest.raises(ValueError, match=f"mla_decode: {name}"):
                tk.mla_decode(**arrays, scale=SCALE, out=out)
            assert (fetch(backend, out) == 7).all()
        else:
            o = fetch(backend, tk.mla_decode(**arrays, scale=SCALE, out=out))
            _reference.Expected(expected.value[order], "float16", expected.slack[order]).check(o)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_append_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    parts = [normal(rng, (5, width), dtype) for width in (512, 64)]
    slots = np.array([7, -1, 0, 11, 4], np.int32)
    cache = normal(rng, (3, 4, 576), dtype)
    verify(host, tk.append_mla, cache, *parts, slots, array_layout=layout)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize(
    "widths", [(512, 64), (256, 32), (24, 40), (7, 3), (64, 0), (0, 8), (0, 0)]
)
def test_append_widths_and_scales(backend, dtype, widths, rng):
    for tokens, stored in ((0, dtype), (1, FLOAT8), (37, dtype), (900, FLOAT8)):
        cache = normal(rng, (tokens // 16 + 1, 16, sum(widths)), stored)
        joint = normal(rng, (tokens, sum(widths)), dtype, 30)  # Some of it saturates.
        arrays = (cache, *np.split(joint, [widths[0]], axis=1), rng.permutation(tokens))
        scale = pick(rng, 0.1, np.array([0.1], np.float32))
        verify(backend, tk.append_mla, *arrays, kv_scale=scale)
        if backend.device == "cuda" and joint.size:
            assert explain(backend, tk.append_mla, *arrays).count("cuda sm_") == 1


def test_append_past_the_cache(backend, rng):
    cache, rows = normal(rng, (2, 4, 24), "float16"), normal(rng, (2, 24), "float16")
    arrays = [backend.put(a) for a in (cache, rows[:, :16], rows[:, 16:], np.array([5, 8]))]
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=r"slots\[1\] is 8, .*the slots of kv_cache"):
            tk.append_mla(*arrays)
    else:
        tk.append_mla(*arrays)
        cache[1, 1] = rows[0]
    assert_same_bits(backend.get(arrays[0]), cache)


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


GOOD = {
    "mla_decode": {
        "q": ones(2, 4, 576),
        "kv_cache": ones(3, 16, 576),
        "page_table": ones(2, 1, dtype="i"),
        "seq_lens": ones(2, dtype="i"),
        "scale": SCALE,
    },
    "append_mla": {
        "kv_cache": ones(3, 16, 576),
        "latent": ones(2, 512),
        "k_rope": ones(2, 64),
        "slots": ones(2, dtype="i"),
    },
}
BAD = [
    ("mla_decode", {"q": ones(2, 4, 584)}, ValueError, "q has shape .*multiple of 8, up to 576"),
    ("mla_decode", {"q": ones(2, 4, 512)}, ValueError, "kv_cache has shape .*the last axis of q"),
    ("mla_decode", {"kv_cache": ones(3, 16, 1, 576)}, ValueError, "kv_cache .*page_size, D"),
    (
        "mla_decode",
        {"kv_cache": ones(3, 16, 576, dtype="i1")},
        TypeError,
        "kv_cache has dtype int8",
    ),
    (
        "mla_decode",
        {"kv_cache": ones(1, 16, 576), "page_table": None},
        ValueError,
        "kv_cache has 1",
    ),
    *(
        ("mla_decode", {"value_dim": n}, ValueError, f"value_dim is {n}, ")
        for n in (0, -8, 60, 584, 2**40)
    ),
    ("mla_decode", {"value_dim": 512.5}, TypeError, "value_dim"),
    ("mla_decode", {"scale": None}, TypeError, "scale is None"),
    ("mla_decode", {"kv_scale": 0}, ValueError, "kv_scale is 0"),
    ("mla_decode", {"kv_scale": ones(4, dtype="f")}, ValueError, "kv_scale .*a single element"),
    ("append_mla", {"k_rope": ones(2, 32)}, ValueError, "kv_cache .*latent and k_rope together"),
    ("append_mla", {"k_rope": ones(3, 64)}, ValueError, "k_rope .*a row for each of latent"),
    ("append_mla", {"k_rope": ones(2, 64, dtype="f")}, TypeError, "k_rope has dtype float32"),
    ("append_mla", {"latent": ones(2, 1, 512)}, ValueError, r"latent .*\[N, value_dim\]"),
]


def test_messages(host):
    for name, change, kind, message in BAD:
        arguments = {key: host.put(value) for key, value in (GOOD[name] | change).items()}
        with pytest.raises(kind, match=f"^{name}: .*{message}"):
            getattr(tk, name)(**arguments)


def test_the_result_may_not_overlap_the_queries(torch_host):
    arguments = {key: torch_host.put(value) for key, value in GOOD["mla_decode"].items()}
    for width in (512, 576):
        with pytest.raises(ValueError, match="out overlaps q"):
            tk.mla_decode(**arguments, value_dim=width, out=arguments["q"][..., :width])


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_the_manuals_layer_agrees_with_transformers(torch_host, module, dtype, error):
    """In bfloat16 both sides round at each of some ten steps."""
    torch, page = torch_host.torch, (ROOT / "docs/latent-attention.md").read_text()
    module("transformers")
    scope, previous = {}, torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with torch.device(torch_host.device), torch.no_grad():
            for example in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
                exec(example, scope)
            for b, x in enumerate(scope["sequences"]):
                angles = scope["rotary"](x, torch.arange(len(x))[None])
                causal = torch.full((len(x),) * 2, -torch.inf).triu(1)
                expected = scope["layer"](x[None], angles, causal[None, None])[0][0].float()
                prompt = scope["prefilled"][slice(*scope["offsets"][b : b + 2].tolist())]
                for ours, theirs in ((prompt, expected[:-1]), (scope["decoded"][b], expected[-1])):
                    assert (ours - theirs).norm() < error * theirs.norm()
    finally:
        torch.set_default_dtype(previous)
