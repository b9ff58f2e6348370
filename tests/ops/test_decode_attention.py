import re

import numpy as np
import pytest
from harness import (
    ACTIVATIONS,
    assert_same_bits,
    call,
    explain,
    fetch,
    full,
    has_wgmma,
    normal,
    pick,
    verify,
)
from paged import UNUSED_PAGE, paged, with_wide_table

import tvm_kernels as tk
from tvm_kernels import _reference
from tvm_kernels._library import exported
from tvm_kernels._reference.expected import wide

CACHE_DTYPES = (None, "float8_e4m3fn", "int8")  # None stands for q's.


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    q, cache = normal(rng, (3, 2, 4, 64), dtype), paged(rng, [150, 0, 7], dtype=dtype)
    options = {
        "sinks": normal(rng, 4, dtype),
        "k_scale": np.array([0.5, 2], np.float32),
        "seq_starts": np.array([3, 0, 0], np.int32),
        "q_lens": np.array([2, 2, 1], np.int32),
        "draft_mask": np.eye(2, dtype=bool),
    }
    verify(host, tk.decode_attention, q, *cache, return_lse=True, array_layout=layout, **options)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("stored", CACHE_DTYPES)
def test_head_sizes_and_groups(backend, dtype, stored, rng):
    scales = {"k_scale": 1 / 64, "v_scale": 1 / 32} if stored == "int8" else {}
    for size in (8, 64, 72, 128, 200, 256, 512):
        cache = paged(rng, [1, 197, 64], 2, size, stored or dtype)
        for group in (1, 7, 16, 71):
            q = normal(rng, (3, 2 * group, size), dtype)
            for arrays in (cache, with_wide_table(cache))[: 2 if backend.device == "cuda" else 1]:
                verify(backend, tk.decode_attention, q, *arrays, return_lse=True, **scales)


def random_call(rng, dtype, has_many_rows=False):
    batch, drafts, heads = pick(rng, 1, 3, 9), pick(rng, 1, 1, 2, 5), pick(rng, 1, 2, 3, 8)
    group, size = pick(rng, 1, 2, 4, 5, 12), pick(rng, 16, 64, 64, 96, 128, 128, 256)
    if has_many_rows:
        heads, group = pick(rng, 1, 2), pick(rng, 48, 64, 71, 130) // drafts
        size = pick(rng, 64, 72, 128, 128, 208, 256, 512)
    stored, layout = pick(rng, *CACHE_DTYPES) or dtype, pick(rng, "NHD", "HND")
    lengths = [pick(rng, 0, drafts, *rng.integers(drafts, [40, 300, 900])) for _ in range(batch)]
    starts = pick(rng, None, None, rng.integers(0, np.add(lengths, 1)))
    cache = paged(rng, lengths, heads, size, stored, pick(rng, None, 1, 5, 16, 64), layout, starts)
    if cache[2] is not None and (has_many_rows or pick(rng, False, True)):
        cache = with_wide_table(cache)
    index = pick(rng, np.int32, np.int64)
    cache[2:] = [None if array is None else array.astype(index) for array in cache[2:]]
    unit = 1 / 64 if stored == "int8" else 1

    def scale():
        return pick(rng, unit, *(rng.uniform(unit / 2, unit, n).astype("f") for n in (1, heads)))

    options = {
        "layout": layout,
        "scale": pick(rng, None, 0.3, -0.1),
        "k_scale": scale(),
        "v_scale": scale(),
        "window": pick(rng, None, None, 1, 3, 100),
        "softcap": pick(rng, None, None, 2.0, 50.0),
        "sinks": pick(rng, None, normal(rng, heads * group, pick(rng, dtype, "float32"), 3)),
        "seq_starts": starts,
        "q_lens": pick(rng, None, rng.integers(0, drafts + 1, batch).astype(index)),
        "draft_mask": pick(
            rng, None, None, *(rng.random((*b, drafts, drafts)) < 0.6 for b in ((), (batch,)))
        ),
        "batch_invariant": pick(rng, False, True),
        "return_lse": pick(rng, True, True, False),
    }
    options |= pick(rng, {}, {}, {"out_dtype": "float8_e4m3fn", "out_scale": 0.004})
    shape = pick(rng, (batch, drafts), (batch, drafts) if drafts > 1 else (batch,))
    return (normal(rng, (*shape, heads * group, size), dtype), *cache), options


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("round_", range(3))
def test_options_combine(backend, dtype, round_, rng):
    for _ in range(25):
        args, options = random_call(rng, dtype)
        layout = pick(rng, "contiguous", *backend.layouts)
        verify(backend, tk.decode_attention, *args, array_layout=layout, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("round_", range(3))
def test_options_combine_over_many_rows(get_host, dtype, round_, rng):
    """On Hopper most of these calls have a kernel of their own."""
    host = get_host("torch-cuda")
    for _ in range(15):
        args, options = random_call(rng, dtype, has_many_rows=True)
        layout = pick(rng, "contiguous", *host.layouts)
        options["batch_invariant"] = False
        verify(host, tk.decode_attention, *args, array_layout=layout, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 300])
