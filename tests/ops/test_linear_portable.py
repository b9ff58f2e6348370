"""The `mma.sync` product. Hopper gets it here because TMA takes no rows that run backwards."""

import re

import numpy as np
import pytest
from factors import PORTABLE, each_of
from harness import ACTIVATIONS, assert_same_bits, full, normal, pick
from hosts import Placed, poison
from layouts import Arbitrary
from weights import from_state, random_state

import tvm_kernels as tk
from tvm_kernels import _reference

pytestmark = pytest.mark.gpu


@pytest.fixture
def host(get_host):
    return get_host("cupy-cuda")


def backwards(host, array, alignment):
    """In rows that are aligned to so many bytes and no more, with NaN between them."""
    padding = (alignment - array.shape[1] * array.itemsize) % 32 // array.itemsize
    return Placed(host, array, Arbitrary([0, 1], [-1, 1], padding, 0)).array


def place(host, weight, kind, alignment):
    if kind == "transposed":
        return backwards(host, weight.T, alignment).T
    if kind == "plain":
        return backwards(host, weight, max(alignment, weight.itemsize))
    return weight._of(backwards(host, weight._parts[0], alignment), *host.put(weight)._parts[1:])


def cut(host, weight, placed, rows):
    """Scales are cut on the host, as initcheck would not see what CuPy's kernels write."""
    if isinstance(weight, np.ndarray):
        return placed[rows]
    return weight._of(placed._parts[0][rows], *host.put(weight[rows])._parts[1:])


def run(host, op, placed, plain, **options):
    """Checks the result, and returns it with the kernels' names."""
    expected = getattr(_reference, op.__name__)(*plain, **options)
    out = Placed(host, poison(expected.value.shape, np.dtype(expected.dtype)), "padded")
    options = {name: host.put(value) for name, value in options.items()}
    y = host.get(op(*placed, **options, out=out.array))
    _reference.check(y, expected)
    out.assert_unchanged(but_for_the_array=True)
    ran = re.findall(r"cuda sm_\d+ (.*?), grid", tk.explain(op, *placed, **options))
    return y, [name for name in ran if name.startswith(("portable", "join"))]


def linear(host, x, weight, placed, bias=None, **options):
    arrays = host.put(x), placed, host.put(bias)
    return run(host, tk.linear, arrays, (x, weight, bias), out_dtype="float32", **options)


@each_of(PORTABLE)
def test_each_tile_gives_a_row_the_same_bits(host, factors, rng):
    dtype, _, kind, name = factors
    x, weight, options = factors.draw(rng, 64, 203, 1352)
    placed, bias = place(host, weight, kind, 16), normal(rng, 203, "bfloat16")
    whole = None
    for tokens, tile in ((64, 64), (19, 32), (11, 16), (3, 8 if name.endswith("4") else 16)):
        own = {key: value[:tokens] for key, value in options.items()}
        y, ran = linear(host, x[:tokens], weight, placed, bias, **own)
        assert ran == [f"portable<{dtype}, {name}, 128x{tile}>", "join"]
        whole = y if whole is None else whole
        assert_same_bits(y, whole[:tokens])


@each_of(f for f in PORTABLE if f.name in ("plain", "transposed", "int8") and f.dtype != "float32")
def test_the_largest_tile(host, factors, rng):
    multiprocessors = host.cupy.cuda.Device().attributes["MultiProcessorCount"]
    x, weight, options = factors.draw(rng, 128 * (multiprocessors // 2) - 5, 499, 328)
    _, ran = linear(host, x, weight, place(host, weight, factors.kind, 16), **options)
    assert ran == [f"portable<{factors.dtype}, {factors.name}, 256x128>"]


@each_of(PORTABLE)
def test_any_size_and_alignment(host, factors, rng):
    for alignment in (16, 4, 2):
        tokens, outputs = pick(rng, 1, 9, 40, 150), int(rng.integers(2, 150))
        inputs = int(rng.integers(129, pick(rng, 400, 2200)))
        x, both, options = factors.draw(rng, tokens, 2 * outputs, inputs)
        placed = place(host, both, factors.kind, alignment)
        assert linear(host, x, both, placed, **options)[1]
        options |= {"activation": pick(rng, "silu", "gpt_oss"), "out_dtype": "float16"}
        for cuts in (np.s_[:outputs, outputs:], np.s_[::2, 1::2]):
            arrays = host.put(x), *(cut(host, both, placed, rows) for rows in cuts)
            _, ran = run(host, tk.gated_linear, arrays, (x, *(both[c] for c in cuts)), **options)
            assert f", {factors.name}, " in ran[0]


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["int8", "float8"])
def test_every_8_bit_code_is_exact(host, dtype, kind, rng):
    state = random_state(rng, kind, (256, 2))
    state["codes"][:, 0], state["codes"][:, 1], state["scales"][:] = np.arange(256), 0, 1
    weight, x = from_state(state), full((1, 2), 1, dtype)
    y, _ = linear(host, x, weight, place(host, weight, kind, 16))
    np.testing.assert_array_equal(y[0], weight.dequantize()[:, 0])


def test_integer_sums_do_not_wrap(host):
    x = np.full((2, 140_000), -128, np.int8)
    y, _ = linear(host, x, x, place(host, x, "plain", 16), x_scale=1.0)
    assert (y == 140_000 * 2**14).all()
