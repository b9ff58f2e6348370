"""Finds and loads the shared library.

Importing tvm_ffi imports PyTorch wherever that is installed, so it waits for the first call.
"""

import functools
import numbers
import sys
from pathlib import Path
from typing import Any

_LIBRARY = Path("lib", "libtvm_kernels.so")


@functools.cache
def _installed(relative: Path) -> Path:
    beside = Path(__file__).resolve().parent / relative
    if beside.exists():
        return beside
    # This is a source checkout or an editable install, and the built files lie elsewhere.
    from importlib import metadata

    for distribution in metadata.distributions(name="tvm_kernels"):
        path = Path(str(distribution.locate_file("tvm_kernels" / relative)))
        if path.exists():
            return path
    raise RuntimeError(f"{beside} is missing. Build it with `pip install .` in the source folder")


def library_path() -> Path:
    """The shared library, for `tvm_ffi.load_module` and for C and C++ hosts."""
    return _installed(_LIBRARY)


def include_dir() -> Path:
    """The folder to put on the include path for `<tvm_kernels/...>`."""
    return _installed(Path("include"))


def cmake_dir() -> Path:
    """The folder of the CMake package, for `-Dtvm_kernels_DIR=`."""
    return _installed(Path("lib", "cmake", "tvm_kernels"))


@functools.cache
def _module() -> Any:
    import tvm_ffi

    module = tvm_ffi.load_module(library_path())
    if (torch_core := sys.modules.get("torch._C")) is not None:
        module.get_function("_follow_torch_threads")(torch_core.__file__)
    return module


@functools.cache
def exported(name: str) -> Any:
    """The library's function of that name."""
    return _module().get_function(name)


def set_num_threads(n: int) -> None:
    """Sets how many threads the CPU back end may use. No result depends on it."""
    if not isinstance(n, numbers.Integral):
        raise TypeError(f"set_num_threads: n is {n!r}, expected an integer")
    exported("set_num_threads")(n)


def get_num_threads() -> int:
    """How many threads the CPU back end may use.

    Until it is set, that is PyTorch's count, or without PyTorch OpenMP's. After a fork it is 1.
    """
    return exported("get_num_threads")()
