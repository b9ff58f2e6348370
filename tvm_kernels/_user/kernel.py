"""`compile_kernel`, and the callable that it returns."""

import functools
import hashlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._arguments import Argument, Array
from .._frameworks import run
from .._library import exported, include_dir
from .._operator import Operator
from . import cache, nvrtc, signature

_LAUNCH = [*(f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz"), "shared_bytes"]
_OLDEST_ARCHITECTURE = 80


class Kernel:
    """A compiled CUDA kernel; see `compile_kernel`."""

    def __init__(self, name: str, key: str, entries: dict[int, bytes]) -> None:
        images = {architecture: e.split(b"\n", 2)[2] for architecture, e in entries.items()}
        symbol, codes = (line.decode() for line in next(iter(entries.values())).split(b"\n", 2)[:2])
        parameters = signature.parse(codes)
        self._name, self._count = name, len(parameters)
        self._arrays = [i for i, p in enumerate(parameters) if p.alignment]
        self._scalars = [i for i, p in enumerate(parameters) if not p.alignment]
        functions = exported("_bind_kernel")(name, symbol, images, [tuple(p) for p in parameters])
        if not any(p.is_written for p in parameters):
            raise ValueError(f"compile_kernel: {name} has no pointer to write through")
        arguments = [
            Argument(p.name, "input", is_updated=p.is_written)
            if p.alignment
            else Argument(p.name, "option", kind=float if "float" in p.dtype else int)
            for p in (parameters[i] for i in self._arrays + self._scalars)
        ]
        self._op = Operator(
            f"user_{re.sub(r'[^A-Za-z0-9]+', '_', name)}_{key[:12]}".replace("__", "_"),
            [*arguments, *(Argument(size, "option", kind=int) for size in _LAUNCH)],
            functions=tuple(functions),
        )
        # By now tvm_ffi has imported PyTorch, wherever that is installed.
        if sys.modules.get("torch") is not None:
            from .._frameworks import torch_ops

            torch_ops.register(self._op)

    def __call__(
        self,
        *args: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
    ) -> Array | tuple[Array, ...]:
        """Queues the kernel, and returns the array, or the tuple of arrays, that it writes."""
        if len(args) != self._count:
            raise TypeError(f"{self._name}: got {len(args)} arguments, expected {self._count}")
        shape = (*self._three("grid", grid), *self._three("block", block), shared_bytes)
        arrays = tuple([args[i] for i in self._arrays])
        written = run(self._op, arrays, (), (*[args[i] for i in self._scalars], *shape))
        return written[0] if len(written) == 1 else tuple(written)

    def _three(self, name: str, sizes: Any) -> tuple:
        sizes = tuple(sizes) if isinstance(sizes, (tuple, list)) else (sizes,)
        if not 1 <= len(sizes) <= 3:
            raise ValueError(f"{self._name}: {name} is {sizes}, expected one to three sizes")
        return (*sizes, 1, 1)[:3]


def _visible_architectures() -> list[int]:
    try:
        count = exported("_cuda_device_count")()
    except RuntimeError:
        return [_OLDEST_ARCHITECTURE]
    return [exported("_cuda_architecture")(device) for device in range(count)]


def _digest(texts: Sequence[str], folders: Sequence[Path]) -> str:
    digest = hashlib.sha256(repr(texts).encode())
    for folder in folders:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            digest.update(repr((str(path.relative_to(folder)), path.stat().st_size)).encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _load(
    source: str, name: str, flags: tuple[str, ...], targets: tuple[int, ...], key: str
) -> Kernel:
    def build(architecture: int) -> bytes:
        # A cubin for 9.0 runs on no other GPU anyway, so it may as well have `wgmma`.
        options = (f"-arch=sm_{architecture}{'a' * (architecture == 90)}", *flags)
        cubin, symbols = nvrtc.find().compile(source, options, [name, signature.expression(name)])
        return "\n".join([*symbols, ""]).encode() + cubin

    entries = {a: cache.cached(f"{key}.sm_{a}", functools.partial(build, a)) for a in targets}
    return Kernel(name, _digest([key, repr(targets), repr(flags)], []), entries)


def compile_kernel(
    source: str,
    name: str,
    *,
    options: Sequence[str] = (),
    include_dirs: Sequence[str | Path] = (),
    architectures: Sequence[int] | None = None,
) -> Kernel:
    """Compiles a CUDA kernel with NVRTC, for the arrays of any framework.

    Call the result as `kernel(*args, grid=..., block=..., shared_bytes=0)`. It runs on the current
    stream of its first array. A pointer parameter takes a contiguous array of its element type, and
    the others take numbers. Arrays behind pointers that are not const are updated and returned; in
    JAX, use the returned ones.

    Code is cached in `$TVM_KERNELS_CACHE_DIR`, by default `~/.cache/tvm_kernels`.

    Args:
        source: C++17, which may include `<tvm_kernels/device/...>` but no standard header.
        name: The `__global__` function, with template arguments if it has any.
        options: For NVRTC, such as `["-DWIDTH=128"]`.
        include_dirs: Folders of further headers. All files in them are part of the cache's key.
        architectures: As in `[90]`. By default those of the visible GPUs, or 80 without one.

    Raises:
        CompileError: With the compiler's messages, and the lines at fault.
    """
    for argument, value in (("source", source), ("name", name)):
        if not isinstance(value, str):
            raise TypeError(
                f"compile_kernel: {argument} is of type {type(value).__name__}, expected str"
            )
    for argument, values in (("options", options), ("include_dirs", include_dirs)):
        if isinstance(values, (str, Path)):
            raise TypeError(f"compile_kernel: {argument} is {values!r}, expected a list")
    for option in options:
        if re.match(r"-I|--include-path|-arch|--gpu-architecture", option):
            raise ValueError(
                f"compile_kernel: options has {option!r}; use include_dirs or architectures"
            )
    folders = [include_dir(), *(Path(folder).resolve() for folder in include_dirs)]
    standard = [] if any("-std=" in option for option in options) else ["-std=c++17"]
    source += signature.EPILOGUE
    key = _digest([source, name, *options, nvrtc.find().version], folders)
    flags = (*standard, *options, *(f"-I{folder}" for folder in folders))
    return _load(
        source, name, flags, tuple(sorted({*(architectures or _visible_architectures())})), key
    )
