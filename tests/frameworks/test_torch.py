import io

import numpy as np
import pytest
from calls import Sample, every_operator
from harness import as_tuple, assert_same_bits, assert_traces_without_sys_modules, fetch, normal
from programs import python

import tvm_kernels as tk
from tvm_kernels._operator import OPERATORS


@pytest.fixture
def torch(torch_host):
    torch_host.torch.compiler.reset()
    return torch_host.torch


def eagerly(host, sample):
    return fetch(host, sample.function(*sample.on(host)))


def record_calls(torch, function):
    """The calls of our registered operators that `function` makes."""

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
            if overload.namespace == "tvm_kernels":
                calls.append((overload, args))
            return overload(*args, **(kwargs or {}))

    calls = []
    with Recorder():
        function()
    return calls


@every_operator
def test_opcheck(torch_host, torch, name):
    sample = Sample(name, "float32")
    sample.constants |= {"quant": "int8"} if "quant" in sample.constants else {}
    arrays = sample.on(torch_host)
    calls = record_calls(torch, lambda: sample.function(*arrays))
    if not OPERATORS[name].updated:
        out = sample.function(*arrays)
        calls += record_calls(torch, lambda: sample.function(*arrays, out=out))
    assert len(calls) == 2 - bool(OPERATORS[name].updated)
    for overload, args in calls:
        assert set(torch.library.opcheck(overload, args).values()) == {"SUCCESS"}


