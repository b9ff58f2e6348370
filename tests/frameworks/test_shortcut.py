"""The library makes a usual eager PyTorch call itself, and leaves every other to Python."""

import gc
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from calls import Sample, every_operator
from harness import as_tuple, assert_same_bits, fetch, normal, verify
from paged import paged, with_wide_table

import tvm_kernels as tk
from tvm_kernels import _hardware
from tvm_kernels._operator import OPERATORS


@pytest.fixture(params=["installed", "untested"])
def torch(request, torch_host, monkeypatch):
    """Every test takes both of the library's ways to PyTorch. Shortcuts are bound anew."""
    if request.param == "untested":
        monkeypatch.setattr(torch_host.torch, "__version__", "2.99.0")
    for op in OPERATORS.values():
        monkeypatch.setattr(op, "runners", {})
    return torch_host.torch


@pytest.fixture
def general_calls(torch, monkeypatch):
    """The names of the operators that have gone through Python."""
    from tvm_kernels._frameworks import torch_

    def recorded(op, *args, run=torch_.run):
        names.append(op.name)
        return run(op, *args)

    names = []
    monkeypatch.setattr(torch_, "run", recorded)
    return names


@pytest.fixture
def x(torch_host, torch, rng):
    return torch_host.put(normal(rng, (3, 24), "float32")).clone()


@every_operator
def test_usual_calls_stay_out_of_python(torch_host, torch, name, general_calls):
    def layouts(results):
        return [r if r is None else (r.shape, r.stride(), r.dtype, r.device) for r in results]

    sample = Sample(name, heads=2)
    first, *others = sample.on(torch_host)
    with torch.no_grad():
        results = as_tuple(sample.function(torch.nn.Parameter(first), *others))
    with torch.inference_mode(), torch.device("meta"):
        sample.function(*[array.clone() for array in (first, *others)])
    assert general_calls == []
    with torch.utils._python_dispatch.BaseTorchDispatchMode():
        expected = as_tuple(sample.function(*sample.on(torch_host)))
    assert general_calls == [name]
    assert layouts(results) == layouts(expected)
    with torch.no_grad():
        assert_same_bits(fetch(torch_host, results), fetch(torch_host, expected))


@pytest.mark.parametrize("part", ["exchange", "library"])
def test_a_pytorch_without_a_part(torch_host, torch, part, general_calls, monkeypatch, rng):
    from tvm_kernels._frameworks import torch_shortcut

    # That library has only some of the functions, and a text is no table.
    wrong, ways = {part: str(Path(torch.__file__).parent / "lib/libc10.so")}, torch_shortcut._ways
    monkeypatch.setattr(torch_shortcut, "_ways", lambda example: (w | wrong for w in ways(example)))
    verify(torch_host, tk.rms_norm, normal(rng, (3, 24), "float16"))
    assert general_calls == ["rms_norm"] * 2
    assert _hardware.describe()["PyTorch calls"].startswith("through Python")


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.13.0", "2.13.1", "2.13.0a0+git1", "2.16.0"])
def test_only_tested_releases_are_called_by_mangled_names(get_host, version, monkeypatch):
    torch = get_host("torch-cpu").torch
    tested = ("2.11.0", "2.13.0")
    is_direct = version.partition("+")[0] in tested
    if is_direct and torch.__version__.partition("+")[0] not in tested:
        pytest.skip("this PyTorch is not a tested release")
    monkeypatch.setattr(torch, "__version__", version)
    path = _hardware.describe()["PyTorch calls"]
    assert path.startswith("in the library") and ("C++ functions" in path) == is_direct


def test_a_tested_release_without_a_python_name(torch_host, torch, general_calls, monkeypatch, rng):
    monkeypatch.delattr(torch._C, "_dispatch_key_parse")
    verify(torch_host, tk.rms_norm, normal(rng, (3, 24), "float16"))
    assert general_calls == [] and "stable interfaces" in _hardware.describe()["PyTorch calls"]


def test_a_call_past_a_limit_allocates_nothing(x):
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \[3\]"):
        tk.rms_norm(x[:1].expand(2**44, 24), x[:, 0])


def test_scratch_memory_comes_from_pytorch(torch_host, torch, general_calls, rng):
    q, cache = normal(rng, (2, 8, 64), "float16"), with_wide_table(paged(rng, [9000, 700]))
    verify(torch_host, tk.decode_attention, q, *cache)
    assert general_calls == []


def test_results_are_ordinary_tensors(torch, x):
    y = tk.rms_norm(x.t())
    assert y.is_contiguous() and y._version == 0 and not y.is_inference()
    assert y.resize_(1000).untyped_storage().nbytes() == 4000
    assert tk.residual_gate_add(x[0, 0], x[0, 1], x[0, 2]).shape == ()
    with torch.inference_mode():
        assert tk.rms_norm(x).is_inference()


def test_a_contiguous_input_passes_on_its_strides(torch, x, general_calls):
    one_channel = x.view(3, 1, 4, 6).to(memory_format=torch.channels_last)
    for array in (one_channel, x[None][:, -1:], x.t()[:0], x):
        assert tk.rms_norm(array).stride() == array.stride()
        assert torch.equal(tk.rms_norm(array), tk.rms_norm(array.flatten().view(array.shape)))
    assert tk.rms_norm(x[:, None, ::2]).stride() == (12, 12, 1)
    assert general_calls == []