def test_many_rows_of_8_bits_keep_their_own_ranges(get_host, batch, rng):
    """Each row has its own magnitude, so their logits rise at different tiles, or fall. In the
    larger batch no sequence is cut."""
    k, v, _, lengths = paged(rng, [700], 1, 128, "float8_e4m3fn", page_size=None)
    k[0, :700] = (np.linspace(-4, 4, 700)[:, None, None] + wide(k[0, :700]) / 8).astype(k.dtype)
    q = normal(rng, (1, 64, 128), "bfloat16", mean=2)
    q = (
        wide(q)
        * (-np.r_[1e-30, 1e-9, np.geomspace(1e21, 4e24, 62)] * (-1) ** np.arange(64))[:, None]
    ).astype(q.dtype)
    table = np.zeros((1, 1), np.int32)
    expected = _reference.decode_attention(q, k, v, table, lengths, scale=1e-24)
    q, table, lengths = (array.repeat(batch, axis=0) for array in (q, table, lengths))
    for o in call(
        get_host("torch-cuda"), tk.decode_attention, q, k, v, table, lengths, scale=1e-24
    )[::99]:
        expected.check(o[None])


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("lengths", [[20000], [40] * 63 + [9000], [0, 3000, 1, 0, 5000] * 3])
def test_long_and_uneven_batches(backend, lengths, batch_invariant, rng):
    q, cache = normal(rng, (len(lengths), 8, 64), "bfloat16"), paged(rng, lengths, dtype="bfloat16")
    options = {"batch_invariant": batch_invariant, "return_lse": True}
    verify(backend, tk.decode_attention, q, *cache, **options)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_logits_that_keep_rising(backend, dtype, rng):
    k, v, table, lengths = paged(rng, [3000], 1, 64, dtype, page_size=None)
    k[0, :3000] = (np.linspace(-4, 4, 3000)[:, None, None] + wide(k[0, :3000]) / 8).astype(k.dtype)
    q = normal(rng, (1, 4, 64), dtype, mean=8)
    verify(backend, tk.decode_attention, q, k, v, table, lengths, return_lse=True)


