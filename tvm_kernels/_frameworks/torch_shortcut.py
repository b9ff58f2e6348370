"""The usual eager call, made by the library: in Python, its steps cost more than the launch.

csrc/ffi/torch_shortcut.cc says what it does with these parts. If PyTorch lacks one, every call
takes the general path, which gives the same results.
"""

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


def _empty_beside(first: Any, shape: tuple, strides: tuple, dtype: Any) -> Any:
    return first.new_empty_strided(shape, strides, dtype=dtype)


def _torch_parts() -> dict[str, Any]:
    return {
        "library": torch._C.__file__,
        "exchange": getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        "plain": PLAIN,
        "find_dtype": vars(torch).get,
        "watchers": torch_private.WATCHERS,
        "forward_ad": forward_ad,
        "is_neg": torch.Tensor.is_neg,
        "storage_offset": torch.Tensor.storage_offset,
        "empty_beside": _empty_beside,
        "empty_on_cpu": torch_private.direct_allocator("cpu"),
        "empty_on_current_gpu": torch_private.direct_allocator("cuda"),
        "increment_version": torch_private.increment_version,
    }


def _rules(op: Operator) -> tuple:
    """Each with its arguments' positions, and its layout when those are attributes left at None."""
    return tuple(
        (rule, at, rule(*[None] * len(at)) if all(i >= len(op.inputs) for i in at) else None)
        for rule, at in op.declared_rules
    )


def bind_shortcut(op: Operator, general: Runner) -> Runner:
    """For calls whose first array is a plain tensor. It is `general` if there is no shortcut."""
    if torch_private.WATCHERS is None:
        return general
    parts = SimpleNamespace(**_torch_parts(), general=general, shortcut=general)
    parts.rules, parts.updated, parts.has_scratch = _rules(op), op.updated, op.scratch is not None
    parts.unwanted, parts.large_result = Unwanted, LARGE_RESULT
    bind = exported("_bind_torch_shortcut")
    bind.release_gil = False
    bind(op.function, op.checker, parts)
    return parts.shortcut
