"""Streams, graphs and the kinds of CUDA memory."""

import gc
import time

import numpy as np
import pytest
from calls import Sample, every_operator
from harness import assert_same_bits, fetch, normal
from hosts import Foreign
from paged import latent, paged, with_wide_table

import tvm_kernels as tk
from tvm_kernels import _reference

pytestmark = pytest.mark.gpu

SLOW_COPY = """
__global__ void slow_copy(const void* from, void* to, long bytes) {
  for (const long start = clock64(); clock64() - start < 20000000;) {}
  for (long i = threadIdx.x; i < bytes; i += blockDim.x) ((char*)to)[i] = ((const char*)from)[i];
}"""

# It lets the next kernel start long before it writes.
LATE_COPY = "#include <tvm_kernels/device/dependency.cuh>\n" + SLOW_COPY.replace(
    "  for (const", "  tvm_kernels::device::release_next_kernel();\n  for (const"
)


@pytest.fixture(params=["torch", "cupy"])
def streaming(request, get_host):
    """A host, and a context that makes a new stream current."""
    host = get_host(f"{request.param}-cuda")
    if request.param == "cupy":
        return host, lambda: host.cupy.cuda.Stream(non_blocking=True)
    return host, lambda: host.torch.cuda.stream(host.torch.cuda.Stream())


def capture(host, function):
    """(results, replay). The current stream is not the default one."""
    if hasattr(host, "torch"):
        graph = host.torch.cuda.CUDAGraph()
        with host.torch.cuda.graph(graph, capture_error_mode="thread_local"):
            return function(), graph.replay
    stream = host.cupy.cuda.get_current_stream()
    stream.begin_capture()
    results = function()
    return results, stream.end_capture().launch


@every_operator
def test_ordered_with_the_current_stream(streaming, nvrtc, name):
    (host, new_stream), sample = streaming, Sample(name)
    expected = fetch(host, sample.function(*sample.on(host)))
    with new_stream():
        arrays, first = sample.on(host), host.put(sample.arrays[0])
        arrays[0] = host.poisoned(first.shape, sample.arrays[0].dtype.name)
        tk.compile_kernel(SLOW_COPY, "slow_copy")(first, arrays[0], first.nbytes, grid=1, block=256)
        assert_same_bits(fetch(host, sample.function(*arrays)), expected)


def assert_waits_for_each(host, function, values, layout="contiguous"):
    """Each array in turn is poison, until the kernel before the call writes it."""
    copy = tk.compile_kernel(LATE_COPY, "slow_copy")
    expected = fetch(host, function(*[host.put(array, layout) for array in values]))
    for i, late in enumerate(values):
        arrays, source = [host.put(array, layout) for array in values], host.put(late)
        arrays[i] = host.poisoned(late.shape, late.dtype.name, layout)
        copy(source, arrays[i], late.nbytes, grid=1, block=256)
        assert_same_bits(fetch(host, function(*arrays)), expected)


@every_operator
@pytest.mark.parametrize(
    ("is_complete", "dtype", "layout"),
    [
        (False, "bfloat16", "contiguous"),
        (True, "bfloat16", "contiguous"),
        (True, "float32", "contiguous"),
        (True, "bfloat16", "misaligned"),
    ],
)
def test_nothing_is_trusted_before_the_dependency_wait(
    get_host, nvrtc, name, is_complete, dtype, layout
):
    sample = Sample(name, dtype, is_complete=is_complete)
    assert_waits_for_each(get_host("torch-cuda"), sample.function, sample.arrays, layout)


@pytest.mark.parametrize("between", ["rms_norm", "rope"])
@pytest.mark.parametrize("name", ["linear", "decode_attention", "paged_attention", "add_rms_norm"])
def test_the_wait_reaches_through_a_kernel_that_releases_early(get_host, nvrtc, name, between, rng):
    """After a product, these two let the call start while the copy before them still runs."""
    host, sample = get_host("torch-cuda"), Sample(name)
    x, angles, weight = (host.put(normal(rng, s, "bfloat16")) for s in ((1, 64), 32, (64, 64)))

    def function(*arrays):
        tk.rms_norm(x) if between == "rms_norm" else tk.rope(x, angles, angles)
        results = sample.function(*arrays)
        tk.linear(x, weight)  # Our last launch before the next call's.
        return results

    assert_waits_for_each(host, function, sample.arrays)


def test_rope_across_heads_waits_too(get_host, nvrtc, rng):
    def function(x, cos, sin, positions, weight):
        return tk.rope(x, cos, sin, positions=positions, norm_weight=weight)

    x, angles = normal(rng, (1200, 32, 128), "bfloat16"), normal(rng, (2, 9, 64), "float32")
    values = [x, *angles, rng.integers(0, 9, 1200), normal(rng, 4096, "bfloat16")]
    assert_waits_for_each(get_host("torch-cuda"), function, values)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize(("count", "dim"), [(70, 24), (70, 26), (5000, 512)])
