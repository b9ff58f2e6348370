"""Turns transformers' masks into what the kernels take best.

A float mask may hold a bias, and reading it would stall every step. So the masks that transformers
itself makes get a mark, which also lets all layers share what is derived from them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .passes import shared


class Mark(NamedTuple):
    version: int
    derived: dict[Any, Any]


def marked(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What `create` returns. It hands a caller's 4-D mask back as it is, and that gets no mark."""
    mask = create(*args, **kwargs)
    if torch.compiler.is_compiling() or type(mask) is not torch.Tensor:
        return mask
    if mask.ndim != 4 or any(mask is x for x in (*args, *kwargs.values())):
        return mask
    if mask.stride(2) == 0 and mask.shape[2] > 1:  # Already a mask of keys alone.
        return mask
    if mask.is_inference():  # It would not count the writes to it.
        with torch.inference_mode(False):
            mask = mask.clone()
    mask._tvm_kernels_mark = Mark(mask._version, {})
    return mask


def mark_of(mask: Any) -> Mark | None:
    """None unless `mask` is still as transformers made it."""
    mark = None if torch.compiler.is_compiling() else getattr(mask, "_tvm_kernels_mark", None)
    return mark if mark is not None and mark.version == mask._version else None


def _seen(mask: Any) -> Any:
    return mask == 0 if mask.is_floating_point() else mask


def _slots(mask: Any, batch: int, step: int) -> tuple[Any, Any]:
    seen = _seen(mask[:, 0, 0].expand(batch, -1))
    length = seen.shape[1]
    slots = torch.arange(length, device=mask.device)
    slots = torch.arange(batch, device=mask.device)[:, None] * step + slots
    # Hidden keys land in a spare first column. A sort would take long to compile.
    table = slots.new_zeros(batch, 1 + length).scatter_(1, seen.cumsum(1) * seen, slots)
    return table[:, 1:], seen.sum(1)


def seen_slots(mask: Any, mark: Mark | None, batch: int, step: int) -> tuple[Any, Any]:
    """A decode step's page table and lengths, for pages of one token, so that any pattern works.

    Sequences start `step` pages apart.
    """
    if mark is not None:
        if step not in mark.derived:
            mark.derived[step] = _slots(mask, batch, step)
        return mark.derived[step]
    # For a static cache, `generate` makes the mask outside the stack.
    is_traced = torch.compiler.is_compiling()
    if not is_traced and mask.is_inference():
        return _slots(mask, batch, step)
    key = step, 0 if is_traced else mask._version
    return shared("slots", mask, key, lambda: _slots(mask, batch, step))


def for_prefill(mask: Any, window: int | None) -> dict[str, Any]:
    """The options of `attention` that hide what `mask` does, and let it skip hidden blocks.

    The host waits for the device once, as it has when transformers made the mask.
    """
    mark = mark_of(mask)
    if mark is None or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return {"mask": mask}
    if ("prefill", window) not in mark.derived:
        mark.derived["prefill", window] = _simplified(mask, window)
    # The mark must not hold its own mask, or only the garbage collector could free it.
    return mark.derived["prefill", window] or {"mask": mask}


def _simplified(mask: Any, window: int | None) -> dict[str, Any] | None:
    seen, (queries, length) = _seen(mask), mask.shape[2:]
    band = seen.new_ones(queries, length).tril(length - queries)
    band = band if window is None else band.triu(length - queries - window + 1)
    keys = seen.any(2, keepdim=True)
    facts = (seen == band & keys).all(), keys.all(), seen.any(3).all()
    is_band, is_unpadded, all_see_some = torch.stack(facts).tolist()
    # Under a float mask, a query that sees nothing gets the mean of all values, and not zeros.
    if not is_band or (mask.is_floating_point() and not all_see_some):
        return None
    return {"causal": True, "window": window, "mask": None if is_unpadded else keys}
