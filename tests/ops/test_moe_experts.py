import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, explain, full, normal, pick, verify
from hosts import Placed, poison
from weights import KINDS, random_weight

import tvm_kernels as tk
from tvm_kernels import _reference
from tvm_kernels._declare.annotations import ACTIVATION_KINDS
from tvm_kernels._frameworks import export
from tvm_kernels._library import exported
from tvm_kernels._operator import OPERATORS


@pytest.fixture
def torch_cuda(gpu, get_host):
    return get_host("torch-cuda")


def layers(rng, kind, experts, hidden, intermediate, dtype="bfloat16"):
    shapes = [(experts, intermediate, hidden)] * 2 + [(experts, hidden, intermediate)]
    scales = pick(rng, "float16", "bfloat16")
    return [random_weight(rng, kind, shape, dtype, scales) for shape in shapes]


def choices(rng, shape, experts, dtype="int32"):
    """Some are -1, and some repeat an expert."""
    return normal(rng, shape, "float32"), rng.integers(-1, experts, shape).astype(dtype)


def small_call(rng, tokens=5, k=2, experts=4, hidden=64, intermediate=32, kind="plain"):
    x = normal(rng, (tokens, hidden), "bfloat16", 0.2)
    return [
        x,
        *layers(rng, kind, experts, hidden, intermediate),
        *choices(rng, (tokens, k), experts),
    ]


def random_options(rng, experts, hidden, size):
    options = {"activation": pick(rng, *ACTIVATION_KINDS), "weight_input": rng.random() < 0.3}
    for name, width in ("gate_bias", size), ("up_bias", size), ("down_bias", hidden):
        options[name] = pick(rng, None, normal(rng, (experts, width), pick(rng, *ACTIVATIONS)))
    return options


