"""Every CUDA kernel that is compiled can be reached, and is right. (Each CPU test runs on every
instruction set.)"""

import itertools
import re

import numpy as np
import pytest
from harness import ACTIVATIONS, assert_same_bits, call, explain, fetch, has_wgmma, normal, verify
from hosts import Placed, poison
from paged import latent, paged, with_wide_table
from programs import python

import tvm_kernels as tk
from tvm_kernels import _hardware, _reference
from tvm_kernels._dtypes import numpy_dtype
from tvm_kernels._library import exported
from tvm_kernels._reference.sample import SAMPLES, Model

pytestmark = pytest.mark.gpu
ACCESSES = dict(zip(ACTIVATIONS, ("float16", "bfloat16", "mixed"), strict=True))


@pytest.fixture
def reach(get_host):
    """Verifies a call, and returns the kernels that it ran."""
    host = get_host("torch-cuda")

    def run(op, x, *args, x_layout="contiguous", **options):
        expected = verify(host, op, x, *args, **options)
        x = host.put(x, x_layout)
        assert_same_bits(call(host, op, x, *args, **options), expected)
        return re.findall(r"cuda sm_\d+ (.*?), grid", explain(host, op, x, *args, **options))

    return run


def reach_families(reach, rng, shape, dtype):
    """Yields each family's name, its operands' dtype if the options are usual, and its kernels."""
    x = normal(rng, shape, dtype)
    for adds, usual in itertools.product((False, True), dict.fromkeys((None, dtype, "float32"))):
        row = normal(rng, shape[-1], usual or dtype)
        rms = {"residual": x if adds else None, "return_inv_rms": not usual}
        name, *start = ("gate_add_norm_modulate", x, x, row) if adds else ("norm_modulate", x)
        modulation, bias = (*start, row, row), None if usual else row
        ran = {
            "plain": reach(tk.fused_rms_norm, x, row, **rms),
            "quantized": reach(tk.fused_rms_norm, x, row, quant="int8", **rms),
            "modulated": reach(getattr(tk, name), *modulation, bias=bias),
            "modulated+quantized": reach(
                getattr(tk, f"{name}_quantize"), *modulation, "int8", bias=bias
            ),
        }
        for family, kernels in ran.items():
            yield "add+" * adds + family, usual, kernels


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize(("least", "width"), [(1, 1024), (2, 8192), (4, 16384)])
def test_resident_norms(reach, dtype, least, width, rng):
    width //= 2 if dtype == "float32" else 1
    for family, usual, kernels in reach_families(reach, rng, (3, width), dtype):
        vectors = max(least, 2) if "modulated+" in family else least
        if usual == "float32":
            options = ", usual with float32" * (vectors > 1)
        else:
            options = ", usual" * bool(usual)
        assert kernels == [f"resident<{ACCESSES[dtype]}, {vectors} vectors, {family}{options}>"]


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize(("width", "kind"), [(81, "narrow"), (4095, "narrow"), (8201, "wide")])
def test_norms_of_odd_rows(reach, dtype, width, kind, rng):
    has_clusters = "sm_80" not in _hardware.gpus()[0][0]
    for family, usual, kernels in reach_families(reach, rng, (9, width), dtype):
        adds = family.startswith("add+")
        is_plain = family.endswith("plain") and usual == dtype != "float32"
        if is_plain and not (adds and kind == "wide" and has_clusters):
            assert kernels == [f"staged<{dtype}, {family}>"]
        elif has_clusters or width < 100:
            assert kernels == [f"streaming<{'add, ' * adds}{kind}>"]
        else:  # One block may have no room for the row and its operands.
            assert kernels[0].startswith(("streaming", "walking"))


def test_large_norms_with_rare_options_stream(reach, rng):
    x, weight = normal(rng, (9000, 1024), "bfloat16"), normal(rng, 1024, "float16")
    assert reach(tk.rms_norm, x, weight) == ["streaming<narrow>"]