def test_timesteps_that_change_late(get_host, nvrtc, dtype, count, dim, rng):
    """Every other one changes, and only in its highest byte."""
    host, copy = get_host("torch-cuda"), tk.compile_kernel(LATE_COPY, "slow_copy")
    values = normal(rng, count, dtype, scale=20)
    stale = values.copy()
    stale.view(np.uint8).reshape(count, -1)[::2, -1] ^= 1
    source, t = host.put(values), host.put(stale)
    expected, out = tk.timestep_embedding(source, dim), host.poisoned((count, dim), "float32")
    copy(source, t, values.nbytes, grid=1, block=256)
    tk.timestep_embedding(t, dim, out=out)
    assert_same_bits(fetch(host, out), fetch(host, expected))


@pytest.mark.captures
@every_operator
def test_a_replay_sees_new_inputs(streaming, name):
    (host, new_stream), sample = streaming, Sample(name)
    with new_stream():
        expected = fetch(host, sample.function(*sample.on(host)))
        arrays = [host.put(np.zeros_like(array)) for array in sample.arrays]
        results, replay = capture(host, lambda: sample.function(*arrays))
        sources = sample.on(host)
        for target, source in zip(arrays, sources, strict=True):
            target[...] = source
        replay()
        assert_same_bits(fetch(host, results), expected)


@pytest.mark.captures
@pytest.mark.parametrize("stored", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("name", "heads"),
    [("decode_attention", 8), ("decode_attention", 128), ("mla_decode", 8), ("mla_decode", 128)],
)
def test_one_graph_while_sequences_grow_come_and_go(get_host, name, heads, stored, rng):
    host, options = get_host("torch-cuda"), {"scale": 0.07, "return_lse": True}
    if name == "mla_decode":
        *caches, table, lengths = latent(rng, [3000] * 6, dtype=stored)
    else:
        *caches, table, lengths = paged(rng, [3000] * 6, 2, 128, stored)
    q = normal(rng, (6, heads, caches[0].shape[-1]), "bfloat16")
    arrays = [host.put(array) for array in (q, *caches, table, lengths)]
    getattr(tk, name)(*arrays, **options)
    results, replay = capture(host, lambda: getattr(tk, name)(*arrays, **options))
    lengths[:] = 0
    for step in range(40):
        lengths += lengths > 0
        lengths[step % 6] = rng.choice([0, 1, 15, 500, 2900])
        table = table[rng.permutation(6)]
        arrays[-2].copy_(host.put(table)), arrays[-1].copy_(host.put(lengths))
        replay()
        expected = getattr(_reference, name)(q, *caches, table, lengths, **options)
        _reference.check(fetch(host, results), expected)


@pytest.mark.captures
def test_a_chain_of_dependent_launches_repeats(get_host, rng, pytestconfig):
    host = get_host("torch-cuda")
    x, weight = (host.put(normal(rng, shape, "bfloat16")) for shape in ((2, 1024), 1024))
    k, v, table, lengths = map(host.put, paged(rng, [700, 90], 8, 128, "bfloat16"))
    slots, angles = table[:, 0] * 16, host.put(normal(rng, (2, 64), "float32"))
    matrix = host.put(normal(rng, (1024, 1024), "bfloat16", scale=1 / 32))

    def chain(wait=lambda result: result):
        h = total = x
        for _ in range(6):
            h, total = wait(tk.add_rms_norm(h, total, weight))
            heads = wait(tk.linear(h, matrix)).view(2, 8, 128)
            q, *_ = wait(tk.rope_append_kv(heads, heads, heads, angles, angles, None, k, v, slots))
            o = wait(tk.decode_attention(q, k, v, table, lengths))
            h = wait(tk.linear(wait(tk.gated_activation(o.view(2, -1), total)), matrix))
        return h

    expected = chain(lambda result: (host.torch.cuda.synchronize(), result)[1])
    result, replay = capture(host, chain)
    differences = host.torch.zeros((), device="cuda")
    for _ in range(3 if pytestconfig.getoption("sanitized") else 3000):
        replay()
        differences += (result != expected).sum()
    assert differences == 0


@pytest.mark.captures
def test_a_cupy_graph_keeps_its_scratch_memory_while_it_lives(get_host, rng):
    host = get_host("cupy-cuda")
    cupy, pool = host.cupy, host.cupy.cuda.MemoryPool()
    values = [normal(rng, (2, 8, 64), "float16"), *with_wide_table(paged(rng, [9000, 700]))]
    arrays = [host.put(array) for array in values]
    assert "merge" in tk.explain(tk.decode_attention, *arrays)
    expected = host.get(out := tk.decode_attention(*arrays))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True):
        tk.decode_attention(*arrays, out=out)
        scratch_bytes = pool.total_bytes()
        _, replay = capture(host, lambda: [tk.decode_attention(*arrays, out=out) for _ in range(3)])
        assert pool.total_bytes() == scratch_bytes
        other = cupy.zeros(scratch_bytes, "u1")
        out[...] = 0
        replay()
        assert not other.any()
        assert_same_bits(host.get(out), expected)

        del other, replay
        gc.collect()
        deadline = time.monotonic() + 20  # CUDA reports a graph's end from a thread of its own.
        while pool.used_bytes() and time.monotonic() < deadline:
            tk.decode_attention(*arrays, out=out)
            cupy.cuda.Device().synchronize()
        assert pool.used_bytes() == 0


