"""The fused steps between the layers of a diffusion block.

A layer in the middle of a block, such as a LoRA, can be the first to need a gradient. By then it is
too late for the block's own forward, so each step also has the same arithmetic in PyTorch. That
also takes an update that only broadcasts, as a hook's may.
"""

from typing import Any

import torch

from .. import gate_add_norm_modulate, norm_modulate, residual_gate_add
from .._frameworks.torch_private import addmm_activation
from . import _speed
from ._guards import ACTIVATIONS, are_plain, is_autocast, is_dense, needs_gradient, serves


def is_plain(x: Any, *alike: Any) -> bool:
    """Autocast gives each layer a dtype of its own."""
    return serves(x, *alike) and not is_autocast(x)


def rms_options(norm: Any, x: Any) -> dict[str, Any] | None:
    """The arguments with which `rms_norm` of x is `norm(x)`, if there are any."""
    if isinstance(norm, torch.nn.LayerNorm) or not is_plain(x):
        return None
    weight = norm.weight
    if weight is not None and (weight.dtype not in ACTIVATIONS or weight.device != x.device):
        return None
    if isinstance(norm, torch.nn.RMSNorm):
        shape, rounding = norm.normalized_shape, "once"
    elif norm.bias is None and serves(x, weight):
        # With a weight of another dtype, diffusers' norm would not return x's.
        shape, rounding = norm.dim, "stepwise"
    else:
        return None
    # A channels-first x would come back in another layout, and slow the next convolution.
    if x.shape[-1:] != shape or x.stride(-1) != 1 or needs_gradient(weight):
        return None
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    return {"weight": weight, "eps": eps, "rounding": rounding}


def _options(norm: Any, rounding: str) -> dict[str, Any]:
    kind = "layer" if isinstance(norm, torch.nn.LayerNorm) else "rms"
    return {
        "norm": kind,
        "weight": norm.weight,
        "bias": norm.bias,
        "eps": norm.eps,
        "rounding": rounding,
    }


def _in_rows(x: Any) -> Any:
    """A patch embedding may give channels first, which each sum would pass on to the next block."""
    return x if x.stride(-1) == 1 else x.contiguous()


def add(x: Any, update: Any, gate: Any) -> Any:
    if gate is None or update.shape != x.shape or needs_gradient(x, update, gate):
        return (x + (update if gate is None else update * gate)).type_as(x)
    return residual_gate_add(_in_rows(x), update, gate)


def modulate(x: Any, scale: Any, shift: Any, norm: Any, rounding: str = "stepwise") -> Any:
    options = _options(norm, rounding)
    if needs_gradient(x, scale, shift, options["weight"], options["bias"]):
        h = norm(x.float() if rounding == "once" else x)
        h = h if scale is None else h * (1 + scale)
        return (h if shift is None else h + shift).type_as(x)
    return norm_modulate(x, scale, shift, **options)


def add_modulate(
    x: Any, update: Any, gate: Any, scale: Any, shift: Any, norm: Any, rounding: str = "stepwise"
) -> tuple[Any, Any]:
    """The modulated sum, and the sum."""
    options = _options(norm, rounding)
    inputs = x, update, gate, scale, shift, options["weight"], options["bias"]
    if update.shape != x.shape or needs_gradient(*inputs):
        x = add(x, update, gate)
        return modulate(x, scale, shift, norm, rounding), x
    return gate_add_norm_modulate(_in_rows(x), update, gate, scale, shift, **options)


def linear_gelu(parent: Any, name: str, approximate: str, x: Any) -> Any:
    """GELU of what a child gives for x, in one kernel, or else NotImplemented."""
    if not (
        addmm_activation and approximate == "tanh" and are_plain(parent, {name: torch.nn.Linear})
    ):
        return NotImplemented
    weight, bias = getattr(parent, name).weight, getattr(parent, name).bias
    if not (all(is_dense(part) for part in (x, weight, bias)) and is_plain(x, weight, bias)):
        return NotImplemented
    if not _speed.wins_gelu_epilogue(x):
        return NotImplemented
    rows = addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T, use_gelu=True)
    return rows.view(*x.shape[:-1], weight.shape[0])
