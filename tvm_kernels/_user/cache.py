"""Compiled code on disk. An entry appears by an atomic rename, and starts with a digest of the
rest, so a damaged one counts as absent. A folder that cannot be written only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("TVM_KERNELS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tvm_kernels")


def cached(key: str, produce: Callable[[], bytes]) -> bytes:
    path = folder() / f"{key}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    content = produce()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            staged = Path(staging, path.name)
            staged.write_bytes(hashlib.sha256(content).digest() + content)
            staged.replace(path)
    return content
