"""The CUDA build on systems and GPUs that are newer than its compiler. Each builds one kernel."""

import os
import re
import shutil
import sys

import hosts
import pytest
from programs import ROOT, run

PROJECT = f"""
cmake_minimum_required(VERSION 3.26)
project(one_kernel LANGUAGES CXX)
include("{ROOT}/cmake/Nvcc.cmake")
add_library(kernel OBJECT kernel.cu)
"""

KERNEL = """
#include <cmath>
__global__ void kernel(float* x) { *x = rsqrtf(*x) + rsqrt(double(*x)) + sinpif(*x); }
"""

# What glibc 2.42 adds to this header, which is included once for each type.
MATHCALLS = """
#include_next <bits/mathcalls.h>
__MATHCALL (rsqrt,, (_Mdouble_ __x));
"""


@pytest.fixture
def tools_python(needs):
    """The interpreter that has nvcc's wheels, if ./run has made one."""
    python = ROOT / "build/tools/bin/python"
    with needs():
        if not shutil.which("cmake") or not (python.exists() or shutil.which("nvcc")):
            raise hosts.Unavailable("cmake or nvcc is not installed")
    return python if python.exists() else sys.executable


def with_gpus(folder, *capabilities):
    """A PATH on which nvidia-smi lists these."""
    lines = "".join(f"echo {capability}\n" for capability in capabilities)
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("gpus", "wanted", "chosen"),
    [
        ((), "", "80-real;90"),
        (("7.5",), "", "80-real;90"),
        (("12.0", "8.6", "8.6", "9.0"), "", "86-real;90-real;120"),
        (("13.0",), "", "100-virtual"),
        (("8.7", "8.9"), "", "86-virtual;89"),
        (("9.0",), "80-virtual;90a;140-real;all", "80-virtual;90a;100-virtual;all"),
    ],
)
def test_the_choice_of_architectures(tools_python, tmp_path, gpus, wanted, chosen):
    known = (75, 80, 86, 89, 100, 90, *[120] * ("12.0" in gpus))
    (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho {' '.join(f'compute_{n}' for n in known)}\n")
    (tmp_path / "nvcc").chmod(0o755)
    (tmp_path / "script.cmake").write_text(
        "cmake_minimum_required(VERSION 3.26)\n"
        f'include("{ROOT}/cmake/Architectures.cmake")\n'
        f'choose_architectures(chosen "{tmp_path}/nvcc" "{wanted}")\nmessage("<${{chosen}}>")\n'
    )
    assert f"<{chosen}>" in run(
        "cmake", "-P", tmp_path / "script.cmake", PATH=with_gpus(tmp_path, *gpus)
    )


def test_a_newer_glibc_and_an_unknown_gpu(tools_python, tmp_path):
    (tmp_path / "newer/bits").mkdir(parents=True)
    (tmp_path / "newer/bits/mathcalls.h").write_text(MATHCALLS)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "kernel.cu").write_text(KERNEL)
    headers, build = f"-isystem={tmp_path}/newer", tmp_path / "build"
    output = run(
        *(
            "cmake",
            "-S",
            tmp_path,
            "-B",
            build,
            "-G",
            "Ninja",
            f"-DPython_EXECUTABLE={tools_python}",
        ),
        CUDAFLAGS=headers,
        PATH=with_gpus(tmp_path, "99.0"),
    )
    assert re.search(r"CUDA architectures: \d+-virtual\n", output)
    run("cmake", "--build", build)

    nvcc = re.search(r"CMAKE_CUDA_COMPILER:\w+=(.*)", (build / "CMakeCache.txt").read_text())[1]
    if re.search(r"release 13\.[01]|release 12", run(nvcc, "--version")):
        alone = (nvcc, "-allow-unsupported-compiler", headers, "-c", "kernel.cu")
        assert "exception specification" in run(*alone, status=2, cwd=tmp_path)
