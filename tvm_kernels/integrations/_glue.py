"""The fused steps between the layers of a diffusion block.

A layer in the middle of a block, such as a LoRA, can be the first to need a gradient. By then it is
too late for the block's own forward, so each step also has the same arithmetic in PyTorch.
"""

from typing import Any

import torch

from .. import gate_add_norm_modulate, norm_modulate, residual_gate_add
from ._guards import needs_gradient


def _options(norm: Any, rounding: str) -> dict[str, Any]:
    kind = "layer" if isinstance(norm, torch.nn.LayerNorm) else "rms"
    return {
        "norm": kind,
        "weight": norm.weight,
        "bias": norm.bias,
        "eps": norm.eps,
        "rounding": rounding,
    }


def add(x: Any, update: Any, gate: Any) -> Any:
    if needs_gradient(x, update, gate):
        return (x + (update if gate is None else update * gate)).type_as(x)
    return residual_gate_add(x, update, gate)


def modulate(x: Any, scale: Any, shift: Any, norm: Any, rounding: str = "stepwise") -> Any:
    options = _options(norm, rounding)
    if needs_gradient(x, scale, shift, options["weight"], options["bias"]):
        h = norm(x.float() if rounding == "once" else x)
        return (h if scale is None else h * (1 + scale) + shift).type_as(x)
    return norm_modulate(x, scale, shift, **options)


def add_modulate(
    x: Any, update: Any, gate: Any, scale: Any, shift: Any, norm: Any, rounding: str = "stepwise"
) -> tuple[Any, Any]:
    """The modulated sum, and the sum."""
    options = _options(norm, rounding)
    if needs_gradient(x, update, gate, scale, shift, options["weight"], options["bias"]):
        x = add(x, update, gate)
        return modulate(x, scale, shift, norm, rounding), x
    return gate_add_norm_modulate(x, update, gate, scale, shift, **options)
