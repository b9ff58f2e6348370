"""Each tile of the Hopper product, for each format."""

import re

import numpy as np
import pytest
from factors import HOPPER, each_of
from harness import (
    ACTIVATIONS,
    assert_same_bits,
    call,
    explain,
    full,
    has_wgmma,
    normal,
    pick,
    verify,
)
from weights import from_state, random_state

import tvm_kernels as tk

pytestmark = pytest.mark.gpu


@pytest.fixture
def host(get_host):
    host = get_host("torch-cuda")
    if not has_wgmma():
        pytest.skip("this GPU or build has no wgmma")
    return host


def multiprocessors(host):
    return host.torch.cuda.get_device_properties(0).multi_processor_count


def draw(rng, factors, *sizes):
    """Float32 scales would send int4 to the portable kernel."""
    return factors.draw(rng, *sizes, scale_dtype=pick(rng, "float16", "bfloat16"))


def run(host, factors, op, *args, **options):
    """Checks the result. Returns it with the tile, and the blocks of a cluster."""
    y = verify(host, op, *args, **options)
    ran = explain(host, op, *args, **options)
    kernel, tile = re.search(r"wgmma<(.*), (\d+x\d+)>", ran).groups()
    assert kernel == f"{factors.dtype} by {factors.name}"
    return y, tile, int(cluster[1]) if (cluster := re.search(r"cluster (\d)", ran)) else 1


@each_of(HOPPER)
@pytest.mark.parametrize(
    ("share", "inputs", "is_split"), [(2, 2192, True), (38, 1040, True), (133, 272, False)]
)
def test_each_narrow_tile_gives_a_row_the_same_bits(host, factors, share, inputs, is_split, rng):
    """The first fits one slab, and the last gives some blocks two works."""
    outputs = share * multiprocessors(host) - 15
    x, weight, options = draw(rng, factors, 64, outputs, inputs)
    bias, whole = pick(rng, None, normal(rng, outputs, pick(rng, *ACTIVATIONS))), None
    least = 16 if factors.name.startswith("plain") else 8
    for first, tokens, tile in ((0, 64, 64), (7, 19, 32), (50, 11, 16), (1, 3, least)):
        rows = np.s_[first : first + tokens]
        own = {key: value[rows] for key, value in options.items()} | {"out_dtype": "float32"}
        y, ran, cluster = run(host, factors, tk.linear, x[rows], weight, bias, **own)
        assert (ran, cluster > 1) == (f"128x{tile}", is_split)
        whole = y if whole is None else whole
        assert_same_bits(y, whole[rows])


