"""NVRTC through ctypes. NVIDIA's own bindings pin a CUDA version, which PyTorch pins too."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


class CompileError(RuntimeError):
    """The source did not compile. The message holds the compiler's, with the lines at fault."""


def _installations() -> Iterator[tuple[Path, Path]]:
    """(libraries, headers) of NVIDIA's wheels, and then of a toolkit."""
    for packages in map(Path, sys.path):
        yield packages / "nvidia/cuda_nvrtc/lib", packages / "nvidia/cuda_runtime/include"
        yield packages / "nvidia/cu13/lib", packages / "nvidia/cu13/include"
    for toolkit in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if toolkit:
            yield from ((Path(toolkit, lib), Path(toolkit, "include")) for lib in ("lib64", "lib"))


class Nvrtc:
    def __init__(self, library: Path, headers: Path) -> None:
        for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))  # NVRTC opens it by name.
        self._library = ctypes.CDLL(str(library))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        self.headers = headers
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        # NVRTC does not tell its patch release, but the library's size does.
        self.version = f"{major.value}.{minor.value}+{library.stat().st_size}"

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise CompileError(self._library.nvrtcGetErrorString(status).decode())

    def _fetch(self, program: Any, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def _lowered(self, program: Any, expression: str) -> str:
        name = ctypes.c_char_p()
        self._call("GetLoweredName", program, expression.encode(), ctypes.byref(name))
        return (name.value or b"").decode()

    def compile(
        self, source: str, options: Sequence[str], expressions: Sequence[str]
    ) -> tuple[bytes, list[str]]:
        """A cubin, and the symbol of each expression that names a kernel."""
        program = ctypes.c_void_p()
        self._call(
            "CreateProgram", ctypes.byref(program), source.encode(), b"source", 0, None, None
        )
        try:
            for expression in expressions:
                self._call("AddNameExpression", program, expression.encode())
            flags = [flag.encode() for flag in (*options, f"-I{self.headers}")]
            self._call(
                "CompileProgram", program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
            )
            return self._fetch(program, "CUBIN"), [self._lowered(program, e) for e in expressions]
        except CompileError as error:
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"compile_kernel: {error}\n{log}") from None
        finally:
            self._call("DestroyProgram", ctypes.byref(program))


@functools.cache
def find() -> Nvrtc:
    for libraries, headers in _installations():
        found = sorted(libraries.glob("libnvrtc.so.*"))
        if found and (headers / "cuda_fp8.h").exists():
            return Nvrtc(found[0], headers)
    raise RuntimeError(
        "compile_kernel: NVRTC and the CUDA headers were not found. Install tvm_kernels' extra "
        "`nvrtc`, or set CUDA_HOME"
    )