@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
def test_bfloat16_queries_keep_their_range_over_an_8_bit_cache(backend, magnitude, rng):
    q, cache = normal(rng, (1, 4, 64), "bfloat16", magnitude), paged(rng, [90], dtype="int8")
    verify(backend, tk.decode_attention, q, *cache, k_scale=0.01 / magnitude, return_lse=True)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_batch_invariance(backend, dtype, rng):
    q = normal(rng, (40, 8, 128), dtype)
    k, v, table, lengths = paged(rng, [4300, 40, 700, *rng.integers(0, 500, 37)], 2, 128, dtype)
    options = {"batch_invariant": True, "return_lse": True}
    among = call(backend, tk.decode_attention, q, k, v, table, lengths, **options)
    for b in range(3):
        for width in (-(-lengths[b] // 16), 4000):
            own = np.resize(table[b], (1, width))
            alone = call(backend, tk.decode_attention, q[[b]], k, v, own, lengths[[b]], **options)
            assert_same_bits(alone, [result[[b]] for result in among])


@pytest.mark.parametrize(
    ("dtype", "heads", "long"),
    [("float16", 8, 16000), ("float32", 8, 5000), ("bfloat16", 1, 100000), ("float32", 1, 70000)],
)
def test_batch_invariance_wherever_the_work_is_cut(backend, dtype, heads, long, rng):
    """Sequences that share their pages make batches so large that a worker holds many pieces, and
    that the slots are no longer one per piece."""
    k, v, table, _ = paged(rng, [long], heads, 8, dtype)
    table = with_wide_table([k, v, table, None], 2**17)[2]
    kinds = np.array([long, long // 3 + 1, 1300, 600, 257, 30, 0])
    q, options = (
        normal(rng, (len(kinds), heads, 8), dtype),
        {"batch_invariant": True, "return_lse": True},
    )
    alone = [
        verify(backend, tk.decode_attention, q[[i]], k, v, table, kinds[[i]], **options)
        for i in range(len(kinds))
    ]
    for batch in (7, 24, 90):
        order = rng.permutation(np.r_[:7, rng.integers(2 if batch > 50 else 0, 7, batch - 7)])
        among = call(
            backend,
            tk.decode_attention,
            q[order],
            k,
            v,
            table.repeat(batch, 0),
            kinds[order],
            **options,
        )
        assert_same_bits(
            among, [np.concatenate(results)[order] for results in zip(*alone, strict=True)]
        )


@pytest.mark.parametrize(
    ("stored", "group"), [("float16", 4), ("float8_e4m3fn", 16), ("bfloat16", 64)]
)
def test_batch_invariance_of_short_sequences_among_long_ones(backend, stored, group, rng):
    """On CUDA one ring takes a sequence of up to 128 tokens, and its whole team a longer one."""
    dtype = "float16" if stored == "float16" else "bfloat16"
    kinds = [0, 1, 17, 128, 129, 700, 4500]
    q = normal(rng, (len(kinds), 2 * group, 64), dtype)
    k, v, table, lengths = paged(rng, kinds, 2, 64, stored)
    options = {"batch_invariant": True, "return_lse": True}
    few = verify(backend, tk.decode_attention, q, k, v, table, lengths, **options)
    for longest, batch in ((3, 1), (3, 600), (5, 300), (6, 300)):
        order = np.r_[longest, rng.integers(0, longest + 1, batch - 1)]
        arrays = (q[order], k, v, table[order, : -(-kinds[longest] // 16)], lengths[order])
        many = call(backend, tk.decode_attention, *arrays, **options)
        assert_same_bits(many, [result[order] for result in few])
        if backend.device == "cuda":
            ran = explain(backend, tk.decode_attention, *arrays, **options)
            assert re.search("teams of [24],", ran) and ("merge by tree" in ran) == (longest == 6)


@pytest.mark.parametrize(("heads", "mebibytes"), [((32, 8, 128), 64), ((128, 1, 512), 256)])
def test_invariant_scratch_is_bounded(heads, mebibytes):
    for batch in (1, 64, 256, 2**16):
        needed = exported("decode_attention_scratch_bytes")(batch, 1, *heads, 2**17, True)
        assert 0 < needed <= mebibytes * 2**20


@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.parametrize("heads", [(32, 8, 128), (128, 1, 512), (71, 1, 64), (96, 3, 504)])
def test_scratch_for_the_largest_call_serves_smaller_ones(heads, is_invariant):
    size = exported("decode_attention_scratch_bytes")
    sizes = [[size(3**i, 1, *heads, 2**j, is_invariant) for j in range(22)] for i in range(9)]
    assert (np.diff(sizes, axis=0) >= 0).all() and (np.diff(sizes, axis=1) >= 0).all()


def test_joint_cache_and_uint8_bits(backend, rng):
    q, (k, v, *rest) = (
        normal(rng, (2, 4, 64), "float16"),
        paged(rng, [50, 9], dtype="float8_e4m3fn"),
    )
    joint = backend.put(np.stack([k, v], axis=1).view(np.uint8))
    o = tk.decode_attention(backend.put(q), joint[:, 0], joint[:, 1], *map(backend.put, rest))
    assert_same_bits(backend.get(o), verify(backend, tk.decode_attention, q, k, v, *rest))


def test_in_place(backend, rng):
    q, cache = normal(rng, (3, 4, 64), "float16"), paged(rng, [5000, 0, 20])
    target = backend.put(q)
    tk.decode_attention(target, *map(backend.put, cache), out=target)
    assert_same_bits(backend.get(target), call(backend, tk.decode_attention, q, *cache))


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_nothing_to_attend_to(host, lengths, rng):
    q, cache = normal(rng, (len(lengths), 4, 64), "float16"), paged(rng, lengths)
    o, lse = verify(host, tk.decode_attention, q, *cache, return_lse=True)
    assert (o == 0).all() and (lse == -np.inf).all()


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_very_negative_logits(backend, dtype):
    q, k, v = (
        full(*a, dtype) for a in [((1, 2, 128), 64), *(((1, 99, 1, 128), x) for x in (-64, 1))]
    )
    assert (wide(verify(backend, tk.decode_attention, q, k, v, None, np.array([99]))) == 1).all()


def test_window_reads_no_earlier_page_and_repeats(backend, rng):
    q, (k, v, table, lengths) = normal(rng, (1, 4, 64), "float16"), paged(rng, [4096])
    table[0, : (4096 - 128) // 16] = UNUSED_PAGE
    first = verify(backend, tk.decode_attention, q, k, v, table, lengths, window=128)
    arrays = [backend.put(array) for array in (q, k, v, table, lengths)]
    for o in [tk.decode_attention(*arrays, window=128) for _ in range(1000)]:
        assert_same_bits(backend.get(o), first)


def test_full_draft_mask(backend):
    q, k = full((1, 2, 1, 8), 0, "float16"), full((1, 2, 1, 8), 1, "float16")
    v = k * np.array([0, 2], np.float16)[:, None, None]
    mask = np.ones((2, 2), bool)
    assert (
        verify(backend, tk.decode_attention, q, k, v, None, np.array([2]), draft_mask=mask) == 1
    ).all()


def test_65536_sequences(backend, rng):
    q, (k, v, table, lengths) = (
        normal(rng, (64, 2, 8), "float16"),
        paged(rng, [0, 3, 70, 9] * 16, 1, 8),
    )
    expected = _reference.decode_attention(q, k, v, table, lengths)
    order = rng.permutation(65536) % 64
    o = call(backend, tk.decode_attention, q[order], k, v, table[order], lengths[order])
    _reference.Expected(expected.value[order], "float16", expected.slack[order]).check(o)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(("batch", "group"), [(256, 4), (257, 4), (1500, 16), (9001, 4)])
def test_large_uneven_batches(backend, dtype, is_ragged, batch, group, rng):
    """On CUDA a block adds up more than 256 lengths together, and merges then share blocks."""
    kinds = np.array([9000, 0, 2, 33, 64, 150])
    q, (k, v, table, _) = normal(rng, (6, 2, group, 16), dtype), paged(rng, kinds, 1, 16, dtype)
    indices = {"page_table": table, "seq_lens": kinds}
    if is_ragged:
        indices |= {"q_lens": np.array([2, 1, 1, 0, 2, 1]), "seq_starts": kinds // 3}
    expected = _reference.decode_attention(q, k, v, **indices)
    order = rng.integers(1, 6, batch)
    order[[0, batch // 2, -1]] = 0
    indices = {name: array[order] for name, array in indices.items()}
    o = call(backend, tk.decode_attention, q[order], k, v, **indices)
    _reference.Expected(expected.value[order], dtype, expected.slack[order]).check(o)
    if backend.device == "cuda" and dtype == "bfloat16" and batch > 9000:
        ran = explain(backend, tk.decode_attention, q[order], k, v, **indices)
        blocks, rings, merges = re.search(r"grid (\d+), block 32x1x(\d).*grid (\d+)", ran).groups()
        assert int(merges) < int(blocks) * int(rings) * 3 / 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stored", "size"),
    [
        ("float16", 128),
        ("bfloat16", 56),
        ("int8", 48),
        ("float8_e4m3fn", 256),
        ("float8_e4m3fn", 72),
    ],
)
@pytest.mark.parametrize("page_size", [None, 1, 8, 16, 48])
def test_copies_follow_the_pages(get_host, stored, size, page_size, rng):
    host, starts = get_host("torch-cuda"), np.array([19, 0])
    cache = paged(rng, [700, 21], 2, size, stored, page_size, starts=starts)
    regular = "regular copies by token" if page_size in (1, 8) else "regular copies"
    options = {"k_scale": 1 / 64 if stored == "int8" else 1.0, "seq_starts": starts}
    for group in (4, 16, 64):  # Rings of 1, 2 and 4 warps. Hopper has a kernel for the last.
        q = normal(rng, (2, 2 * group, size), "bfloat16" if stored == "bfloat16" else "float16")
        verify(host, tk.decode_attention, q, *cache, **options)
        ran = explain(host, tk.decode_attention, q, *cache, **options)
        if group == 64 and has_wgmma():
            assert "wgmma" in ran
        else:
            assert f", {'8-byte copies' if size == 72 else regular}," in ran


@pytest.mark.gpu
def test_8_byte_copies_from_caches_of_different_strides(get_host, rng):
    host = get_host("torch-cuda")
    q, (k, v, *rest) = normal(rng, (2, 8, 72), "float16"), paged(rng, [300, 21], 2, 72, "int8")
    view = host.put(np.concatenate([v, v], axis=-1))[..., :72]
    ran = explain(host, tk.decode_attention, q, k, view, *rest, k_scale=1 / 64)
    assert ", irregular 8-byte copies," in ran
    assert_same_bits(
        call(host, tk.decode_attention, q, k, view, *rest, k_scale=1 / 64),
        verify(host, tk.decode_attention, q, k, v, *rest, k_scale=1 / 64),
    )


BAD_SEQUENCES = {
    "page past the cache": ("page_table", (1, 40), 10**6),
    "negative page": ("page_table", (1, 0), -1),
    "page that wraps to a good one": ("page_table", (1, 3), 2**32),
    "negative length": ("seq_lens", 1, -5),
    "length beyond the table": ("seq_lens", 1, 2**32 + 9),
    "length below the drafts": ("seq_lens", 1, 1),
    "too many drafts": ("q_lens", 1, 3),
}


@pytest.mark.parametrize("fault", BAD_SEQUENCES)
@pytest.mark.parametrize(
    ("dtype", "stored", "heads", "size"),
    [
        ("float16", "float16", 4, 64),
        ("float32", "float32", 4, 64),
        ("float16", "float8_e4m3fn", 40, 128),
    ],
)
@pytest.mark.parametrize("is_wide", [False, True])
def test_bad_sequence(backend, fault, dtype, stored, heads, size, is_wide, rng):
    q, cache = normal(rng, (3, 2, heads, size), dtype), paged(rng, [80, 900, 33], 2, size, stored)
    k, v, table, lengths = with_wide_table(cache) if is_wide else cache
    indices = {"page_table": table, "seq_lens": lengths, "q_lens": np.full(3, 2)}
    expected = _reference.decode_attention(q, k, v, **indices)
    indices = {name: array.astype(np.int64) for name, array in indices.items()}
    name, position, value = BAD_SEQUENCES[fault]
    indices[name][position] = value
    out = backend.put(full(q.shape, 7, dtype))

    def attend():
        arrays = {name: backend.put(array) for name, array in indices.items()}
        tk.decode_attention(*map(backend.put, (q, k, v)), **arrays, out=out)

    if backend.device == "cpu":
        with pytest.raises(ValueError, match=f"decode_attention: {name}"):
            attend()
        assert (fetch(backend, out) == 7).all()
    else:
        attend()
        expected.value[1] = np.nan
        expected.check(fetch(backend, out))


@pytest.mark.parametrize("softcap", [2e-38, 1e-20, 1e30, 3e38])
@pytest.mark.parametrize(
    ("dtype", "stored"), [("float32",) * 2, ("float16",) * 2, ("bfloat16", "float8_e4m3fn")]
)
def test_soft_caps_at_the_ends_of_float32(backend, softcap, dtype, stored, rng):
    q, cache = normal(rng, (2, 4, 64), dtype), paged(rng, [700, 5], dtype=stored)
    q[1, 0] = 0
    for scale in (None, 8.0):
        options = {"scale": scale, "softcap": softcap, "return_lse": True}
        verify(backend, tk.decode_attention, q, *cache, **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sinks_at_the_ends_of_float32(backend, dtype, rng):
    q, cache = normal(rng, (2, 4, 64), dtype), with_wide_table(paged(rng, [3000, 5], dtype=dtype))
    sinks = np.array([np.inf, 3e38, -np.inf, -3e38], np.float32)
    o, lse = verify(backend, tk.decode_attention, q, *cache, sinks=sinks, return_lse=True)
    assert not o[:, :2].any() and (lse[:, 0] == np.finfo(np.float32).max).all()
    others = call(backend, tk.decode_attention, q, *cache, return_lse=True)
    assert not call(backend, tk.merge_attention, o, lse, *others)[0][:, :2].any()
