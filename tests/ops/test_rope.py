import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, fetch, normal, pick, verify

import tvm_kernels as tk
from tvm_kernels._dtypes import numpy_dtype


def tables(rng, shape, dtype):
    angles = rng.uniform(0, 7, shape)
    return [f(angles).astype(np.float32).astype(numpy_dtype(dtype)) for f in (np.cos, np.sin)]


def caches(rng, heads, size, dtype, page_size=4, layout="NHD", pages=6):
    shape = (pages, *((page_size, heads) if layout == "NHD" else (heads, page_size)), size)
    return [normal(rng, shape, dtype, 10) for _ in range(2)]


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_matrix(host_and_layout, dtype, rng):
    host, layout = host_and_layout
    q, k, v = (normal(rng, (5, heads, 64), dtype) for heads in (4, 2, 2))
    cos, sin = tables(rng, (9, 32), "float32")
    positions, slots = np.array([[8, 0, 3, 3, 1], [7, -1, 23, 0, 4]], np.int32)
    weight = normal(rng, 64, dtype)
    verify(host, tk.rope, q, cos[:5], sin[:5], norm_weight=weight, array_layout=layout)
    verify(host, tk.append_kv, *caches(rng, 2, 64, dtype), k, v, slots, array_layout=layout)
    arrays = (q, k, v, cos, sin, positions, *caches(rng, 2, 64, "int8"), slots)
    options = {"k_scale": np.array([0.02, 0.01], np.float32), "v_scale": 0.03}
    verify(host, tk.rope_append_kv, *arrays, array_layout=layout, **options)


