"""The usual eager call, made by the library: in Python, its steps cost more than the launch.

csrc/ffi/torch_shortcut.cc says what it does with these parts. If PyTorch lacks one, every call
takes the general path, which gives the same results.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from .._arguments import Unwanted
from .._dry_run import LARGE_RESULT
from .._library import exported
from .._operator import Operator, Runner
from . import torch_private

PLAIN = (torch.Tensor, torch.nn.Parameter)

#: The releases with which csrc/ffi/torch_direct.cc has passed the tests.
_TESTED_RELEASES = ("2.11.0", "2.13.0")


def _empty_beside(first: Any, shape: tuple, strides: tuple, dtype: Any) -> Any:
    return first.new_empty_strided(shape, strides, dtype=dtype)


def _stable_parts() -> dict[str, Any]:
    return {
        "is_direct": False,
        "find_dtype": vars(torch).get,
        "watchers": torch_private.WATCHERS,
        "is_neg": torch.Tensor.is_neg,
        "storage_offset": torch.Tensor.storage_offset,
        "empty_beside": _empty_beside,
        "empty_on_cpu": torch_private.quick_allocator("cpu"),
        "empty_on_current_gpu": torch_private.quick_allocator("cuda"),
    }


def _ways(example: Any) -> Iterator[dict[str, Any]]:
    """The parts of each way that the library may take to this PyTorch, the fastest first."""
    shared = {
        "library": torch._C.__file__,
        "exchange": getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        "plain": PLAIN,
        "forward_ad": forward_ad,
        "increment_version": torch_private.increment_version,
    }
    is_tested = torch.__version__.partition("+")[0] in _TESTED_RELEASES
    if is_tested and (keys := torch_private.watching_keys()):
        yield shared | {"is_direct": True, "watching_keys": keys, "example": example}
    yield shared | _stable_parts()


def _rules(op: Operator) -> tuple:
    """Each with its arguments' positions, and its layout when those are attributes left at None."""
    return tuple(
        (rule, at, rule(*[None] * len(at)) if all(i >= len(op.inputs) for i in at) else None)
        for rule, at in op.declared_rules
    )


def bind_shortcut(op: Operator, example: Any, general: Runner) -> tuple[Runner, str]:
    """For calls whose first array is a plain tensor, as `example` is. Also says what it found."""
    if torch_private.WATCHERS is None:
        return general, "through the dispatcher, as this PyTorch lacks a name that we use"
    bind = exported("_bind_torch_shortcut")
    bind.release_gil = False
    for way in _ways(example):
        parts = SimpleNamespace(**way, general=general, shortcut=None, unwanted=Unwanted)
        parts.rules, parts.updated, parts.has_scratch = _rules(op), op.updated, bool(op.scratch)
        parts.large_result = LARGE_RESULT
        bind(op.function, op.checker, parts)
        if parts.shortcut:
            route = "C++ functions (a tested release)" if parts.is_direct else "stable interfaces"
            return parts.shortcut, f"in the library, through PyTorch's {route}"
    return general, "through Python, as this PyTorch lacks the exchange table or a stable call"
