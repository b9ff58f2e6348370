"""Making, cutting and saving a QuantizedWeight."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, full, normal, pick
from weights import (
    FLOAT8,
    KINDS,
    dequantized,
    from_state,
    random_state,
    random_weight,
    state_on,
    values_in,
)

import tvm_kernels as tk
from tvm_kernels._dtypes import numpy_dtype
from tvm_kernels._reference.linear import values_of

FORMATS = [
    *((FLOAT8, size) for size in (None, 128)),
    ("int8", None),
    *(("int4", size) for size in (None, 32, 64, -1)),
    ("mxfp4", None),
]
every_format = pytest.mark.parametrize(("format", "group_size"), FORMATS)
every_kind = pytest.mark.parametrize("kind", KINDS)
equal = np.testing.assert_array_equal


def state_from(host, weight):
    return {n: host.get(v) if hasattr(v, "shape") else v for n, v in weight.__getstate__().items()}


def per_group(values, reduce, height, width):
    """Of each value's group, with 0 among them."""
    *experts, outputs, inputs = values.shape
    padded = np.pad(
        values, [(0, 0)] * len(experts) + [(0, -outputs % height), (0, -inputs % width)]
    )
    tiles = padded.reshape(*experts, padded.shape[-2] // height, height, -1, width)
    found = reduce(tiles, (-3, -1), initial=0)
    return found.repeat(height, -2).repeat(width, -1)[..., :outputs, :inputs]


def assert_rounds_to_nearest(weight, got, format, group_size):
    w = weight.astype(np.float32)
    size = group_size or {"int4": 128, "mxfp4": 32}.get(format, -1)
    tile = (128 if (format, size) == (FLOAT8, 128) else 1, w.shape[-1] if size == -1 else size)
    high, low = per_group(w, np.max, *tile), per_group(w, np.min, *tile)
    largest = np.maximum(high, -low)
    if format == "int4":
        # The step is rounded up to 16 bits.
        step = (high.astype("d") - low) / 15 * (1 + 2.0**-7) + 2.0**-24 * (
            weight.dtype == "float16"
        )
        assert (np.abs(got.astype("d") - w) <= 0.50001 * step).all()
        assert (got[w == 0] == 0).all()
    elif format == "mxfp4":
        scale = np.ldexp(1.0, (np.frexp(largest)[1] - 3).clip(-127))
        codes = (w / scale).clip(-6, 6).astype(numpy_dtype("float4_e2m1fn"))
        equal(got, codes.astype("d") * scale)
    else:
        scale = np.maximum(largest / np.float32(448 if format == FLOAT8 else 127), 2.0**-126)
        codes = (w / scale).astype(numpy_dtype(FLOAT8)) if format == FLOAT8 else np.rint(w / scale)
        equal(got, codes.astype(np.float32) * scale)


@every_format
def test_rounds_to_nearest(backend, format, group_size, rng):
    for shape in [(1, 1), (5, 33), (130, 300), (3, 17, 160)]:
        dtype, layout = pick(rng, *ACTIVATIONS), pick(rng, *backend.layouts)
        values = normal(rng, shape, dtype, mean=pick(rng, 0, 0, 3))
        values[rng.random(shape) < 0.1] = 0
        weight = tk.quantize_weight(backend.put(values, layout), format, group_size=group_size)
        assert (weight.shape, weight.format) == (shape, format)
        assert_rounds_to_nearest(values, dequantized(backend, weight), format, group_size)


@every_format
@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 1e-6), ("float16", 1e4), ("bfloat16", 1e-30), ("float32", 4e37)]
)
def test_extreme_sizes(backend, format, group_size, dtype, size, rng):
    values = normal(rng, (4, 128), dtype, size)
    values[1] = 0
    weight = tk.quantize_weight(backend.put(values), format, group_size=group_size)
    assert_rounds_to_nearest(values, dequantized(backend, weight), format, group_size)


@every_format
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_group(backend, format, group_size, bad, rng):
    values = normal(rng, (256, 64), "float32")
    values[200, 3] = bad
    got = dequantized(
        backend, tk.quantize_weight(backend.put(values), format, group_size=group_size)
    )
    assert np.isnan(got[200, :32]).all() and np.isfinite(got[:128]).all()