def late(host, values):
    """An array that holds poison until a slow kernel on its framework's stream has run."""
    source, target = host.put(values), host.put(np.full_like(values, np.nan))
    copy = tk.compile_kernel(SLOW_COPY, "slow_copy")
    return copy(source, target, values.nbytes, grid=1, block=256), source


@pytest.mark.parametrize("guest", ["torch", "cupy", "jax"])
def test_another_frameworks_array_is_read_once_written(streaming, get_host, nvrtc, guest, rng):
    (host, new_stream), other = streaming, get_host(f"{guest}-cuda")
    x, weight = normal(rng, (4, 64), "float32"), normal(rng, 64, "float32")
    expected = fetch(host, tk.rms_norm(host.put(x), host.put(weight)))
    for _ in range(3):  # The first round's compiling would hide a race.
        with new_stream():
            own = host.put(x)
            pending, _source = late(other, weight)
            assert_same_bits(fetch(host, tk.rms_norm(own, pending)), expected)


@pytest.mark.parametrize("guest", ["torch", "cupy"])
def test_another_framework_reads_its_out_once_it_is_written(streaming, get_host, nvrtc, guest, rng):
    (host, new_stream), other = streaming, get_host(f"{guest}-cuda")
    x = normal(rng, (4, 64), "float32")
    expected = fetch(host, tk.rms_norm(host.put(x)))
    for _ in range(3):
        with new_stream():
            out = other.poisoned(x.shape, "float32")
            pending, _source = late(host, x)
            assert_same_bits(fetch(other, tk.rms_norm(pending, out=out)), expected)


def test_a_producer_is_told_the_stream_of_the_call(streaming, get_host):
    class Recording(Foreign):
        def __dlpack__(self, **options):
            told.append(options["stream"])
            return super().__dlpack__(**options)

    (host, new_stream), told = streaming, []
    weight = get_host("dlpack-cuda").put(np.ones(8, "f"))
    with new_stream():
        tk.rms_norm(host.put(np.ones(8, "f")), Recording(weight.inner, weight.tensor))
        if hasattr(host, "torch"):
            assert told == [host.torch.cuda.current_stream().cuda_stream]
        else:
            assert told == [host.cupy.cuda.get_current_stream().ptr]


@pytest.mark.captures
@pytest.mark.parametrize("guest", ["torch", "cupy", "jax", "dlpack"])
def test_a_capture_takes_another_frameworks_array(streaming, get_host, guest, rng):
    (host, new_stream), x = streaming, normal(rng, (4, 64), "float32")
    other = get_host(f"{guest}-cuda")
    with new_stream():
        arrays = host.put(x), other.put(x[0])
        expected = fetch(host, tk.rms_norm(*arrays))
        result, replay = capture(host, lambda: tk.rms_norm(*arrays))
        replay()
        assert_same_bits(fetch(host, result), expected)


def test_cupy_results_come_from_its_pool(get_host):
    cupy = get_host("cupy-cuda").cupy
    x, pool = cupy.ones((4, 1024), "f"), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        y = tk.rms_norm(x)
    assert pool.used_bytes() == y.nbytes


def test_managed_memory_is_cuda_and_pinned_is_cpu(get_host, rng):
    host, torch, values = (
        get_host("cupy-cuda"),
        get_host("torch-cuda").torch,
        normal(rng, (4, 64), "float32"),
    )
    with host.cupy.cuda.using_allocator(host.cupy.cuda.malloc_managed):
        managed = host.put(values)
    assert_same_bits(
        host.get(tk.rms_norm(managed, host.put(values[0]))),
        host.get(tk.rms_norm(*map(host.put, (values, values[0])))),
    )
    pinned = torch.from_numpy(values).pin_memory()
    assert_same_bits(tk.rms_norm(pinned, values[0]).numpy(), tk.rms_norm(values, values[0]))


def test_mixed_devices_are_refused(get_host):
    torch = get_host("torch-cuda").torch
    with pytest.raises(ValueError, match=r"rms_norm: weight is on cpu, expected cuda:0"):
        tk.rms_norm(torch.ones(2, 8, device="cuda"), torch.ones(8))


def test_arrays_on_another_gpu(get_host, rng):
    host = get_host("torch-cuda")
    if host.torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    x = host.put(normal(rng, (4, 64), "float32"))
    y = tk.rms_norm(x.to("cuda:1"))
    assert y.device.index == 1 and host.torch.cuda.current_device() == 0
    assert_same_bits(host.get(y), host.get(tk.rms_norm(x)))
