"""Each tile of the Hopper product, for each format."""

import re

import numpy as np
import pytest
from factors import HOPPER, each_of
from harness import ACTIVATIONS, assert_same_bits, explain, full, has_wgmma, normal, pick, verify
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
def test_tiles_of_128_tokens(host, factors, rng):
    for tokens, outputs, inputs in ((100, 256, 2192), (200, 2304, 1040), (300, 5891, 272)):
        x, weight, options = draw(rng, factors, tokens, outputs, inputs)
        assert run(host, factors, tk.linear, x, weight, **options)[1] == "128x128"
        halves = weight[: outputs // 2], weight[outputs // 2 : outputs // 2 * 2]
        assert run(host, factors, tk.gated_linear, x, *halves, **options)[1] == "128x128"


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
