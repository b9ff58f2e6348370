"""Every CUDA kernel that is compiled can be reached, and is right. (Each CPU test runs on every
instruction set.)"""

import itertools
import re

import numpy as np
import pytest
from harness import ACTIVATIONS, explain, fetch, normal, verify
from hosts import Placed, poison
from paged import paged, with_wide_table
from programs import python

import tvm_kernels as tk
from tvm_kernels import _hardware, _reference
from tvm_kernels._library import exported

pytestmark = pytest.mark.gpu
ACCESSES = dict(zip(ACTIVATIONS, ("float16", "bfloat16", "mixed"), strict=True))


@pytest.fixture
def reach(get_host):
    """Verifies a call, and returns the kernels that it ran."""
    host = get_host("torch-cuda")

    def run(op, *args, **options):
        verify(host, op, *args, **options)
        return re.findall(r"cuda sm_\d+ (.*?), grid", explain(host, op, *args, **options))

    return run


@pytest.mark.parametrize("dtype", ACTIVATIONS)
@pytest.mark.parametrize(("vectors", "rows", "width"), [(1, 3, 1024), (2, 3, 8192), (4, 3, 16384)])
def test_resident_norms(reach, dtype, vectors, rows, width, rng):
    width //= 2 if dtype == "float32" else 1
    x, row = normal(rng, (rows, width), dtype), normal(rng, width, dtype)
    for adds, is_usual in itertools.product((False, True), repeat=2):
        rare = {} if is_usual else {"return_inv_rms": True}
        rms = {"residual": x if adds else None, **rare}
        modulated = (tk.gate_add_norm_modulate, x, x, row) if adds else (tk.norm_modulate, x)
        ran = {
            "plain": reach(tk.fused_rms_norm, x, row, **rms),
            "quantized": reach(tk.fused_rms_norm, x, row, quant="int8", **rms),
            "modulated": reach(*modulated, row, row, bias=None if is_usual else row),
        }
        usual = ", usual" * (is_usual and dtype != "float32")
        for family, kernels in ran.items():
            assert kernels == [
                f"resident<{ACCESSES[dtype]}, {vectors} vectors, {'add+' * adds}{family}{usual}>"
            ]


@pytest.mark.parametrize("dtype", [*ACTIVATIONS, "strided"])
def test_other_row_kernels(reach, dtype, rng):
    access, width = ACCESSES.get(dtype, dtype), 63 if dtype == "strided" else 64
    x = normal(rng, (5, 3, width), dtype if dtype in ACCESSES else "float16")
    lse, angles = normal(rng, (5, 3), "float32"), normal(rng, (5, 16), "float32")
    assert reach(tk.residual_gate_add, x, x, x) == [f"gate<{access}>"]
    for kind in ("silu", "gelu", "gelu_tanh"):
        assert reach(tk.gated_activation, x, x, activation=kind) == [f"activation<{access}>"]
    assert reach(tk.merge_attention, x, lse, x, -lse) == [f"rows<{access}>"]
    assert reach(tk.rope, x, angles, angles) == [
        "walking" if width == 63 else f"resident<{access}>"
    ]
    if width == 64:
        assert reach(tk.rope, x, angles, angles, norm_weight=x[0, 0]) == [
            f"resident<{access}, normed>"
        ]
    else:
        assert reach(tk.rms_norm, x) + reach(tk.layer_norm, x) == [
            "walking<rms>",
            "walking<modulated>",
        ]


@pytest.mark.parametrize("dtype", ACTIVATIONS)
def test_rope_across_heads(reach, dtype, rng):
    x, angles = normal(rng, (1200, 32, 128), dtype), normal(rng, (9, 64), "float32")
    options = {"positions": rng.integers(0, 9, 1200), "norm_weight": normal(rng, 4096, dtype)}
    assert reach(tk.rope, x, angles, angles, **options) == [f"across<{ACCESSES[dtype]}>"]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_timestep_kernels(reach, dtype, rng):
    t = rng.uniform(0, 255, 5000).astype(dtype)
    assert reach(tk.timestep_embedding, t, 512) == ["embedding<4>"]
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


def test_code_for_sm_90a_is_used_only_where_it_runs(gpu):
    built, device = exported("_build_info")()["cuda_architectures"], _hardware.gpus()[0][0]
    has_both = ", sm_90," in device and bool({"90", "90-real"} & {*built.split()})
    assert device.endswith(" and sm_90a") == has_both
    if "virtual" in built or built[-1].isdigit():  # There is PTX to fall back on.
        assert "sm_90a" not in python("-m", "tvm_kernels", "info", CUDA_FORCE_PTX_JIT="1")