def random_call(rng, kind):
    dtype = pick(rng, *ACTIVATIONS, "float16", "bfloat16")
    experts, k = pick(rng, 1, 3, 4, 9), pick(rng, 1, 2, 2, 4, 9)
    tokens = max(pick(rng, 1, 2, 7, 20, 40, 70, 150) * experts // k, 1)
    leading = pick(rng, (tokens,), (tokens,), (2, tokens // 2 + 1), ())
    hidden, size = (pick(rng, 32, 64, 128, 136, 256, int(rng.integers(1, 300))) for _ in range(2))
    x = normal(rng, (*leading, hidden), dtype, hidden**-0.5)
    gate, up, down = layers(rng, kind, experts, hidden, size, dtype)
    both = random_weight(rng, kind, (experts, 2 * size, hidden), dtype)
    pairs = (both[:, :size], both[:, size:]), (both[:, ::2], both[:, 1::2]), (gate, up)
    weights, ids = choices(rng, (*leading, k), experts, pick(rng, "int32", "int64"))
    if rng.random() < 0.2:
        ids[:] = experts - 1
    weights = weights.astype(pick(rng, np.float32, x.dtype))
    return (x, *pick(rng, *pairs), down, weights, ids), random_options(rng, experts, hidden, size)


@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_random_calls(backend, kind, rng):
    for _ in range((12 if backend.device == "cuda" else 3) * (3 if kind == "plain" else 1)):
        args, options = random_call(rng, kind)
        layout = pick(rng, "padded", *backend.layouts)
        try:
            verify(backend, tk.moe_experts, *args, array_layout=layout, **options)
        except AssertionError as error:
            error.add_note(f"{args[0].dtype}, gate {args[1].shape}, ids {args[-1].shape}, {layout}")
            raise


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_few_tokens_are_not_sorted(torch_cuda, dtype, rng):
    for tokens, k, experts in [(1, 1, 2), (1, 3, 2), (1, 32, 3), (2, 2, 32)] * 3:
        hidden, size = (pick(rng, 8, 72, 256, 1024, 1304, 2056), pick(rng, 8, 72))[
            :: pick(rng, 1, -1)
        ]
        own = layers(rng, "plain", experts, hidden, size, dtype)
        args = normal(rng, (tokens, hidden), dtype, hidden**-0.5), *own
        args += choices(rng, (tokens, k), experts, pick(rng, "int32", "int64"))
        options = random_options(rng, experts, hidden, size)
        assert "unsorted" in explain(torch_cuda, tk.moe_experts, *args, **options)
        verify(torch_cuda, tk.moe_experts, *args, array_layout="padded", **options)


@pytest.mark.parametrize(
    "kinds",
    [
        ("plain", "int8", "mxfp4"),
        ("int4 32", "int4 ordered", "plain"),
        ("int8", "int8", "int4 ordered"),
    ],
)
def test_layers_of_different_formats(backend, kinds, rng):
    x, *_, weights, ids = small_call(rng, tokens=33, hidden=72)
    own = [layers(rng, kind, 4, 72, 40)[i] for i, kind in enumerate(kinds)]
    verify(backend, tk.moe_experts, x, *own, weights, ids, weight_input=kinds[0] == "plain")


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("tokens", [1, 150])
def test_views_of_a_fused_weight(backend, is_interleaved, is_transposed, tokens, rng):
    x, _, _, down, weights, ids = small_call(rng, tokens, hidden=136, intermediate=72)
    both = normal(rng, (4, 144, 136), "bfloat16")
    cuts = (np.s_[:, ::2], np.s_[:, 1::2]) if is_interleaved else (np.s_[:, :72], np.s_[:, 72:])

    def stored(weight):
        if is_transposed:
            return backend.put(weight.swapaxes(1, 2)).swapaxes(1, 2)
        return backend.put(weight)

    views = [*(stored(both)[cut] for cut in cuts), stored(down)]
    expected = _reference.moe_experts(x, *(both[cut] for cut in cuts), down, weights, ids)
    expected.check(call(backend, tk.moe_experts, x, *views, weights, ids))


@pytest.mark.parametrize("view", ["one expert", "one row", "experts inside", "one token"])
def test_arrays_that_repeat_or_interleave(torch_host, view, rng):
    x, *weights, factors, ids = map(torch_host.put, small_call(rng, tokens=20))
    change = {
        "one expert": lambda w: w[:1].expand_as(w),
        "one row": lambda w: w[:, :1].expand_as(w),
        "experts inside": lambda w: w.transpose(0, 1).contiguous().transpose(0, 1),
        "one token": lambda w: w,
    }[view]
    args = x[:1].expand_as(x) if view == "one token" else x, *map(change, weights), factors, ids
    expected = _reference.moe_experts(*(torch_host.get(array.contiguous()) for array in args))
    _reference.check(torch_host.get(tk.moe_experts(*args)), expected)


def test_empty_tiny_and_padded_groups_in_poisoned_scratch(backend, rng):
    ids = rng.permutation(np.repeat(np.int32([1, 2, 3, -1]), [1, 33, 8, 6])).reshape(24, 2)
    *args, weights, _ = small_call(rng, tokens=24)
    weights[ids == -1] = np.nan
    size = exported("moe_experts_scratch_bytes")(24, 2, 64, 32, 2, False)
    scratch = Placed(backend, poison((size,), np.dtype("u1")), "contiguous")
    given = dict(
        zip(["x", "gate", "up", "down", "weights", "ids"], [*args, weights, ids], strict=True)
    )
    given = {name: backend.put(array) for name, array in given.items()}
    given |= {"out": backend.poisoned((24, 64), "bfloat16"), "scratch": scratch.array}
    run_raw(given)
    _reference.moe_experts(*args, weights, ids).check(backend.get(given["out"]))
    scratch.assert_unchanged(but_for_the_array=True)
    with pytest.raises(ValueError, match=f"scratch has {size - 1} bytes"):
        run_raw(given | {"scratch": scratch.array[:-1]})


def run_raw(given):
    """As a C host calls it, with scratch memory of its own."""
    op = OPERATORS["moe_experts"]
    given = {name: export(op, name, array, written=True) for name, array in given.items()}
    op.function(*[given.get(argument.name) for argument in op.by_role])


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 0},
        {"k": 0},
        {"experts": 0},
        {"hidden": 0},
        {"intermediate": 0},
        {"tokens": 3, "k": 1024, "hidden": 8, "intermediate": 8},
        {"tokens": 100, "k": 3, "experts": 4096, "hidden": 8, "intermediate": 8},
        {"tokens": 1100, "k": 8, "experts": 40, "hidden": 8, "intermediate": 8},
        {"tokens": 9000, "k": 8, "hidden": 8, "intermediate": 8},  # In two passes.
        {"tokens": 2, "hidden": 2100, "intermediate": 8},
    ],
    ids=str,
)
def test_sizes_at_their_ends(backend, sizes, rng):
    args = small_call(rng, **sizes)
    bias = normal(rng, args[3].shape[:2], "float32")
    verify(backend, tk.moe_experts, *args, down_bias=bias)


def test_more_leading_axes_than_a_kernel_has(backend, rng):
    x, *own, weights, ids = small_call(rng, tokens=64)
    x, weights, ids = (array.reshape(*[2] * 6, -1) for array in (x, weights, ids))
    y = call(backend, tk.moe_experts, backend.put(x, "transposed"), *own, weights, ids)
    _reference.moe_experts(x, *own, weights, ids).check(y)


