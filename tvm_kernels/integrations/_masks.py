"""Turns the mask of a decode step into a page table, with no wait for the device.

A float mask may hold a bias, and reading it would stall the host. So the masks that transformers
itself makes get a mark, which also lets all layers share one table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class _Mark(NamedTuple):
    version: int
    slots: dict[int, tuple[Any, Any]]  # By the number of KV heads.


def marked(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What `create` returns. It hands a caller's 4-D mask back as it is, and that gets no mark."""
    mask = create(*args, **kwargs)
    if torch.compiler.is_compiling() or type(mask) is not torch.Tensor:
        return mask
    if mask.ndim != 4 or mask.shape[2] != 1 or any(mask is x for x in (*args, *kwargs.values())):
        return mask
    if mask.is_inference():  # It would not count the writes to it.
        with torch.inference_mode(False):
            mask = mask.clone()
    mask._tvm_kernels_mark = _Mark(mask._version, {})
    return mask


def mark_of(mask: Any) -> _Mark | None:
    """None unless `mask` is still as transformers made it."""
    mark = None if torch.compiler.is_compiling() else getattr(mask, "_tvm_kernels_mark", None)
    return mark if mark is not None and mark.version == mask._version else None


def seen_slots(mask: Any, mark: _Mark | None, batch: int, heads: int) -> tuple[Any, Any]:
    """A page table and lengths for pages of one token, so that any pattern works."""
    known = {} if mark is None else mark.slots
    if heads not in known:
        seen = mask[:, 0, 0].expand(batch, -1)
        seen = seen == 0 if seen.is_floating_point() else seen
        first = torch.arange(batch, device=mask.device)[:, None] * (heads * seen.shape[1])
        known[heads] = first + (~seen).to(torch.uint8).argsort(dim=1, stable=True), seen.sum(1)
    return known[heads]
