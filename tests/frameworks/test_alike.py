"""What all frameworks have in common."""

import subprocess
import sys

import hosts
import numpy as np
import pytest
from calls import Sample, every_operator
from harness import assert_same_bits, fetch, normal
from paged import paged
from programs import python

import tvm_kernels as tk
from tvm_kernels._operator import OPERATORS


@every_operator
def test_same_bits_from_every_framework(host, get_host, name):
    sample, other = Sample(name), get_host(f"torch-{host.device}")
    assert_same_bits(*(fetch(h, sample.function(*sample.on(h))) for h in (host, other)))


@pytest.mark.parametrize("other", hosts.ON_CPU)
def test_arguments_may_come_from_different_frameworks(get_host, other, rng):
    x, weight = normal(rng, (3, 64), "bfloat16"), normal(rng, 64, "bfloat16")
    for first in ("numpy-cpu", "torch-cpu", "jax-cpu"):
        host = get_host(first)
        y = tk.rms_norm(host.put(x), get_host(other).put(weight))
        assert isinstance(y, host.array_type)
        assert_same_bits(host.get(y), tk.rms_norm(x, weight))


def test_read_only_and_mapped_arrays(tmp_path, rng):
    x = normal(rng, (3, 64), "float16")
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same_bits(tk.rms_norm(mapped), tk.rms_norm(x))
    with pytest.raises(ValueError, match="rms_norm: out is read-only"):
        tk.rms_norm(x, out=mapped)


@every_operator
def test_arrays_misaligned_for_their_elements(name):
    def shifted(array):
        moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
        moved[...] = array
        return moved

    sample = Sample(name, "float32")
    assert_same_bits(sample.function(*map(shifted, sample.arrays)), sample.function(*sample.arrays))


def test_import_loads_no_framework():
    script = "import sys, tvm_kernels; print(sorted({'torch', 'jax', 'cupy'} & {*sys.modules}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


SPEAKS_TO_TORCH = """
import sys; sys.modules["torch"] = None
import numpy, tvm_kernels
class Array(numpy.ndarray):
    __torch_function__ = None
assert (tvm_kernels.rms_norm(numpy.full(8, 3, "f").view(Array), eps=0) == 1).all()
"""


def test_an_array_with_torchs_protocol_needs_no_torch():
    python("-c", SPEAKS_TO_TORCH)


def test_explain_runs_nothing(host, rng):
    x = host.put(normal(rng, (3, 64), "float16"))
    assert tk.explain(tk.rms_norm, x).startswith(f"rms_norm: {host.device} ")
    assert tk.explain("rms_norm", x=x) == tk.explain(tk.rms_norm, x)
    if host.is_mutable:
        out = host.poisoned((3, 64), "float16")
        tk.explain(tk.rms_norm, x, out=out)
        assert np.isnan(host.get(out)).all()
    with pytest.raises(ValueError, match="rms_norm: eps is -1"):
        tk.explain(tk.rms_norm, x, eps=-1)


def test_a_numpy_scalar_is_an_array_with_no_axes(get_host, rng):
    for t in (np.float32(7.5), np.float64(7.5), np.int64(999), normal(rng, 1, "bfloat16")[0]):
        assert_same_bits(tk.timestep_embedding(t, 8), tk.timestep_embedding(np.array(t), 8))
    x = normal(rng, 8, "float32")
    for host in map(get_host, ("numpy-cpu", "torch-cpu", "jax-cpu")):
        y = tk.residual_gate_add(host.put(x), host.put(x), x[0])
        assert_same_bits(host.get(y), x + x * x[0])
    with pytest.raises(ValueError, match="residual_gate_add: out is read-only"):
        tk.residual_gate_add(x[0], x[1], x[2], out=x[3])


def test_a_broken_pytorch_does_not_break_the_import_of_jax(module, tmp_path):
    module("jax")
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so: no such file')")
    python("-c", "import tvm_kernels, jax", cwd=tmp_path)


def test_a_usual_call_with_much_scratch_memory_is_checked_once(get_host, monkeypatch, rng):
    torch, op = get_host("torch-cpu").torch, OPERATORS["decode_attention"]
    arrays = [normal(rng, (1, 64, 128), "float32"), *paged(rng, [3], 8, 128, "float32")]
    monkeypatch.setattr(op, "checker", None)
    tk.decode_attention(*arrays)
    torch.ops.tvm_kernels.decode_attention(*map(torch.from_numpy, arrays), *[None] * 15, False)
