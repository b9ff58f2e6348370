import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from harness import ACTIVATIONS, call, full, normal, verify
from weights import FLOAT8, dequantized, random_codes, state_on

import tvm_kernels as tk
from tvm_kernels._dtypes import numpy_dtype

equal = np.testing.assert_array_equal


def written_layers():
    for path in sorted((Path(__file__).parents[1] / "checkpoints").glob("*.npz")):
        with np.load(path) as file:
            for i, layer in enumerate(json.loads(str(file["layers"]))):
                dtypes = layer["dtypes"].items()
                tensors = {name: file[f"{i} {name}"].view(numpy_dtype(d)) for name, d in dtypes}
                yield f"{path.stem} {i}", (tensors, layer)


WRITTEN = dict(written_layers())


def digest(values):
    return hashlib.sha256(np.ascontiguousarray(values + 0)).hexdigest()


def test_layers_that_their_own_libraries_wrote(native_host):
    assert len(WRITTEN) == 28
    for name, (tensors, layer) in WRITTEN.items():
        weight = tk.load_weight(state_on(native_host, tensors), layer["config"])
        assert list(weight.shape) == layer["shape"], name
        assert digest(dequantized(native_host, weight)) == layer["digest"], name


def test_lists_of_experts(native_host):
    for name, (tensors, layer) in [*WRITTEN.items()][:: 1 if native_host.is_mutable else 5]:
        if len(layer["shape"]) == 2:
            weight = tk.load_weight([state_on(native_host, tensors)] * 2, layer["config"])
            assert [*map(digest, dequantized(native_host, weight))] == [layer["digest"]] * 2, name


def words(nibbles, axis, order=range(8)):
    """Eight to an int32, along an axis."""
    last = np.moveaxis(nibbles, axis, -1).astype(np.uint32)
    last = np.pad(last, [(0, 0), (0, -last.shape[-1] % 8)]).reshape(len(last), -1, 8)
    packed = sum(last[..., column] << np.uint32(4 * i) for i, column in enumerate(order))
    return np.ascontiguousarray(np.moveaxis(packed.view(np.int32), -1, axis))


def gptq(codes, zeros, scales, g_idx, **config):
    """Of `[K, N]` codes. Also the values, as `[N, K]`."""
    stored = (zeros - (config.get("checkpoint_format") != "gptq_v2")) % 16
    tensors = {"qweight": words(codes, 0), "qzeros": words(stored, 1), "scales": scales}
    values = ((codes - zeros[g_idx]) * scales[g_idx].astype("f")).T
    config = {"quant_method": "gptq", "bits": 4} | config
    return tensors | {"g_idx": g_idx.astype(np.int32)}, config, values