def test_lazily_negated_views(torch, x):
    negated, expected = torch._neg_view(-x), tk.rms_norm(x, x[0])
    assert torch.equal(tk.rms_norm(negated, x[0]), expected)
    assert torch.equal(tk.rms_norm(x, negated[0], out=torch.empty_like(x)), expected)
    with pytest.raises(ValueError, match="rms_norm: out is a lazily negated view"):
        tk.rms_norm(x, out=negated)
    cache, new = x.clone().view(1, 3, 1, 24), x[:1, None]
    with pytest.raises(ValueError, match="append_kv: v_cache is a lazily negated view"):
        tk.append_kv(cache, negated.view_as(cache), new, new, x.new_zeros(1).int())
    assert torch.equal(negated, x)


@pytest.mark.parametrize("offset", [0, 1])
def test_views_of_a_freed_storage(torch, x, offset):
    freed = x.repeat(2, 1)[offset : offset + 3]
    weight, nothing = freed[0], freed[:0]
    freed.untyped_storage().resize_(0)
    calls = {
        "x": lambda: tk.rms_norm(freed),
        "out": lambda: tk.rms_norm(x, out=freed),
        "weight": lambda: torch.ops.tvm_kernels.rms_norm(x, weight, *[None] * 4),
        "residual": lambda: tk.add_rms_norm(np.ones((3, 24), "f"), freed),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"rms_norm: {name} has a null data pointer"):
            call()
    assert tk.rms_norm(nothing).shape == (0, 24)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_and_transforms_see_the_call(torch, x):
    def norm(a):
        return tk.rms_norm(a[1:])

    from torch.fx.experimental.proxy_tensor import make_fx

    for traced in (
        torch.jit.trace(norm, x + 1, check_trace=False),
        torch.func.functionalize(norm),
        make_fx(norm)(x + 1),
        make_fx(norm, pre_dispatch=True)(x + 1),
    ):
        assert torch.equal(traced(x), norm(x))


def test_a_result_too_large_raises_as_in_pytorch(torch, x):
    with pytest.raises(RuntimeError, match=r"allocate|memory") as theirs:
        x.new_empty(*x.shape, 2**40)
    with pytest.raises(theirs.type, match=r"allocate|memory"):
        tk.timestep_embedding(x, 2**40)


def test_tensors_without_plain_memory(torch, x):
    with pytest.raises(TypeError, match="rms_norm: weight is sparse"):
        tk.rms_norm(x, x[0].to_sparse())
    with pytest.raises(ValueError, match="rms_norm: out is on meta"):
        tk.rms_norm(x, out=x.to("meta"))


def test_scalars_that_c_cannot_hold(x):
    with pytest.raises(ValueError, match=r'rms_norm: rounding is "once'):
        tk.rms_norm(x, rounding="once\0more")
    with pytest.raises(UnicodeEncodeError):
        tk.rms_norm(x, rounding="\ud800")
    with pytest.raises(TypeError, match="timestep_embedding: dim is"):
        tk.timestep_embedding(x[0, :0], 2**64, out=x)
    with pytest.raises(TypeError, match="rms_norm: out_dtype is"):
        tk.rms_norm(x, out_dtype=[])
    assert (tk.timestep_embedding(x, np.int8(6)) == tk.timestep_embedding(x, 6)).all()
    assert (tk.rms_norm(x, x[0], weight_offset=-1) == tk.rms_norm(x, x[0] - 1)).all()


@every_operator
def test_no_reference_is_lost_or_kept(torch_host, torch, name):
    sample = Sample(name)
    arrays = sample.on(torch_host)
    out = {} if OPERATORS[name].updated else {"out": sample.function(*arrays)}
    watched = [*arrays, *out.values(), torch.bfloat16, torch.float32, torch.Tensor]

    def counts_after(rounds):
        for _ in range(rounds):
            sample.function(*arrays)
            sample.function(*arrays, **out)
            with pytest.raises(TypeError):
                sample.function(arrays[0].cfloat(), *arrays[1:], **out)
        gc.collect(1)  # The younger generations hold all that these calls left.
        return [sys.getrefcount(value) for value in watched]

    gc.disable()
    try:
        assert counts_after(1) == counts_after(5)
    finally:
        gc.enable()


def test_other_threads_run_during_a_call(get_host):
    x, ticks, is_done = get_host("torch-cpu").torch.ones(4096, 4096), [], threading.Event()

    def tick():
        while not is_done.wait(1e-4):
            ticks.append(None)

    tk.rms_norm(x)  # The first call's set-up drops the lock too.
    thread, interval, count = threading.Thread(target=tick), sys.getswitchinterval(), 0
    sys.setswitchinterval(1000)  # So only a call that drops the lock lets the other thread run.
    try:
        thread.start()
        deadline = time.monotonic() + 30
        while not count and time.monotonic() < deadline:
            before = len(ticks)
            y = tk.rms_norm(x)
            count = len(ticks) - before
            del y
    finally:
        sys.setswitchinterval(interval)
        is_done.set()
        thread.join()
    assert count > 0
