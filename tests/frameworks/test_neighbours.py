"""The library shares a process with frameworks. It follows their settings where it should, and
leaves their arithmetic alone."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import python

import tvm_kernels as tk

# Each runs in a process of its own, where OpenMP's workers have yet to start.
SUBNORMALS = """
import numpy as np, torch, tvm_kernels as tk
torch.set_num_threads(4)
tiny, ones = np.full((512, 1024), 1e-39, "f"), np.ones(1024, "f")
twice = (tiny + tiny).view("i")
def is_exact(y):
    return bool((np.asarray(y).view("i") == twice).all())
"""

STARTED_UNDER_JAX = """
import jax
jax.config.update("jax_cpu_enable_async_dispatch", False)
assert is_exact(tk.residual_gate_add(*map(jax.numpy.asarray, (tiny, tiny, ones))))
assert is_exact(torch.from_numpy(tiny) + torch.from_numpy(tiny))
"""

STARTED_FLUSHING = """
x = torch.from_numpy(tiny)
torch.set_flush_denormal(True)
assert not (x + x).view(torch.int32).any()
for count in (1, 4):
    tk.set_num_threads(count)
    assert is_exact(tk.residual_gate_add(tiny, tiny, ones))
assert not (x + x).view(torch.int32).any()
"""


@pytest.mark.parametrize("script", [STARTED_UNDER_JAX, STARTED_FLUSHING], ids=["jax", "torch"])
def test_flushing_subnormals_is_neither_taken_on_nor_passed_on(get_host, script):
    get_host("torch-cpu"), get_host("jax-cpu")
    python("-c", SUBNORMALS + script, JAX_PLATFORMS="cpu")


THREAD_COUNTS = """
import numpy as np, torch, tvm_kernels as tk
from concurrent.futures import ThreadPoolExecutor
x = np.ones((512, 1024), "f")
for count in (1, 3):
    torch.set_num_threads(count)
    for array in (x, torch.from_numpy(x)):
        with ThreadPoolExecutor(1) as pool:
            assert f", {count} thread" in pool.submit(tk.explain, tk.rms_norm, array).result()
tk.set_num_threads(5)
assert tk.get_num_threads() == 5 and torch.get_num_threads() == 3
"""


def test_pytorchs_thread_count_holds_on_every_thread(get_host):
    get_host("torch-cpu")
    python("-c", THREAD_COUNTS)


def test_a_thread_without_a_cuda_context_is_left_without(get_host, gpu):
    x = get_host("torch-cuda").put(np.full((4, 64), 3, "f"))
    y = x.clone()

    def context_after_call():
        tk.rms_norm(x, eps=0, out=y)
        context = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(context_after_call).result() is None
    assert (abs(y - 1) < 1e-6).all() and context_after_call()