def test_the_sum_is_in_the_order_of_j(backend):
    """Each expert gives 1, and float32 loses a 1 beside 2^25."""
    x, layer = full((2, 1), 1, "float32"), full((3, 1, 1), 1, "float32")
    weights = np.float32([[2**25, 1, -(2**25)], [2**25, -(2**25), 1]])
    ids = np.int32([[2, 0, 1]] * 2)
    y = call(backend, tk.moe_experts, x, layer, layer, layer, weights, ids, activation="relu2")
    assert y.tolist() == [[0], [1]]


def test_a_token_of_nan_stays_alone(backend, rng):
    x, *rest = small_call(rng, tokens=40)
    before = call(backend, tk.moe_experts, x, *rest)
    x[7] = np.nan
    after = verify(backend, tk.moe_experts, x, *rest)
    assert_same_bits(np.delete(after, 7, 0), np.delete(before, 7, 0))


@pytest.mark.parametrize("kind", ["plain", "int4 128"])
def test_bits_repeat(backend, kind, rng):
    args = [backend.put(array) for array in small_call(rng, 700, 4, 8, 128, 128, kind)]
    first = call(backend, tk.moe_experts, *args)
    for _ in range(5):
        assert_same_bits(call(backend, tk.moe_experts, *args), first)


def test_bits_do_not_depend_on_the_slot(gpu, get_host, rng):
    """Equal tokens fill the tiles of a narrow expert, in several rounds."""
    x = np.tile(normal(rng, (1, 320), "float16"), (8192, 1))
    shapes = (32, 320), (32, 320), (320, 32)
    weights = [normal(rng, (1024, *shape), "float16", 0.1) for shape in shapes]
    choices = np.ones((8192, 1), np.float32), np.zeros((8192, 1), np.int32)
    y = call(get_host("torch-cuda"), tk.moe_experts, x, *weights, *choices)
    assert y.any() and (y == y[0]).all()


@pytest.mark.parametrize("bad", [80, -2, 2**31 - 1, 2**32, -(2**40)])
@pytest.mark.parametrize("experts", [4, 80])  # With many, the tokens are not sorted.
def test_an_id_that_is_no_expert(backend, experts, bad, rng):
    *args, ids = small_call(rng, experts=experts)
    ids = ids.astype(np.int64 if abs(bad) >> 31 else np.int32)
    ids[3, 1] = bad
    if backend.device == "cuda":
        is_nan = np.isnan(verify(backend, tk.moe_experts, *args, ids).astype("f"))
        assert is_nan[3].all() and is_nan.sum() == 64
        return
    out = Placed(backend, poison((5, 64), args[0].dtype), "contiguous")
    with pytest.raises(ValueError, match=rf"ids\[3, 1\] is {bad}, expected -1 to {experts - 1}"):
        tk.moe_experts(*map(backend.put, (*args, ids)), out=out.array)
    out.assert_unchanged()


@pytest.mark.large
def test_an_expert_past_2_to_the_31(torch_host, rng):
    """The experts before it are memory that nothing touches."""
    host, torch = torch_host, torch_host.torch
    x = normal(rng, (1, 4096), "bfloat16", 1 / 64)
    last = normal(rng, (2048, 4096), "bfloat16")
    whole = torch.empty((512, 2048, 4096), dtype=torch.bfloat16, device=host.device)
    whole[511] = host.put(last)

    def views(w):
        return w[:, :64], w[:, 1984:], w[:, 512:576].reshape(-1, 4096, 64)

    one = np.float32([[1]])
    y = call(host, tk.moe_experts, x, *views(whole), one, np.int32([[511]]))
    _reference.moe_experts(x, *views(last[None]), one, np.int32([[0]])).check(y)


@pytest.mark.captures
@pytest.mark.parametrize("tokens", [1, 200])
def test_one_graph_serves_any_routing(torch_cuda, tokens, rng):
    host = torch_cuda
    torch, (x, *own, _, _) = host.torch, small_call(rng, tokens, experts=8)
    logits, placed = host.poisoned((tokens, 8), "float32"), [host.put(a) for a in (x, *own)]

    def layer():
        routing = tk.moe_route(logits, 2)
        return tk.moe_experts(*placed, *routing), *routing

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layer()
    for skew in (0, 9, -9, 0):
        drawn = normal(rng, (tokens, 8), "float32", mean=skew * np.arange(8))
        logits.copy_(host.put(drawn))
        graph.replay()
        y, *routing = map(host.get, results)
        _reference.check(routing, _reference.moe_route(drawn, 2))
        _reference.moe_experts(x, *own, *routing).check(y)


