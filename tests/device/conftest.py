"""Each test here compiles a kernel, on any machine, and then runs it if there is a GPU."""

import pytest
from hosts import poison

import tvm_kernels as tk
from tvm_kernels._dtypes import numpy_dtype


@pytest.fixture(
    params=[
        pytest.param(False, id="compiles"),
        pytest.param(True, id="runs", marks=pytest.mark.gpu),
    ]
)
def run_kernel(request, get_host, nvrtc):
    """`run_kernel(header, source, *arrays)` gives what the kernel `test` wrote.

    An output is given as (shape, dtype). The variant without a GPU ends once the source has
    compiled for the oldest and the newest architecture that it supports.
    """

    def run(header, source, *arguments, name="test", block=32, grid=1, oldest=80):
        source = f"""#include <tvm_kernels/device/{header}.cuh>
        using namespace tvm_kernels::device;
        {source}"""
        if not request.param:
            assert isinstance(
                tk.compile_kernel(source, name, architectures=[oldest, 90]), tk.Kernel
            )
            raise Compiled
        host = get_host("torch-cuda")
        arrays = [poison(a[0], numpy_dtype(a[1])) if isinstance(a, tuple) else a for a in arguments]
        written = tk.compile_kernel(source, name)(*map(host.put, arrays), grid=grid, block=block)
        return [*map(host.get, written)] if isinstance(written, tuple) else host.get(written)

    return run


class Compiled(Exception):
    pass


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    try:
        return (yield)
    except Compiled:
        return True
