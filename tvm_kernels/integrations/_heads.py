"""The steps between the projections of a diffusion model's attention: norm, rotation, attention.

As in `_glue`, a projection can be the first to need a gradient, so each also has PyTorch's way.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from .. import attention, rope
from . import _speed
from ._glue import rms_options
from ._guards import are_plain, needs_gradient, serves
from ._swap import is_replaced

_SDPA = functional.scaled_dot_product_attention
_IS_PYTORCHS = inspect.isbuiltin(_SDPA)


class Rotation(NamedTuple):
    """Each table is `[B or 1, S, H or 1, D / 2]`."""

    cos: Any
    sin: Any
    interleaved: bool = True

    def of(self, tokens: slice) -> "Rotation":
        return Rotation(self.cos[:, tokens], self.sin[:, tokens], self.interleaved)

    def padded(self, before: int, after: int) -> "Rotation":
        """With more tokens, which do not turn."""
        sides = (0, 0, 0, 0, before, after)
        cos, sin = functional.pad(self.cos, sides, value=1.0), functional.pad(self.sin, sides)
        return Rotation(cos, sin, self.interleaved)


def _rotated(x: Any, rotation: Rotation) -> Any:
    cos, sin, interleaved = rotation
    if serves(x) and not needs_gradient(cos, sin):
        return rope(x, cos, sin, interleaved=interleaved, rounding="stepwise")
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, dim=-1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
    return turned.flatten(-2).type_as(x)


def is_ours(attn: Any, norm_name: str) -> bool:
    """Whether a norm runs on this library, and nothing else sees its call."""
    norm = getattr(attn, norm_name)
    return norm is not None and is_replaced(norm) and are_plain(attn, {norm_name: type(norm)})


def heads(attn: Any, norm_name: str, x: Any, rotation: Rotation | None) -> Any:
    """Normalised and rotated, as `[B, S, H, D]`. For a norm across heads, x is `[B, S, H * D]`."""

    def split(x: Any) -> Any:
        return x if x.ndim == 4 else x.unflatten(-1, (attn.heads, -1))

    norm: Any = getattr(attn, norm_name) if norm_name else None
    if rotation is None:
        return split(x if norm is None else norm(x))
    cos, sin, interleaved = rotation
    options = rms_options(norm, x) if norm_name and is_ours(attn, norm_name) else None
    if options is None or options["weight"] is None or needs_gradient(cos, sin):
        return _rotated(split(x if norm is None else norm(x)), rotation)
    fused = {f"norm_{name}": options[name] for name in ("weight", "rounding")}
    return rope(
        split(x),
        cos,
        sin,
        interleaved=interleaved,
        rounding="stepwise",
        eps=options["eps"],
        **fused,
    )


def _is_sdpa_watched(attn: Any, q: Any) -> bool:
    """SageAttention's users replace PyTorch's function. diffusers' layer skipping intercepts it, in
    a mode that it wraps around the forward."""
    if functional.scaled_dot_product_attention is not _SDPA or not _IS_PYTORCHS:
        return True
    return "forward" in attn.__dict__ and (
        torch.compiler.is_compiling() or torch.overrides.has_torch_function((q,))
    )


def attend(attn: Any, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    """`[B, S, H * D]` from `[B, S, H, D]`."""
    if mask is not None and mask.shape == (q.shape[0], k.shape[1]):
        mask = mask[:, None, None]
    is_served = serves(q, k, v) and not needs_gradient(mask)
    is_faster = _speed.wins_attention(q) and not _speed.suits_cudnn(q, k, mask)
    if is_served and is_faster and not _is_sdpa_watched(attn, q):
        o: Any = attention(q, k, v, mask=mask)
        return o.flatten(2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    result = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    return result.transpose(1, 2).flatten(2)
