"""The C and C++ examples, built against the installed CMake package."""

import shutil
from pathlib import Path

import hosts
import pytest
import tvm_ffi
from programs import ROOT, run

import tvm_kernels as tk


@pytest.fixture
def build(needs, tmp_path):
    with needs():
        if not shutil.which("cmake"):
            raise hosts.Unavailable("cmake is not installed")

    def build(example, program):
        packages = (
            f"-Dtvm_kernels_DIR={tk.cmake_dir()}",
            f"-Dtvm_ffi_ROOT={Path(tvm_ffi.__file__).parent}",
        )
        run("cmake", "-S", ROOT / "examples" / example, "-B", tmp_path, "-G", "Ninja", *packages)
        run("cmake", "--build", tmp_path)
        linked = run("ldd", tmp_path / program)
        assert "not found" not in linked and "libpython" not in linked and "libtorch" not in linked
        return tmp_path / program

    return build


def test_plain_c(build):
    assert run(build("c", "rms_norm")).splitlines() == [
        "0.8485 11.3137",
        "-0.8485 11.3137",
        "ValueError: rms_norm: weight has shape [1], expected [2] (the last axis of x)",
    ]


def test_cpp_on_the_cpu(build):
    assert "right on the CPU" in run(build("cpp", "decode_step"), CUDA_VISIBLE_DEVICES="")


def test_cpp_in_a_cuda_graph(build, gpu):
    assert "right on the GPU, from a graph" in run(build("cpp", "decode_step"))