@pytest.mark.parametrize(
    ("kernel", "shape", "layout", "launches"),
    [
        ("transposed", (12, 96), "transposed", (1, 1)),
        ("walking", (12, 96), "stepped", (1, 1)),
        ("split", (2, 300_001), "contiguous", (2, 4)),
    ],
)
def test_other_norms(reach, kernel, shape, layout, launches, rng):
    x = normal(rng, shape, "bfloat16")
    assert reach(tk.rms_norm, x, x_layout=layout) == [f"{kernel}<rms>"] * launches[0]
    assert reach(tk.layer_norm, x, x_layout=layout) == [f"{kernel}<modulated>"] * launches[1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_split_norms_of_aligned_rows(reach, dtype, rng):
    """So wide that a block adds its segments in two batches."""
    x = normal(rng, (1, 2**21 + 4096), dtype)
    assert reach(tk.rms_norm, x) == [f"split<rms, {dtype}>"] * 2
    assert reach(tk.fused_rms_norm, x, quant="int8") == [f"split<rms, {dtype}>"] * 3


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize("layout", ["contiguous", "misaligned", "stepped"])
def test_other_row_kernels(reach, dtype, layout, rng):
    aligned = ACCESSES[dtype] if layout == "contiguous" else "strided"
    access = f"unaligned {ACCESSES[dtype]}" if layout == "misaligned" else aligned
    x, view = normal(rng, (5, 3, 64), dtype), {"x_layout": layout}
    lse, angles = normal(rng, (5, 3), "float32"), normal(rng, (5, 16), "float32")
    assert reach(tk.residual_gate_add, x, x, x, **view) == [f"gate<{access}>"]
    for kind in ("silu", "gelu", "gelu_tanh", "gpt_oss"):
        assert reach(tk.gated_activation, x, x, activation=kind, **view) == [
            f"activation<{access}>"
        ]
    assert reach(tk.merge_attention, x, lse, x, -lse, **view) == [f"rows<{access}>"]
    for weight, normed in ((None, ""), (x[0, 0], ", normed")):
        kernels = {
            "contiguous": f"resident<{aligned}{normed}>",
            "misaligned": f"exchanging<{ACCESSES[dtype]}, usual>",
            "stepped": "walking",
        }
        assert reach(tk.rope, x, angles, angles, norm_weight=weight, **view) == [kernels[layout]]


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize(("pairs", "norm"), [(47, 0), (46, 96), (48, 96), (48, 5 * 96)])
def test_rope_by_exchange(reach, dtype, pairs, norm, rng):
    x, angles = normal(rng, (7, 5, 96), dtype), normal(rng, (7, pairs), "float32")
    weight = normal(rng, norm, dtype) if norm else None
    kernels = reach(tk.rope, x, angles, angles, norm_weight=weight)
    assert kernels == [f"exchanging<{ACCESSES[dtype]}{', usual' * (pairs == 48)}>"]


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_append_by_exchange(get_host, dtype, rng):
    host, x = get_host("torch-cuda"), normal(rng, (7, 5, 96), dtype)
    angles, cache = normal(rng, (7, 48), "float32"), normal(rng, (2, 4, 5, 96), dtype)
    arrays = (x, x, x, angles, angles, None, cache, cache, rng.permutation(8)[:7])
    verify(host, tk.rope_append_kv, *arrays, k_norm_weight=x[0, 0])
    kernel = explain(host, tk.rope_append_kv, *arrays, k_norm_weight=x[0, 0])
    assert f"exchanging<{ACCESSES[dtype]}, usual, appending>" in kernel


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_large_rope_is_by_exchange(reach, dtype, rng):
    x, angles = normal(rng, (1200, 32, 128), dtype), normal(rng, (9, 64), "float32")
    options = {"positions": rng.integers(0, 9, 1200), "norm_weight": normal(rng, 4096, dtype)}
    kernels = reach(tk.rope, x, angles, angles, **options)
    assert kernels == [f"exchanging<{ACCESSES[dtype]}, usual>"]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_timestep_kernels(reach, dtype, rng):
    t = rng.uniform(0, 255, 5000).astype(dtype)
    assert reach(tk.timestep_embedding, t, 512) == ["embedding<8, aligned>"]
    assert reach(tk.timestep_embedding, t, 515) == ["embedding<4>"]
    assert reach(tk.timestep_embedding, t[:2], 510) == ["embedding<1>"]
    assert reach(tk.timestep_embedding, t[:2], 512) == ["embedding<1>"]


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_attention_kernels(reach, stored, size, rng):
    cache = with_wide_table(paged(rng, [300, 21], 1, size, stored))
    scale = 1 / 64 if stored == "int8" else 1.0
    for rows in (8, 16)[: 1 if size == 512 else 2]:
        heads = 8 if rows == 8 else 32
        q = normal(rng, (2, heads, size), "bfloat16" if stored == "bfloat16" else "float16")
        main, merge = reach(tk.decode_attention, q, *cache, k_scale=scale)
        assert main.startswith(f"tensor_core<{stored}, {size}, {rows} rows>") and merge == "merge"
    if cache[0].itemsize == 1:
        assert (
            reach(tk.decode_attention, q.astype(np.float32), *cache, k_scale=scale)[0] == "float32"
        )


@pytest.mark.parametrize("stored", ["float16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("copies", "v_layout"),
    [("regular", "contiguous"), ("irregular", "padded"), ("unaligned", "misaligned")],
)
def test_attention_copies(get_host, stored, copies, v_layout, rng):
    host = get_host("torch-cuda")
    values = [normal(rng, (2, 8, 128), "float16"), *paged(rng, [300, 21], 2, 128, stored)]
    arrays = [host.put(v, v_layout if i == 2 else "contiguous") for i, v in enumerate(values)]
    assert f", {copies} copies" in tk.explain(tk.decode_attention, *arrays)
    out = Placed(host, poison(values[0].shape, values[0].dtype), "contiguous")
    tk.decode_attention(*arrays, out=out.array)
    _reference.check(fetch(host, out.array), _reference.decode_attention(*values))
    out.assert_unchanged(but_for_the_array=True)


@pytest.mark.parametrize("stored", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("size", [8, 56, 72, 120, 136, 504])
def test_attention_copies_of_8_bytes(reach, stored, size, rng):
    for group in (4, 32, 64):
        q, cache = (
            normal(rng, (2, 2 * group, size), "float16"),
            paged(rng, [300, 21], 2, size, stored),
        )
        assert ", 8-byte copies" in reach(tk.decode_attention, q, *cache, k_scale=1 / 64)[0]


@pytest.mark.parametrize("is_wide", [False, True])
def test_attention_teams(reach, is_wide, rng):
    """Ever larger batches get ever smaller teams. Only a narrow table saves the second launch."""
    sizes, launches = [], set()
    for batch in (1, 3, 7, 15, 31, 63, 127):
        lengths = [min(2040 // batch, 500), *rng.integers(0, 2040 // max(batch, 4), batch - 1)]
        cache = paged(rng, lengths, 8, 128)
        q = normal(rng, (batch, 24, 128), "float16")
        ran = reach(tk.decode_attention, q, *(with_wide_table(cache) if is_wide else cache))
        sizes.append(int(ran[0].rpartition("teams of ")[2]))
        launches.add(len(ran))
    assert sizes == sorted(sizes, reverse=True) and len(set(sizes)) >= 3
    assert launches == ({2} if is_wide else {1, 2})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "sizes", [(64, 64), (128, 128), (192, 128), (256, 256), (512, 256)], ids=str
)
def test_prefill_kernels(get_host, dtype, sizes, rng):
    host, name = get_host("torch-cuda"), f"{dtype}, {sizes[0]}, {sizes[1]}"
    q, offsets = normal(rng, (200, 1, sizes[0]), dtype), np.array([0, 199, 200], np.int32)
    kinds = [(dtype, None), (dtype, 9.0), ("float8_e4m3fn", None), ("int8", 9.0)]
    for page_size, (stored, softcap) in itertools.product((16, 3), kinds):
        cache = paged(rng, [290, 21], 1, sizes[0], stored, page_size, value_size=sizes[1])
        verify(host, tk.paged_attention, q, *cache, offsets, softcap=softcap)
        ran = explain(host, tk.paged_attention, q, *cache, offsets, softcap=softcap)
        fast = has_wgmma() and page_size == 16 and sizes[0] <= 256
        kernel = rf"wgmma<{name}, \d+ keys" if fast else f"portable<{name}"
        *_, plan, last = launches(ran)
        assert plan == "work_list"
        kind = ", 8-bit" if fast and stored != dtype else ", special" * bool(softcap)
        assert re.fullmatch(f"{kernel}{kind}>", last)


def launches(explanation):
    return re.findall(r"cuda sm_\d+ (.*?), grid", explanation)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_prefill_kernel_for_many_keys(get_host, dtype, rng):
    host, q = get_host("torch-cuda"), normal(rng, (1, 70, 1, 128), dtype)
    k, v = normal(rng, (2, 1, 6100, 1, 128), dtype)
    options = {"mask": np.arange(6100) % 1000 != 999, "causal": True}
    verify(host, tk.attention, q, k, v, **options)
    assert ("176 keys" in explain(host, tk.attention, q, k, v, **options)) == has_wgmma()


@pytest.mark.parametrize("page_size", [16, 3])
@pytest.mark.parametrize("queries", [(1, 1, 0), (2, 1, 0), (0, 1, 0)], ids=str)
def test_prefill_kernels_after_those_of_decode(get_host, queries, page_size, rng):
    """They find nothing left, a chunk whose keys they cut into parts, or only padding."""
    host, offsets = get_host("torch-cuda"), np.cumsum([0, *queries])
    q = normal(rng, (max(offsets[-1], 2), 2, 64), "bfloat16")
    arrays = (q, *paged(rng, [2500, 300, 5], 1, 64, "bfloat16", page_size), offsets)
    verify(host, tk.paged_attention, *arrays, return_lse=True)
    kinds = [
        re.match(r"\w+", name)[0] for name in launches(explain(host, tk.paged_attention, *arrays))
    ]
    kernel = "wgmma" if has_wgmma() and page_size == 16 else "portable"
    assert kinds[0] == "tensor_core" and kinds[-3:] == ["work_list", kernel, "merge_parts"]
    invariant = explain(host, tk.paged_attention, *arrays, batch_invariant=True)
    assert len(launches(invariant)) == 2


@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_prefill_kernels_with_masks(get_host, size, rng):
    """Of keys alone, with rows that load as vectors, and with rows that do not."""
    host, q = get_host("torch-cuda"), normal(rng, (1, 40, 2, size), "bfloat16")
    for rows, keys in ((1, 264), (40, 264), (40, 263)):
        k, v = normal(rng, (2, 1, keys, 1, size), "bfloat16")
        seen = rng.random((rows, keys)) < 0.7
        bias = np.where(seen, rng.standard_normal(seen.shape), -np.inf)
        for mask in (seen, *(bias.astype(numpy_dtype(name)) for name in ACTIVATIONS)):
            verify(host, tk.attention, q, k, v, mask=mask)


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_decode_kernels_for_many_rows(get_host, stored, size, rng):
    """The short sequences end in the block that holds the first part of the long one."""
    host, dtype = get_host("torch-cuda"), "float16" if stored == "float16" else "bfloat16"
    k, v, table, lengths = with_wide_table(paged(rng, [2, 0, 700], 1, size, stored))
    arrays = (normal(rng, (3, 2, 300, size), dtype), k, v, table, lengths)
    options = {"k_scale": 1 / 64 if stored == "int8" else 1.0, "return_lse": True}
    expected = verify(host, tk.decode_attention, *arrays, **options)
    ran = explain(host, tk.decode_attention, *arrays, **options)
    assert (f" wgmma<{stored}, {size}>, grid" in ran) == has_wgmma()
    assert " tensor_core<" in explain(host, tk.decode_attention, *arrays, batch_invariant=True)
    wider = np.concatenate([v, v[..., : 8 // v.itemsize]], axis=-1)
    views = {"8-byte": host.put(wider)[..., :size], "unaligned": host.put(v, "misaligned")}
    for copies, view in views.items():
        arrays = (*arrays[:2], view, *arrays[3:])
        assert_same_bits(call(host, tk.decode_attention, *arrays, **options), expected)
        assert f" {copies} copies" in explain(host, tk.decode_attention, *arrays, **options)


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("heads", [16, 128])
def test_latent_kernels(reach, stored, heads, rng):
    q = normal(rng, (4, heads, 576), "float16" if stored == "float16" else "bfloat16")
    cache = latent(rng, [2, 0, 700, 130], dtype=stored)
    main, merge = reach(tk.mla_decode, q, *cache, scale=0.07, return_lse=True)
    is_group = heads == 16 and stored == "float8_e4m3fn"
    kernel = "tensor_core" if not has_wgmma() else "group" if is_group else "wgmma"
    assert main.startswith(f"{kernel}<{stored}, 576")
    assert merge == "merge"
    wide_values = reach(tk.mla_decode, q[:, :2], *cache, scale=0.07, value_dim=576)
    assert wide_values == ["float32<latent>", "merge"]


@pytest.mark.parametrize("size", [128, 512])
def test_prefill_kernels_of_float32(get_host, size, rng):
    host, arrays = get_host("torch-cuda"), normal(rng, (3, 2, 150, 2, size), "float32")
    verify(host, tk.attention, *arrays)
    assert f" portable<float32, {size}, 128>," in explain(host, tk.attention, *arrays)


@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_code_for_sm_80_fits_the_shared_memory_of_every_gpu(get_host, dtype, head_size):
    """On a newer GPU, that code is held to the least. So every other test asserts this too."""
    host, device = get_host("torch-cuda"), _hardware.gpus()[0][0]
    if "code for sm_80" not in device or ", sm_80," in device:
        pytest.skip("it needs a build for 80-virtual, on a later GPU")
    sizes = []
    for name, sample in SAMPLES.items():
        args, options = sample(Model(dtype, 40, 2, head_size, is_complete=True))
        ran = explain(host, getattr(tk, name), *args, **options)
        sizes += map(int, re.findall(r"(\d+) shared bytes", ran))
    assert 0 < max(sizes) <= 101376


def test_code_for_sm_90a_is_used_only_where_it_runs(gpu):
    built, device = exported("_build_info")()["cuda_architectures"], _hardware.gpus()[0][0]
    has_both = ", sm_90," in device and bool({"90", "90-real"} & {*built.split()})
    assert device.endswith(" and sm_90a") == has_both
    if "virtual" in built or built[-1].isdigit():  # There is PTX to fall back on.
        assert "sm_90a" not in python("-m", "tvm_kernels", "info", CUDA_FORCE_PTX_JIT="1")