def random_rotation(rng, dtype):
    size = pick(rng, 2, 7, 24, 46, 64, 72, 96, 128, 128, 256, 1040)
    pairs = pick(rng, size // 2, size // 2, size // 4, size // 32 * 8, 0)
    options = {
        "interleaved": pick(rng, False, True),
        "rounding": pick(rng, "once", "stepwise"),
        "norm_rounding": pick(rng, None, "once", "stepwise"),
        "eps": pick(rng, 1e-6, 0.1),
    }
    return size, pairs, pick(rng, dtype, "float32"), options


def random_weight(rng, heads, size, dtype):
    weight = normal(
        rng, pick(rng, size, heads * size, (heads, size)), pick(rng, dtype, *ACTIVATIONS)
    )
    return pick(rng, None, weight, weight)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_options_combine_with_the_bits_of_a_separate_norm(backend, dtype, rng):
    for _ in range(120):
        size, pairs, table_dtype, options = random_rotation(rng, dtype)
        heads = pick(rng, 1, 3, 40)
        x, weight = normal(rng, (2, 3, heads, size), dtype), random_weight(rng, heads, size, dtype)
        leading = pick(rng, (), (3,), (2, 3), (2, 1), (1, 3, 1), (2, 3, heads), (11,), (11,))
        if leading == (11,):
            shape, index = pick(rng, (2, 3), (3,), (2, 1)), pick(rng, np.int32, np.int64)
            options["positions"] = rng.integers(0, 11, shape, index)
        angles, layout = tables(rng, (*leading, pairs), table_dtype), pick(rng, *backend.layouts)
        y = verify(backend, tk.rope, x, *angles, norm_weight=weight, array_layout=layout, **options)
        if weight is not None:
            rounding = options["norm_rounding"] or options["rounding"]
            rows = x.reshape(-1, *weight.shape)
            rows = call(backend, tk.rms_norm, rows, weight, options["eps"], rounding=rounding)
            assert_same_bits(call(backend, tk.rope, rows.reshape(x.shape), *angles, **options), y)


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_fused_append_has_the_bits_of_three_calls(backend, dtype, rng):
    for _ in range(80):
        size, pairs, table_dtype, options = random_rotation(rng, dtype)
        tokens, q_heads, heads = pick(rng, 1, 6, 37), pick(rng, 1, 6, 32), pick(rng, 1, 2, 8)
        q, k, v = (normal(rng, (tokens, h, size), dtype) for h in (q_heads, heads, heads))
        positions = pick(rng, None, rng.integers(0, tokens, tokens))
        angles = tables(rng, (tokens, pairs), table_dtype)
        storing = {
            "layout": pick(rng, "NHD", "HND"),
            "k_scale": pick(rng, 1.0, 0.004, rng.uniform(0.01, 1, heads).astype("f")),
            "v_scale": pick(rng, 1.0, rng.uniform(0.01, 1, 1).astype("f")),
        }
        stored, page_size = pick(rng, dtype, dtype, "float8_e4m3fn", "int8"), pick(rng, 1, 5, 16)
        cache = caches(rng, heads, size, stored, page_size, storing["layout"], 40 // page_size + 1)
        slots = rng.permutation(np.arange(-4, 40))[:tokens].astype(pick(rng, np.int32, np.int64))
        q_weight, k_weight = (random_weight(rng, h, size, dtype) for h in (q_heads, heads))
        weights = {"q_norm_weight": q_weight, "k_norm_weight": k_weight}
        arrays, layout = (q, k, v, *angles, positions, *cache, slots), pick(rng, *backend.layouts)
        fused = verify(
            backend,
            tk.rope_append_kv,
            *arrays,
            array_layout=layout,
            **weights,
            **storing,
            **options,
        )
        q, k = (
            call(backend, tk.rope, x, *angles, positions=positions, norm_weight=weight, **options)
            for x, weight in ((q, q_weight), (k, k_weight))
        )
        assert_same_bits((q, *verify(backend, tk.append_kv, *cache, k, v, slots, **storing)), fused)


@pytest.mark.parametrize(
    ("size", "norm"),
    [(128, 128), (128, 4096), (128, (32, 128)), (96, (8, 96)), (46, 46), (46, 368)],
)
def test_many_tokens_in_place(backend, size, norm, rng):
    heads, table_heads = 32 if size == 128 else 8, 32 if norm == 4096 else 1
    values = normal(rng, (1100, heads, size), "bfloat16")
    angles = tables(rng, (1100, table_heads, size // 2), "float32")
    weight, x = normal(rng, norm, "bfloat16"), backend.put(values)
    tk.rope(x, *map(backend.put, angles), norm_weight=backend.put(weight), out=x)
    y = verify(backend, tk.rope, values, *angles, norm_weight=weight)
    assert_same_bits(backend.get(x), y)
    assert_same_bits(
        call(backend, tk.rope, values[:1], *(a[:1] for a in angles), norm_weight=weight), y[:1]
    )


@pytest.mark.parametrize("norm", [None, 64, (16, 64), 16 * 64])
def test_many_tokens_into_a_cache(backend, norm, rng):
    q, k, v = (normal(rng, (3000, heads, 64), "float16") for heads in (16, 6, 6))
    cache, slots = (
        caches(rng, 6, 64, "int8", 16, pages=200),
        rng.permutation(np.arange(-50, 3200))[:3000],
    )
    options = {
        "q_norm_weight": norm and normal(rng, norm, "float16"),
        "k_scale": rng.uniform(0.01, 1, 6).astype("f"),
    }
    arrays = (q, k, v, *tables(rng, (99, 32), "float16"), rng.integers(0, 99, 3000), *cache, slots)
    verify(backend, tk.rope_append_kv, *arrays, **options)


@pytest.mark.parametrize("tokens", [5, 700])
@pytest.mark.parametrize("sizes", [(192, 128), (64, 256), (72, 46), (0, 8), (8, 0)], ids=str)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_values_of_another_head_size(backend, tokens, sizes, is_quantized, rng):
    dtype, layout = pick(rng, *ACTIVATIONS), pick(rng, "NHD", "HND")
    stored = pick(rng, "float8_e4m3fn", "int8") if is_quantized else dtype
    k, v = (normal(rng, (tokens, 3, size), dtype) for size in sizes)
    cache = [caches(rng, 3, size, stored, 16, layout, tokens // 16 + 1)[0] for size in sizes]
    slots = rng.permutation(np.arange(-2, tokens))[:tokens]
    options = {"layout": layout, "array_layout": pick(rng, *backend.layouts)}
    options |= {"k_scale": 0.5, "v_scale": rng.uniform(0.01, 1, 3).astype("f")}
    appended = verify(backend, tk.append_kv, *cache, k, v, slots, **options)
    q, angles = normal(rng, (tokens, 6, sizes[0]), dtype), tables(rng, (9, sizes[0] // 4), dtype)
    arrays = (q, k, v, *angles, rng.integers(0, 9, tokens), *cache, slots)
    options["k_norm_weight"] = normal(rng, sizes[0], dtype) if sizes[0] else None
    assert_same_bits(verify(backend, tk.rope_append_kv, *arrays, **options)[2], appended[1])


def test_many_queries_with_no_kv_heads(backend, rng):
    q, k = (normal(rng, (1200, heads, 128), "float16") for heads in (32, 0))
    angles, positions = tables(rng, (9, 64), "float16"), rng.integers(0, 9, 1200)
    weight, cache = normal(rng, 4096, "float16"), caches(rng, 0, 128, "float16", 16, pages=100)
    arrays = (q, k, k, *angles, positions, *cache, np.arange(1200))
    verify(backend, tk.rope_append_kv, *arrays, q_norm_weight=weight)


def test_scales_per_head_where_a_team_has_idle_threads(backend, rng):
    k, v = (normal(rng, (3, 2, 96), "bfloat16") for _ in range(2))
    scales = {name: rng.uniform(0.01, 1, 2).astype("f") for name in ("k_scale", "v_scale")}
    verify(backend, tk.append_kv, *caches(rng, 2, 96, "int8"), k, v, np.array([5, 9, 1]), **scales)


@pytest.mark.parametrize(
    ("heads", "norm"),
    [(30, None), (30, 128), (32, 128), (32, (32, 128)), (16, 2048), (32, 4096), (48, 6144)],
)
@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 64), (False, 16), (True, 64)])
def test_heads_taken_in_turns(backend, heads, norm, interleaved, pairs, rng):
    """So many tokens make a GPU thread take several heads. They repeat, to keep this quick."""
    dtype = "float32" if heads == 16 else "float16"
    x = normal(rng, (8, heads, 128), dtype)
    angles = tables(rng, (8, heads if heads == 30 else 1, pairs), dtype)
    options = {"norm_weight": norm and normal(rng, norm, dtype), "interleaved": interleaved}
    few, order = verify(backend, tk.rope, x, *angles, **options), rng.integers(0, 8, 2200)
    many = call(backend, tk.rope, x[order], *(a[order] for a in angles), **options)
    assert_same_bits(many, few[order])


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize(
    ("heads", "size", "norm"),
    [(4, 72, 288), (13, 72, 72), (13, 80, (13, 80)), (11, 96, 1056), (40, 256, 10240), (9, 64, 0)],
)
def test_many_tokens_off_alignment_have_the_bits_of_few(backend, dtype, heads, size, norm, rng):
    """Two batches share the angles, so their tokens are not one axis."""
    x = normal(rng, (2, 8, heads, size), dtype)
    angles = tables(rng, (8, size // 2), pick(rng, dtype, "float32"))
    weight = normal(rng, norm, pick(rng, dtype, "float32")) if norm else None
    few = verify(backend, tk.rope, x, *angles, norm_weight=weight, array_layout="stepped")
    order = rng.integers(0, 8, 2_200_000 // (heads * size))
    view, *others = backend.put(x[:, order], "misaligned"), *(backend.put(a[order]) for a in angles)
    for out in (None, view):
        many = tk.rope(view, *others, norm_weight=backend.put(weight), out=out)
        assert_same_bits(backend.get(many), few[:, order])


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_append_from_heads_off_alignment(backend, dtype, is_quantized, rng):
    q, k, v = (normal(rng, (2500, heads, 72), dtype) for heads in (10, 3, 3))
    cache = caches(rng, 3, 72, "float8_e4m3fn" if is_quantized else dtype, 16, pages=160)
    slots = rng.permutation(np.arange(-50, 2560))[:2500]
    others = (*tables(rng, (99, 36), dtype), rng.integers(0, 99, 2500), *cache, slots)
    options = {"k_norm_weight": normal(rng, (3, 72), dtype), "v_scale": 0.5 if is_quantized else 1}
    expected = verify(backend, tk.rope_append_kv, q, k, v, *others, **options)
    views = [backend.put(array, "misaligned") for array in (q, k, v)]
    assert_same_bits(call(backend, tk.rope_append_kv, *views, *others, **options), expected)


def test_head_size_46_reads_back_exactly(backend, rng):
    k, v = (normal(rng, (3, 3, 46), "float16") for _ in range(2))
    slots = np.array([5, 22, 1])
    stored = verify(backend, tk.append_kv, *caches(rng, 3, 46, "float16"), k, v, slots)
    assert_same_bits([cache.reshape(-1, 3, 46)[slots] for cache in stored], (k, v))


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_empty(host, shape, rng):
    x, angles = normal(rng, shape, "float16"), tables(rng, (shape[2] // 2,), "float16")
    verify(host, tk.rope, x, *angles)
    slots = np.arange(shape[0], dtype=np.int32)
    verify(host, tk.append_kv, *caches(rng, *shape[1:], "float16"), x, x, slots)


@pytest.mark.parametrize("position", [-1, 9, 2**32])
@pytest.mark.parametrize("pairs", [0, 3, 16])
def test_position_outside_the_table(backend, position, pairs, rng):
    x, angles = normal(rng, (2, 3, 64), "float16"), tables(rng, (9, pairs), "float16")
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=f"rope: positions holds {position}, expected 0 to 8"):
            call(backend, tk.rope, x, *angles, positions=np.array([4, position]))
    else:
        y = call(backend, tk.rope, x, *angles, positions=np.array([4, position]))
        assert np.isnan(y[1]).all()
        assert_same_bits(y[0], verify(backend, tk.rope, x[0], *angles, positions=np.array(4)))


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [72, 5 * 72])
def test_a_lost_token_leaves_the_norms_of_others(get_host, norm, rng):
    host, positions = get_host("torch-cuda"), rng.integers(0, 9, 40)
    x, angles = normal(rng, (40, 5, 72), "bfloat16"), tables(rng, (9, 24), "float32")
    options = {"norm_weight": normal(rng, norm, "bfloat16"), "positions": positions}
    expected, is_lost = verify(host, tk.rope, x, *angles, **options), rng.random(40) < 0.3
    positions[is_lost] = -1
    y = call(host, tk.rope, x, *angles, **options)
    assert np.isnan(y[is_lost]).all()
    assert_same_bits(y[~is_lost], expected[~is_lost])


@pytest.mark.parametrize("slot", [24, 2**32 + 1])
def test_slot_past_the_cache(backend, slot, rng):
    values, k = caches(rng, 2, 64, "float16"), normal(rng, (2, 2, 64), "float16")
    arrays = [backend.put(array) for array in (*values, k, k, np.array([3, slot]))]
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=rf"append_kv: slots\[1\] is {slot}"):
            tk.append_kv(*arrays)
    else:
        tk.append_kv(*arrays)
        values = verify(backend, tk.append_kv, *values, k, k, np.array([3, -1]))
    assert_same_bits(fetch(backend, arrays[:2]), values)