def test_the_rule_of_the_mx_exponent(backend):
    values = np.zeros((4, 32), np.float32)
    values[:, :2] = [(2.7, 0.25), (5.5, 0.5), (1.2, 0.125), (3.999, 0.25)]
    got = dequantized(backend, tk.quantize_weight(backend.put(values), "mxfp4"))
    equal(got[:, :2], [(3, 0.25), (6, 0.5), (1, 0.125), (3, 0.25)])


@every_format
def test_every_framework_gives_the_same_weight(host, format, group_size, rng):
    values = normal(rng, (2, 20, 72), "bfloat16")
    own, in_numpy = (
        tk.quantize_weight(w, format, group_size=group_size) for w in (host.put(values), values)
    )
    for dtype in ACTIVATIONS:
        result = own.dequantize(dtype)
        assert isinstance(result, host.array_type)
        assert_same_bits(host.get(result), in_numpy.dequantize().astype(numpy_dtype(dtype)))


@every_format
@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (0, 3, 8)])
def test_empty_weights(backend, format, group_size, shape):
    weight = tk.quantize_weight(
        backend.put(full(shape, 1, "float16")), format, group_size=group_size
    )
    for each in (weight, copy.deepcopy(weight), weight[..., ::2, :]):
        assert dequantized(backend, each).shape == each.shape
    assert weight.shape == shape


@every_format
def test_sizes_are_close_to_a_checkpoints(format, group_size):
    weight = tk.quantize_weight(full((256, 1024), 1, "float16"), format, group_size=group_size)
    size = {None: 128, -1: 1024}.get(group_size, group_size)
    bits = {"int4": 4 + 20 / size, "mxfp4": 4.25}.get(format, 8)
    assert 1 <= weight.nbytes / (256 * 1024 * bits / 8) <= 1.05


@every_kind
def test_a_state_comes_back_as_it_was(backend, kind, rng):
    for shape in [(3, 45), (300, 290), (2, 129, 64)]:
        state = random_state(rng, kind, shape)
        weight = from_state(state_on(backend, state))
        equal(dequantized(backend, weight), values_in(state))
        equal(values_of(weight._map(backend.get)).astype("f"), values_in(state))
        again = state_from(backend, weight)
        equal(values_in(again), values_in(state))
        assert again.keys() == state.keys()
        assert_same_bits(again["scales"], state["scales"])


@every_kind
def test_cuts(native_host, kind, rng):
    state = random_state(rng, kind, (3, 272, 320))
    weight, values = from_state(state_on(native_host, state)), values_in(state)
    s = np.s_
    cuts = [s[..., :136, :], s[..., 136:, :], s[:, 1::2], s[1, 128:256], s[-1], s[1:, 16:19]]
    cuts += [s[::-2, 200:7:-3], s[0, 9:9]]
    if "ordered" not in kind:
        cuts += [s[..., 128:301], s[2, 5:, 256:]] + [s[..., 96:]] * (KINDS[kind] != (FLOAT8, 128))
    for index in cuts if isinstance(native_host.put(values), np.ndarray) else cuts[1::3]:
        assert weight[index].shape == values[index].shape
        equal(dequantized(native_host, weight[index]), values[index])


def test_a_cut_of_rows_shares_the_codes(rng):
    weight = random_weight(rng, "int4 128", (64, 256))
    assert np.shares_memory(weight[1::2]._parts[0], weight._parts[0])