def sparse_layer(x, logits, gate, up, down):
    return tk.moe_experts(x, gate, up, down, *tk.moe_route(logits, 2))


def sparse_layer_arguments(host, rng, tokens, kind):
    x, *own, _, _ = small_call(rng, tokens, kind=kind)
    return [host.put(array) for array in (x, normal(rng, (tokens, 4), "float32"), *own)]


@pytest.mark.parametrize("kind", ["plain", "mxfp4"])
def test_one_compiled_layer_serves_any_tokens(torch_host, kind, rng):
    torch = torch_host.torch
    torch.compiler.reset()
    compiled = torch.compile(sparse_layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 70):
        args = sparse_layer_arguments(torch_host, rng, tokens, kind)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert torch.equal(compiled(*args), sparse_layer(*args))


@pytest.mark.parametrize("kind", ["int4 ordered", "float8 blocks"])
def test_quantised_experts_under_jit(jax_host, kind, rng):
    x, logits, *own = args = sparse_layer_arguments(jax_host, rng, 9, kind)
    routing = map(jax_host.get, tk.moe_route(logits, 2))
    own = [weight._map(jax_host.get) for weight in own]
    expected = _reference.moe_experts(jax_host.get(x), *own, *routing)
    expected.check(jax_host.get(jax_host.jax.jit(sparse_layer)(*args)))


def test_bits_do_not_depend_on_the_threads(restores_threads, rng):
    args, results = small_call(rng, 150, 2, 6, 200, 300), []
    for threads in (1, 3):
        tk.set_num_threads(threads)
        assert f"{threads} thread" in tk.explain(tk.moe_experts, *args)
        results.append(tk.moe_experts(*args))
    assert_same_bits(*results)


def test_only_the_orders_of_chosen_experts_are_read(rng):
    *args, ids = small_call(rng, kind="int4 ordered")
    ids = ids.clip(max=2)
    before = tk.moe_experts(*args, ids)
    args[3]._parts[3][3, 0] = 32
    assert_same_bits(tk.moe_experts(*args, ids), before)
    ids[4, 1] = 3
    with pytest.raises(ValueError, match="the order of down holds 32, expected -1 to 31"):
        tk.moe_experts(*args, ids)


def test_scratch_follows_the_choices_and_is_bounded():
    size = exported("moe_experts_scratch_bytes")
    per_choice = 4 * 2048 + 2 * 768
    assert 128 * per_choice < size(16, 8, 2048, 768, 2, False) < 130 * per_choice
    assert size(2**60, 8, 2048, 768, 2, False) == size(8192, 8, 2048, 768, 2, False)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "error", "message"),
    [
        ("x", (5, 63), "f", ValueError, r"gate has shape \[4, 32, 64\], expected \[4, 32, 63\]"),
        ("x", (5, 64), "b", TypeError, "x has dtype int8"),
        ("gate", (32, 64), "f", ValueError, r"gate has .*\[E, N, K\]"),
        ("gate", (4097, 1, 64), "f", ValueError, "at most 4096 experts"),
        ("up", (4, 31, 64), "f", ValueError, r"up has shape \[4, 31, 64\].*the shape of gate"),
        ("up", (4, 32, 64), "e", TypeError, "up has dtype float16"),
        ("down", (4, 32, 64), "f", ValueError, r"down has .*, expected \[4, 64, 32\]"),
        ("ids", (5, 2), "f", TypeError, "ids has dtype float32"),
        ("ids", (4, 2), "i", ValueError, r"ids has shape \[4, 2\], expected \[5, 2\]"),
        ("ids", (5,), "i", ValueError, "ids has"),
        ("ids", (5, 1025), "i", ValueError, "at most 1024 choices"),
        ("weights", (5, 3), "f", ValueError, "weights has shape"),
        ("up_bias", (32,), "f", ValueError, r"up_bias has shape \[32\], expected \[4, 32\]"),
        ("down_bias", (4, 32), "f", ValueError, "down_bias has shape"),
        ("out", (5, 64), "e", TypeError, "out has dtype float16"),
        ("out", None, None, ValueError, "out overlaps x"),
    ],
)
def test_refusals(name, shape, dtype, error, message):
    shapes = {"x": (5, 64), "gate": (4, 32, 64), "up": (4, 32, 64), "down": (4, 64, 32)}
    given = {key: np.zeros(value, "f") for key, value in shapes.items()}
    given |= {"weights": np.zeros((5, 2), "f"), "ids": np.zeros((5, 2), "i")}
    with pytest.raises(error, match=message):
        tk.moe_experts(**given | {name: np.zeros(shape, dtype) if shape else given["x"]})