def random_gptq(rng, outputs, inputs, size, g_idx=None, is_symmetric=False):
    shape = (-(-inputs // size), outputs)
    zeros = np.full(shape, 8) if is_symmetric else rng.integers(0, 16, shape)
    codes, scales = rng.integers(0, 16, (inputs, outputs)), normal(rng, shape, "float16")
    groups = np.arange(inputs) // size if g_idx is None else g_idx
    return gptq(codes, zeros, scales, groups, group_size=size, desc_act=g_idx is not None)


@pytest.mark.parametrize("size", [8, 16, 48, 96, 128, 256, 1024])
@pytest.mark.parametrize("groups", ["in order", "scattered", "uneven"])
def test_any_groups(backend, size, groups, rng):
    inputs = 601
    g_idx = {
        "scattered": rng.permutation(inputs) // size,
        "uneven": (rng.random(inputs) ** 3 * (inputs // size)).astype(int),
    }.get(groups)
    tensors, config, values = random_gptq(rng, 21, inputs, size, g_idx)
    weight = tk.load_weight(state_on(backend, tensors), config)
    equal(dequantized(backend, weight), values)
    verify(backend, tk.linear, normal(rng, (3, inputs), "bfloat16"), weight._map(backend.get))


def test_experts_differ_in_order_and_zeros(native_host, rng):
    orders = [None, rng.permutation(256) // 64, rng.integers(0, 3, 256)]
    experts = [random_gptq(rng, 16, 256, 64, g_idx, g_idx is None) for g_idx in orders]
    weight = tk.load_weight([state_on(native_host, e[0]) for e in experts], experts[1][1])
    equal(dequantized(native_host, weight), [e[2] for e in experts])
    equal(dequantized(native_host, weight[2]), experts[2][2])


@pytest.mark.parametrize("size", [32, 128, 1024])
@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("is_scattered", [False, True])
def test_takes_little_more_than_the_file(size, is_symmetric, is_scattered, rng):
    g_idx = rng.permutation(2048) // size if is_scattered else None
    tensors, config, _ = random_gptq(rng, 128, 2048, size, g_idx, is_symmetric)
    assert tk.load_weight(tensors, config).nbytes <= 1.05 * sum(a.nbytes for a in tensors.values())


def test_views_of_a_file_are_read_and_not_kept(backend):
    for name, (tensors, layer) in WRITTEN.items():
        placed = {key: backend.put(array, "stepped") for key, array in tensors.items()}
        weight = tk.load_weight(placed, layer["config"])
        for array in placed.values():
            array[...] = 1
        assert digest(dequantized(backend, weight)) == layer["digest"], name


@pytest.mark.parametrize("size", [16, 32, 96])
def test_a_rank_without_experts(size):
    groups = -(-192 // size)
    shapes = {"qweight": (0, 24, 8), "qzeros": (0, groups, 1)}
    tensors = {name: np.zeros(shape, "i4") for name, shape in shapes.items()}
    tensors["scales"] = np.ones((0, groups, 8), "e")
    weight = tk.load_weight(tensors, {"quant_method": "gptq", "group_size": size})
    assert weight.dequantize().shape == (0, 8, 192)


def test_partial_blocks_of_fp8(backend, rng):
    codes, scales = random_codes(rng, (130, 260), FLOAT8), normal(rng, (2, 3), "float32")
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    wide = np.kron(scales, np.ones((128, 128), "f"))[:130, :260]
    for stored, each in ((scales, wide), (np.array(0.5, "f"), 0.5)):
        tensors = {"weight": codes, "weight_scale_inv": stored, "activation_scale": scales}
        weight = tk.load_weight(state_on(backend, tensors), config)
        equal(dequantized(backend, weight), codes.astype("f") * each)


def test_e8m0_at_its_ends(backend):
    tensors = {
        "blocks": np.full((4, 1, 16), 0x22, np.uint8),
        "scales": np.array([[0], [127], [134], [255]], np.uint8),
    }
    weight = tk.load_weight(state_on(backend, tensors), {"quant_method": "mxfp4"})
    expected = np.array([2.0**-127, 1, 128, np.nan], np.float32)
    equal(dequantized(backend, weight)[:, 5], expected)
    for dtype in ACTIVATIONS:
        x = np.eye(1, 32, 7).astype(numpy_dtype(dtype))
        equal(backend.get(tk.linear(backend.put(x), weight, out_dtype="float32"))[0], expected)


def test_scattered_groups(backend):
    scales = np.array([[1] * 16, [8] * 16], np.float16)
    tensors, config, _ = gptq(
        np.full((256, 16), 9),
        np.full((2, 16), 8),
        scales,
        np.arange(256) % 2,
        group_size=128,
        desc_act=True,
    )
    x = (1 - np.arange(256) % 2).astype(numpy_dtype("bfloat16"))
    equal(call(backend, tk.linear, x, tk.load_weight(tensors, config)).astype("f"), [128] * 16)


@pytest.mark.parametrize(("format", "word"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_the_zero_is_not_off_by_one(backend, format, word):
    tensors = {
        "qweight": np.full((16, 8), 0x88888888, np.uint32).view(np.int32),
        "qzeros": np.full((1, 1), word, np.uint32).view(np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": format}
    y = call(backend, tk.linear, full(128, 1, "float16"), tk.load_weight(tensors, config))
    equal(y, [0] * 8)
    if format == "gptq_v2":
        with pytest.warns(UserWarning, match='look like those of checkpoint_format "gptq_v2"'):
            mislabelled = tk.load_weight(
                tensors, config | {"checkpoint_format": "gptq", "sym": True}
            )
        assert (mislabelled.dequantize() == -1).all()


def changed(name, config=None, scheme=None, **tensors):
    """None takes a tensor or a key away."""
    own, layer = WRITTEN[name]
    whole = json.loads(json.dumps(layer["config"])) | (config or {})
    if scheme:
        whole["config_groups"]["group_0"]["weights"] |= scheme
    return [{k: v for k, v in d.items() if v is not None} for d in (own | tensors, whole)]


AWQ, GPTQ, ORDERED, GPTQ8 = "autoawq-0.2.7.post3 1", *(f"auto_gptq-0.7.1 {i}" for i in (0, 2, 5))
W4, W4_ZEROS, W8, INT8, BLOCKS = (f"compressed_tensors-0.21.0 {i}" for i in (0, 1, 3, 4, 7))
W4_ORDERED, FP8, MXFP4 = (
    "compressed_tensors-0.11.0 0",
    *(f"transformers-5.27.1 {i}" for i in (0, 3)),
)


def groups_of(*names):
    groups = (WRITTEN[name][1]["config"] for name in names)
    own = [c["config_groups"]["group_0"] | {"format": c["format"]} for c in groups]
    return {"format": "mixed-precision", "config_groups": dict(enumerate(own))}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (AWQ, {"config": {"version": "GEMM", "unknown": 1}, "bias": np.ones(3)}),
        (AWQ, {"config": dict.fromkeys(("quant_method", "bits", "group_size", "version"))}),
        (GPTQ, {"config": dict.fromkeys(("quant_method", "checkpoint_format")), "g_idx": None}),
        (ORDERED, {"config": {"desc_act": None}}),
        (GPTQ8, {"config": {"group_size": None}}),
        (FP8, {"config": {"weight_block_size": None, "activation_scheme": None}}),
        (W4, {"scheme": {"strategy": None, "symmetric": None, "actorder": "static"}}),
        (W4, {"weight_zero_point": np.zeros((20, 2), "i1"), "weight_g_idx": np.full(256, -1)}),
        (W4_ORDERED, {"scheme": {"actorder": "dynamic"}}),
        (W4, {"config": groups_of(BLOCKS, W8, W4_ZEROS, W4)}),
        (INT8, {"config": groups_of(W4, BLOCKS, INT8), "input_scale": np.ones(1, "f")}),
    ],
)
def test_configs_as_writers_saved_them(name, changes):
    assert (
        digest(tk.load_weight(*changed(name, **changes)).dequantize()) == WRITTEN[name][1]["digest"]
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (AWQ, {"config": {"version": "gemv"}}, "GEMV"),
        (AWQ, {"config": {"quant_method": "gguf"}}, "GGUF"),
        (AWQ, {"config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        (AWQ, {"config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        (W4, {"config": {"format": "nvfp4-pack-quantized"}}, "NVFP4"),
        (GPTQ, {"config": {"bits": 2}}, "2-bit GPTQ"),
        (GPTQ, {"config": {"bits": "4"}}, "bits is '4', expected an integer"),
        (W4, {"scheme": {"strategy": None, "group_size": [128]}}, r"group_size is \[128\]"),
        (GPTQ, {"config": {"bits": 3}}, "3-bit GPTQ"),
        (GPTQ, {"config": {"bits": 8}}, "8-bit GPTQ with groups"),
        (GPTQ, {"config": {"checkpoint_format": "marlin"}}, "marlin"),
        (GPTQ8, {"qzeros": np.zeros((1, 8), "i4")}, "8-bit GPTQ with zero points"),
        (W8, {"scheme": {"strategy": "group", "group_size": 50}}, "8-bit int weight with groups"),
        (INT8, {"scheme": {"symmetric": False}}, "8-bit int weight with zero points"),
        (INT8, {"input_zero_point": np.zeros(1, "i1")}, "input_zero_point"),
        (W4, {"scheme": {"num_bits": 3}}, "3-bit int"),
        (FP8, {"config": {"fmt": "e5m2"}}, "e5m2"),
        (FP8, {"config": {"weight_block_size": [64, 64]}}, r"weight_block_size of \[64, 64\]"),
        (BLOCKS, {"scheme": {"block_structure": [1, 128]}}, "block_structure"),
        (AWQ, {"config": {"group_size": 64}}, r"scales has shape \[2, 32\], .* group_size 64"),
        (AWQ, {"config": {"group_size": 0}}, "group_size is 0"),
        (AWQ, {"qzeros": None}, "qzeros is missing among qweight, .* for AWQ"),
        (AWQ, {"qweight": np.zeros(4, "i4")}, r"qweight has shape \[4\]"),
        (GPTQ, {"config": {"quant_method": "awq"}}, "scales has shape .* for AWQ"),
        (GPTQ, {"g_idx": np.full(288, 3)}, "g_idx holds 3, expected 0 to 2 .* group_size 128"),
        (GPTQ, {"g_idx": np.zeros(100, "i4")}, r"g_idx has shape \[100\], expected \[288\]"),
        (ORDERED, {"config": {"desc_act": False}}, "g_idx scatters .* desc_act False"),
        (ORDERED, {"g_idx": None}, "g_idx is missing .* desc_act True"),
        (W4, {"scheme": {"symmetric": False}}, "weight_zero_point is missing .* symmetric False"),
        (W4_ZEROS, {"scheme": {"symmetric": True}}, "weight_zero_point is there.* symmetric True"),
        (W4_ORDERED, {"scheme": {"actorder": "weight"}}, "weight_g_idx scatters .* weight"),
        (W4, {"weight_shape": np.array([20, 128])}, "weight_packed has shape .* weight_shape"),
        (BLOCKS, {"scheme": {"strategy": "channel"}}, 'weight_scale has shape .* "channel"'),
        (FP8, {"weight_scale_inv": np.ones((2, 1), "f")}, r"weight_scale_inv .* \[128, 128\]"),
        (MXFP4, {"scales": np.zeros((2, 10, 4), "u1")}, "scales has shape .* for mxfp4"),
    ],
)
def test_refusals(name, changes, message):
    with pytest.raises(ValueError, match=f"load_weight: .*{message}"):
        tk.load_weight(*changed(name, **changes))


def test_arguments_of_the_wrong_kind():
    tensors, config = changed(FP8)
    dense = {"weight": np.ones((256, 256), np.float16)}
    half = {"weight": tensors["weight"][:128], "weight_scale_inv": tensors["weight_scale_inv"][:1]}
    for arguments, error, message in [
        ((tensors, "fp8"), TypeError, "quantization_config is of type str"),
        ((tensors, {}), ValueError, "quant_method is None"),
        ((tensors, {"quantization_config": config}), ValueError, "Pass the entry"),
        ((dict.fromkeys(range(500)), config), ValueError, "among 0, .*, 7 and 492 more, and is"),
        ((tensors["weight"], config), TypeError, "tensors is of type ndarray"),
        (([], config), ValueError, "tensors is an empty list"),
        (([tensors, 3], config), TypeError, r"tensors\[1\] is of type int"),
        (([tensors, dense], config), TypeError, "weight of expert 1 has dtype float16, .* for fp8"),
        (([tensors, half], config), ValueError, r"expert 1 is float8_e4m3fn \[128, 256\]"),
        (({"weight": [1]}, config), TypeError, "weight is of type list"),
    ]:
        with pytest.raises(error, match=f"load_weight: .*{message}"):
            tk.load_weight(*arguments)