@pytest.mark.parametrize(
    ("kind", "index", "error", "message"),
    [
        ("int8", np.s_[0, 3], TypeError, "index of its outputs is 3, expected a slice"),
        ("int8", np.s_[[0]], TypeError, r"index of its experts is \[0\]"),
        ("int8", np.arange(2), TypeError, r"index of its experts is array\(\[0, 1\]\)"),
        ("int8", np.s_[:, : 8 / 2], TypeError, r"an index is slice\(None, 4.0, None\)"),
        ("int8", np.s_[::0], ValueError, "an index is slice.* cannot be zero"),
        ("int8", 2, IndexError, "2 experts, and no expert 2"),
        ("int8", np.s_[:, :, :, :], IndexError, "expected one of 3 axes"),
        ("int4 32", np.s_[..., 8:], ValueError, "from a multiple of 32"),
        ("int4 32", np.s_[..., ::2], ValueError, "a step of 1"),
        ("float8 blocks", np.s_[..., 32:], ValueError, "from a multiple of 128"),
        ("int4 ordered", np.s_[..., 64:], ValueError, "activation order"),
    ],
)
def test_bad_cuts(kind, index, error, message, rng):
    with pytest.raises(error, match=message):
        random_weight(rng, kind, (2, 8, 256))[index]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.ones(8, "f")}, ValueError, r"weight has shape \[8\], expected \[N, K\]"),
        ({"weight": np.ones((2, 8))}, TypeError, "weight has dtype float64"),
        ({"weight": np.broadcast_to(np.float32(1), (9, 2**31))}, ValueError, "weight .* K below"),
        ({"weight": [[1.0]]}, TypeError, "weight is of type list"),
        ({"format": "int3"}, ValueError, 'format is "int3", expected "float8_e4m3fn" or'),
        ({"format": None}, TypeError, "format is None"),
        ({"group_size": 48}, ValueError, "group_size is 48, expected None, -1, 32, 64 or 128"),
        ({"group_size": 0}, ValueError, "group_size is 0"),
        ({"group_size": 32.0}, TypeError, "group_size is 32.0"),
        ({"format": "int8", "group_size": 128}, ValueError, "group_size is 128, .* for int8"),
        ({"format": FLOAT8, "group_size": 64}, ValueError, "group_size is 64"),
        ({"format": "mxfp4", "group_size": -1}, ValueError, "group_size is -1"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"quantize_weight: {message}"):
        tk.quantize_weight(**{"weight": np.ones((2, 8), "f"), "format": "int4"} | change)


@pytest.mark.parametrize("kind", ["float8 blocks", "int4 ordered", "mxfp4"])
def test_pickles_keep_their_framework(native_host, kind, rng):
    weight = native_host.put(random_weight(rng, kind, (130, 100)))
    again = pickle.loads(pickle.dumps(weight))
    assert isinstance(again.dequantize(), native_host.array_type)
    equal(dequantized(native_host, again), dequantized(native_host, weight))


def test_the_first_stored_format_still_loads():
    """The file is never written again. It has a weight of each kind, and its values."""
    saved = pickle.loads((Path(__file__).parents[1] / "checkpoints/version-1.pickle").read_bytes())
    assert len(saved) == 11
    for weight, values in saved.values():
        equal(weight.dequantize()[..., ::16, :], values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "saved in version 2 .* reads up to version 1"),
        ({"version": None}, "the stored version is None"),
        ({"format": "int3"}, "no format 'int3'"),
        ({"group_size": 48}, "with groups of 48"),
        ({"group_size": 32}, r"scales is .* expected .* for int4 of 64 inputs in groups of 32"),
        ({"inputs": 63}, "order does not hold each of 63 inputs once"),
        ({"inputs": -1}, "inputs is -1"),
        ({"format": "mxfp4", "group_size": 32}, "zeros or an order, which mxfp4"),
        ({"codes": np.zeros((4, 3), "u1")}, r"codes is uint8 \[4, 3\], expected"),
        ({"zeros": np.zeros((4, 1), "i1")}, "zeros is int8"),
        ({"scales": None}, "scales is of type NoneType"),
    ],
)
def test_bad_states(change, message, rng):
    with pytest.raises((ValueError, TypeError), match=f"QuantizedWeight: .*{message}"):
        from_state(random_state(rng, "int4 ordered", (4, 64)) | change)


def test_a_stored_zero_point_has_four_bits(rng):
    with pytest.raises(ValueError, match="zeros holds 16, expected 0 to 15"):
        from_state(random_state(rng, "int4 64", (4, 64)) | {"zeros": np.full((4, 1), 16, "u1")})