@every_operator
def test_compile_with_dynamic_shapes(torch_host, torch, name):
    compiled = torch.compile(Sample(name).function, fullgraph=True, dynamic=True)
    for tokens in (9, 11):
        sample = Sample(name, tokens=tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = compiled(*sample.on(torch_host))
        assert_same_bits(fetch(torch_host, results), eagerly(torch_host, sample))


FIRST_CALL_IS_COMPILED = """
import {}, numpy
compiled = torch.compile(lambda x: tvm_kernels.rms_norm(x), fullgraph=True, backend="eager")
x = torch.ones(8)
compiled(x)
for other in (x, torch.nn.Parameter(x), numpy.ones(8, "f")):
    tvm_kernels.rms_norm(other)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
"""


@pytest.mark.parametrize("imports", ["torch, tvm_kernels", "tvm_kernels, torch"])
def test_other_calls_cause_no_recompilation(module, imports):
    module("torch")
    python("-c", FIRST_CALL_IS_COMPILED.format(imports))


@every_operator
def test_a_trace_does_not_read_sys_modules(torch_host, torch, name):
    sample = Sample(name)
    assert_traces_without_sys_modules(torch, sample.function, *sample.on(torch_host))


@every_operator
def test_export_saves_and_loads(torch_host, torch, name):
    class Module(torch.nn.Module):
        def forward(self, *arrays):
            return tuple(r for r in as_tuple(sample.function(*arrays)) if r is not None)

    sample, file = Sample(name), io.BytesIO()
    torch.export.save(torch.export.export(Module(), tuple(sample.on(torch_host))), file)
    results = torch.export.load(io.BytesIO(file.getvalue())).module()(*sample.on(torch_host))
    assert_same_bits(
        fetch(torch_host, results), fetch(torch_host, Module()(*sample.on(torch_host)))
    )


@every_operator
def test_meta_tensors_and_inference_mode(torch_host, torch, name):
    def layouts(results):
        return [r if r is None else (r.shape, r.dtype) for r in as_tuple(results)]

    sample = Sample(name)
    with torch.inference_mode():
        results = sample.function(*sample.on(torch_host))
    assert_same_bits(fetch(torch_host, results), eagerly(torch_host, sample))
    assert layouts(sample.function(*(a.to("meta") for a in sample.on(torch_host)))) == layouts(
        results
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("views", ["separate", "outside", "inside"])
def test_compiled_append_stays_in_place(torch_host, torch, views, dynamic, rng):
    def step(k_cache, v_cache, k, v, slots):
        if views == "inside":
            k_cache, v_cache = k_cache[:, 0], k_cache[:, 1]
        tk.append_kv(k_cache, v_cache, k + 1, v, slots)

    values = normal(rng, (512, 2, 16, 3, 8), "float32")
    new = [*normal(rng, (2, 5, 3, 8), "float32"), np.array([3, 70, 1, 900, 17])]
    joint = torch_host.put(values).clone()
    caches = {"inside": (joint, None), "outside": joint.unbind(1)}.get(views)
    caches = caches or [cache.contiguous() for cache in joint.unbind(1)]
    arguments = (*caches, *map(torch_host.put, new))
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    compiled(*arguments)
    tk.append_kv(values[:, 0], values[:, 1], new[0] + 1, *new[1:])
    assert_same_bits(
        torch_host.get(torch.stack(caches, 1) if views == "separate" else joint), values
    )

    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        compiled(*arguments)
    largest = max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())
    assert largest < values.nbytes / 4
    pointers = [args[0].data_ptr() for _, args in record_launches(lambda: compiled(*arguments))]
    assert pointers == [caches[0].data_ptr()]


def test_compiled_write_to_a_view_with_a_symbolic_offset(torch_host, torch):
    def write(buffer, x):
        tk.rms_norm(x, eps=0, out=buffer[:, 1])

    buffer = torch.zeros(5, 2, 3, 4, device=torch_host.device)
    torch.compile(write, dynamic=True, fullgraph=True)(buffer, buffer[:, 0] + 1)
    assert (buffer[:, 0] == 0).all() and (buffer[:, 1] == 1).all()


@pytest.mark.parametrize("name", [n for n, op in OPERATORS.items() if len(op.outputs) > 1])
def test_compile_with_only_the_first_output_given(torch_host, torch, name):
    sample = Sample(name)
    arrays = sample.on(torch_host)
    expected = sample.function(*arrays)
    out = (torch.zeros_like(expected[0]), *[None] * (len(expected) - 1))
    results = torch.compile(sample.function, fullgraph=True, backend="aot_eager")(*arrays, out=out)
    assert_same_bits(fetch(torch_host, (out[0], *results[1:])), fetch(torch_host, expected))


def record_launches(function):
    op, launches = OPERATORS["append_kv"], []
    real = op.function
    op.function = lambda *args: (launches.append((op, args)), real(*args))
    try:
        function()
    finally:
        op.function = real
    return launches


@pytest.mark.captures
def test_compiled_cuda_graphs(get_host, gpu, rng):
    def step(x, k_cache, v_cache, table, lengths, slots):
        q = tk.rms_norm(x * 2)
        tk.append_kv(k_cache, v_cache, q, x, slots)
        return tk.decode_attention(q, k_cache, v_cache, table, lengths)

    host = get_host("torch-cuda")
    torch = host.torch
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    values = normal(rng, (2, 8, 16, 2, 64), "float16")
    ours, theirs = ([host.put(cache).clone() for cache in values] for _ in range(2))
    for cache in ours:
        torch._dynamo.mark_static_address(cache)
    for length in range(95, 100):
        x = host.put(normal(rng, (1, 2, 64), "float16")).clone()
        indices = [host.put(np.array(i)).clone() for i in ([range(8)], [length], [length - 1])]
        assert torch.equal(compiled(x, *ours, *indices), step(x, *theirs, *indices))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_writes_bump_the_version(torch_host, torch):
    sample = Sample("rope_append_kv")
    arrays = sample.on(torch_host)
    before = [array._version for array in arrays]
    sample.function(*arrays, out=arrays[0])
    assert [i for i, array in enumerate(arrays) if array._version > before[i]] == [0, 6, 7]


@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_are_never_dropped(torch_host, torch, compiles):
    x = torch.ones(2, 8, device=torch_host.device)
    weight = torch.nn.Parameter(x[0].clone())
    norm = torch.compile(tk.rms_norm, fullgraph=True) if compiles else tk.rms_norm
    y = norm(x, weight)
    assert y.requires_grad
    with pytest.raises(RuntimeError, match="rms_norm: tvm_kernels is forward only"):
        y.sum().backward()
    with pytest.raises(ValueError, match="rms_norm: weight requires grad"):
        tk.rms_norm(x, weight, out=x)
    with torch.no_grad():
        assert tk.rms_norm(x, weight, out=x) is x


def test_tangents_are_never_dropped(torch_host, torch):
    x = torch.ones(2, 8, device=torch_host.device)

    def tangent(function):
        return torch.func.jvp(function, (x,), (x,))[1]

    calls = [
        lambda: tangent(tk.rms_norm),
        lambda: tangent(lambda a: torch.ops.tvm_kernels.residual_gate_add(a, a, a)),
        lambda: torch.compile(tangent, backend="aot_eager", fullgraph=True)(tk.rms_norm),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match="tvm_kernels is forward only"):
            call()
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(ValueError, match="weight requires grad"):
        tk.rms_norm(np.ones(8, "f"), forward_ad.make_dual(x[0], x[1]))


def test_explain_takes_parameters(torch_host, torch):
    x = torch.ones(8, device=torch_host.device)
    assert tk.explain(tk.rms_norm, x, torch.nn.Parameter(x)) == tk.explain(tk.rms_norm, x, x)


def test_errors_while_tracing(torch_host, torch):
    x = torch.ones(2, 8, device="meta")
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \[7\], expected \[8\]"):
        tk.rms_norm(x, x[0, 1:])


@pytest.mark.parametrize("options", [{}, {"eps": 0.5}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [24, (3, 24)])
def test_module_is_a_drop_in(torch_host, torch, shape, options, rng):
    from tvm_kernels.nn import RMSNorm

    theirs, ours = (
        c(shape, device=torch_host.device, **options) for c in (torch.nn.RMSNorm, RMSNorm)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch_host.put(normal(rng, (5, 3, 24), "float32", scale=1e-3))
    ours.requires_grad_(False)  # Or it would run PyTorch's code.
    assert record_calls(torch, lambda: ours(x))
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(torch.compile(ours, fullgraph=True)(x), theirs(x))
    torch.testing.assert_close(ours.bfloat16()(x.bfloat16()), theirs.bfloat16()(x.bfloat16()))
    torch.testing.assert_close(ours(x), theirs.float()(x))
    with pytest.raises(ValueError, match="RMSNorm: x has shape"):
        ours(x[..., 1:])
