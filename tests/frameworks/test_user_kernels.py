import numpy as np
import pytest
from harness import normal
from programs import ROOT, python

import tvm_kernels as tk
from tvm_kernels._user import kernel as user_kernel
from tvm_kernels._user.nvrtc import Nvrtc

pytestmark = pytest.mark.usefixtures("nvrtc")

AXPY = """
template <int kSign>
__global__ void axpy(const float* __restrict__ x, float a, float* y, short n) {
  extern __shared__ float unused[];
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i < n) y[i] += kSign * a * x[i];
}"""
LAUNCH = {"grid": (1, 4), "block": 32}


@pytest.fixture
def compiles(monkeypatch, tmp_path, nvrtc):
    """How often NVRTC has run, with an empty cache and nothing kept in memory."""
    monkeypatch.setenv("TVM_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(user_kernel, "_load", user_kernel._load.__wrapped__)
    monkeypatch.setattr(user_kernel, "Kernel", lambda name, key, entries: entries)
    calls, real = [], Nvrtc.compile
    monkeypatch.setattr(Nvrtc, "compile", lambda *args: (calls.append(1), real(*args))[1])
    return calls


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["torch", "cupy", "jax", "dlpack"])
def test_every_framework(get_host, framework, rng):
    host, (x, y) = get_host(f"{framework}-cuda"), normal(rng, (2, 100), "float32")
    result = tk.compile_kernel(AXPY, "axpy<-1>")(
        host.put(x), 2, host.put(y), 100, **LAUNCH, shared_bytes=90000
    )
    np.testing.assert_array_equal(host.get(result), y - 2 * x)


def test_under_torch_compile(get_host, gpu):
    torch, kernel = get_host("torch-cuda").torch, tk.compile_kernel(AXPY, "axpy<1>")
    x = torch.arange(100.0, device="cuda")
    compiled = torch.compile(lambda a: kernel(a, 3.0, a + 1, 100, **LAUNCH) * 2, fullgraph=True)
    assert torch.equal(compiled(x), 8 * x + 2)


@pytest.mark.parametrize(
    "header", sorted(path.name for path in (ROOT / "include/tvm_kernels/device").iterdir())
)
def test_each_header_compiles_alone(header):
    source = f"#include <tvm_kernels/device/{header}>\n__global__ void one(int* x) {{ *x = 1; }}"
    assert isinstance(tk.compile_kernel(source, "one", architectures=[80, 89, 90, 120]), tk.Kernel)


def test_the_limits_of_a_signature():
    def compiled(pointers, numbers):
        parameters = ", ".join(["int*"] * pointers + ["int"] * numbers)
        return tk.compile_kernel(f"__global__ void f({parameters}) {{}}", "f", architectures=[90])

    assert isinstance(compiled(16, 16), tk.Kernel)
    for pointers, numbers in ((17, 0), (1, 32), (0, 1)):
        with pytest.raises(ValueError, match="expected at most 32 and 1 to 16"):
            compiled(pointers, numbers)


def test_a_compile_error_shows_the_line():
    with pytest.raises(
        tk.CompileError, match=r'source\(3\): error: identifier "two" is undefined\s+\*x = two;'
    ):
        tk.compile_kernel("\n__global__ void f(int* x) {\n*x = two;\n}", "f")
    with pytest.raises(tk.CompileError, match='identifier "g" is undefined'):
        tk.compile_kernel("__global__ void f(int* x) {}", "g")
    with pytest.raises(tk.CompileError, match="a parameter is a pointer, an integer"):
        tk.compile_kernel("__global__ void f(int* x, float2 y) {}", "f")


def test_arguments_are_checked():
    kernel, x, y = tk.compile_kernel(AXPY, "axpy<1>"), np.ones(8, "f"), np.ones(8, "f")
    for arguments, kind, message in [
        ((x, 1, y), TypeError, "got 3 arguments, expected 4"),
        ((x.astype("d"), 1, y, 8), TypeError, "argument_0 has dtype float64, expected float32"),
        ((x, 1, y[::2], 4), ValueError, "argument_2 is strided"),
        ((x, 1, y, 2**15), ValueError, "argument_3 is 32768, expected -32768 to 32767"),
        ((x[1:], 1, x[:-1], 7), ValueError, "argument_2 overlaps argument_0"),
        ((x, 1, y, 8), ValueError, "the arrays are on cpu, expected a CUDA device"),
    ]:
        with pytest.raises(kind, match=message):
            kernel(*arguments, **LAUNCH)


def test_the_cache_follows_all_that_changes_the_code(compiles, tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    header, source = (
        tmp_path / "own/value.h",
        '#include "value.h"\n__global__ void f(int* x) { *x = V; }',
    )
    header.write_text("#define V 1")

    def build(text=source, **options):
        return tk.compile_kernel(
            text, "f", include_dirs=[header.parent], **{"architectures": [80], **options}
        )

    first = build()
    assert build() == first and len(compiles) == 1
    build(source + "\n"), build(options=["-DOTHER"]), build(architectures=[90])
    header.write_text("#define V 2")
    assert build() != first and len(compiles) == 5
    monkeypatch.setattr(user_kernel.nvrtc.find(), "version", "another")
    build()
    assert len(compiles) == 6


def test_a_torn_or_unwritable_cache_only_costs_a_compile(compiles, tmp_path, monkeypatch):
    first = tk.compile_kernel(AXPY, "axpy<1>")
    (entry,) = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    for torn in (b"", whole[: len(whole) // 2], whole[:-1] + b"?"):
        entry.write_bytes(torn)
        assert tk.compile_kernel(AXPY, "axpy<1>") == first and entry.read_bytes() == whole
    monkeypatch.setenv("TVM_KERNELS_CACHE_DIR", str(entry / "below a file"))
    assert tk.compile_kernel(AXPY, "axpy<1>") == first and len(compiles) == 5


RACE = """
import os, sys
from tvm_kernels._user.cache import cached
for _ in range(3):
    os.fork()
for i in range(150):
    content = bytes([i]) * 300_000
    if cached(str(i), lambda: content) != content:
        print("wrong")
sys.stdout.write("done\\n")
"""


def test_processes_share_the_cache(tmp_path):
    assert python("-c", RACE, TVM_KERNELS_CACHE_DIR=str(tmp_path)).split() == ["done"] * 8
    assert len(list(tmp_path.iterdir())) == 150


def test_the_tutorial(torch_host):
    on_gpu, hidden = torch_host.device == "cuda", {"CUDA_VISIBLE_DEVICES": ""}
    output = python(
        ROOT / "examples/softmax_kernel.py", status=0 if on_gpu else 1, **({} if on_gpu else hidden)
    )
    assert ("agrees with PyTorch" if on_gpu else "The kernel compiled") in output