@each_of(HOPPER)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "tile", "is_split"),
    [
        (100, 256, 2192, "128x64", True),
        (300, 5891, 272, "128x64", False),
        (300, 256, 8208, "128x128", True),
        (67, 2304, 14000, "128x128", True),
        (200, 2304, 1040, "128x128", False),
        (200, 8400, 400, "128x128", False),
        (1000, 4003, 272, "128x128", False),
        (30000, 14, 1040, "128x128", False),
    ],
)
def test_narrow_tiles_of_many_tokens(host, factors, tokens, outputs, inputs, tile, is_split, rng):
    """Each tile, folded and not. The last two take several rounds, of an odd number of steps.

    Tiles of tokens can overlap, so all must give a row one result.
    """
    outputs = outputs * multiprocessors(host) // 132
    x, weight, options = draw(rng, factors, tokens, outputs, inputs)
    halves = weight[: outputs // 2], weight[outputs // 2 : outputs // 2 * 2]
    options["out_dtype"] = pick(rng, "bfloat16", "float32")
    for op, weights in ((tk.linear, [weight]), (tk.gated_linear, halves)):
        y, ran, cluster = run(host, factors, op, x, *weights, **options)
        assert (ran, cluster > 1) == (tile, is_split)
        order = rng.permutation(tokens)
        scale = {"x_scale": options["x_scale"][order]} if "x_scale" in options else {}
        assert_same_bits(call(host, op, x[order], *weights, **options | scale), y[order])


@each_of(f for f in HOPPER if f.name.startswith("plain") or "groups" not in f.name)
@pytest.mark.parametrize(("tokens", "blocks_a_tile", "cluster"), [(1200, 5, 2), (300, 3, 1)])
def test_wide_tiles(host, factors, tokens, blocks_a_tile, cluster, rng):
    outputs = multiprocessors(host) // blocks_a_tile * 256 - 24
    x, weight, options = draw(rng, factors, tokens, outputs, 400)
    halves = [draw(rng, factors, 1, outputs // 16 * 8, 400)[1] for _ in range(2)]
    calls = (
        (tk.linear, [weight], "bfloat16"),
        (tk.linear, [weight, normal(rng, outputs, "float16")], pick(rng, "float16", "float32")),
        (tk.gated_linear, halves, pick(rng, *ACTIVATIONS)),
    )
    for op, args, dtype in calls:
        ran = run(host, factors, op, x, *args, **options, out_dtype=dtype)
        assert ran[1:] == ("256x128", cluster)


@each_of(f for f in HOPPER if f.name == "plain")
@pytest.mark.parametrize("rows", [192, 224])
def test_lower_wide_tiles_fill_one_round(host, factors, rows, rng):
    outputs = multiprocessors(host) // 2 * rows - 48
    x, weight, options = draw(rng, factors, 200, outputs, 400)
    halves = weight[: outputs // 2], weight[outputs // 2 :]
    for op, args in (
        (tk.linear, [weight, normal(rng, outputs, "float16")]),
        (tk.gated_linear, halves),
    ):
        assert f"256x128>, {rows} rows a tile" in explain(host, op, x, *args, **options)
        for dtype in ("bfloat16", "float32"):
            verify(host, op, x, *args, **options, out_dtype=dtype)


def test_mxfp4_scales_on_both_sides_of_one_give_the_same_bits(host, rng):
    """A warp with few tokens takes a shorter way where all its scales are at most 1."""
    state = random_state(rng, "mxfp4", (256, 1024))
    is_large = rng.random(state["scales"].shape) < 0.01
    state["scales"][is_large] = rng.integers(128, 140, is_large.sum())
    x, weight = normal(rng, (64, 1024), "bfloat16"), from_state(state)
    whole = verify(host, tk.linear, x, weight, out_dtype="float32")
    for tokens in (3, 16):
        y = verify(host, tk.linear, x[:tokens], weight, out_dtype="float32")
        assert_same_bits(y, whole[:tokens])


@pytest.mark.parametrize("stride", [0, 8])
def test_rows_of_weights_that_overlap(host, stride, rng):
    x, memory = normal(rng, (5, 256), "bfloat16"), normal(rng, 2048, "bfloat16")
    args = host.put(x), host.put(memory).as_strided((40, 256), (stride, 1))
    assert "wgmma" in tk.explain(tk.linear, *args)
    weight = np.lib.stride_tricks.as_strided(memory, (40, 256), (2 * stride, 2))
    expected = x.astype(np.float64) @ weight.astype(np.float64).T
    y = host.get(tk.linear(*args, out_dtype="float32"))
    np.testing.assert_allclose(y, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["int8", "float8"])
def test_every_8_bit_code_is_exact(host, dtype, kind, rng):
    state = random_state(rng, kind, (256, 16))
    state["codes"][:], state["scales"][:] = 0, 1
    state["codes"][:, 5] = np.arange(256)
    weight, x = from_state(state), host.put(full((1, 16), 1, dtype))
    assert "wgmma" in tk.explain(tk.linear, x, host.put(weight))
    y = host.get(tk.linear(x, host.put(weight), out_dtype="float32"))
    np.testing.assert_array_equal(y[0], weight.dequantize()[:, 5])


def test_integer_sums_do_not_wrap(host):
    x = np.full((2, 140_000), -128, np.int8)
    assert "wgmma" in explain(host, tk.linear, x, x, x_scale=1.0)
    y = verify(host, tk.linear, x, x, x_scale=1.0, out_dtype="float32")
    assert (y == 140_000 * 2**14).all()
