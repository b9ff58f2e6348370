"""Runs diffusers' LTX-Video, Wan and Flux transformers on this library."""

import inspect
from typing import Any

import torch

from .. import timestep_embedding
from ..nn import RMSNorm
from . import _blocks
from ._patch import Patch, class_in, modules_of, serves

__all__ = ["Patch", "patch"]

_ATTENTIONS = ("LTXAttention", "WanAttention", "FluxAttention")


def _timesteps(module: Any, timesteps: Any) -> Any:
    if timesteps.device.type not in ("cpu", "cuda"):
        return NotImplemented
    options = {
        name: getattr(module, name) for name in ("flip_sin_to_cos", "downscale_freq_shift", "scale")
    }
    return timestep_embedding(timesteps, module.num_channels, **options)


def _qk_norm(module: Any, x: Any) -> Any:
    is_served = serves(x, module.weight) and not torch.is_autocast_enabled(x.device.type)
    return RMSNorm.forward(module, x) if is_served else NotImplemented


#: By class: the kind, the new forward, and the classes of the children that it does the work of.
_REPLACEMENTS: dict[str, tuple[str, Any, dict[str, str]]] = {
    "Timesteps": ("timestep", _timesteps, {}),
    "LTXVideoTransformerBlock": ("block", _blocks.ltx, {"norm1": "RMSNorm", "norm2": "RMSNorm"}),
    "WanTransformerBlock": (
        "block",
        _blocks.wan,
        {"norm1": "FP32LayerNorm", "norm2": "FP32LayerNorm Identity", "norm3": "FP32LayerNorm"},
    ),
    "FluxTransformerBlock": (
        "block",
        _blocks.flux,
        {"norm2": "LayerNorm", "norm2_context": "LayerNorm"},
    ),
    "FluxSingleTransformerBlock": ("block", _blocks.flux_single, {}),
    "AdaLayerNormZero": ("modulation", _blocks.ada_zero, {"norm": "LayerNorm"}),
    "AdaLayerNormZeroSingle": ("modulation", _blocks.ada_zero_single, {"norm": "LayerNorm"}),
    "AdaLayerNormContinuous": ("modulation", _blocks.ada_continuous, {"norm": "LayerNorm"}),
}


def _is_known(module: Any, forward: Any, children: dict[str, str]) -> bool:
    """Another release of diffusers may have other parameters, or other children."""

    def is_known_child(child: Any, names: str) -> bool:
        name = class_in("diffusers", child) or (
            type(child) is not torch.nn.RMSNorm and class_in("torch", child)
        )
        return name in names.split()

    ours, theirs = ([*inspect.signature(f).parameters][1:] for f in (forward, type(module).forward))
    return ours == theirs and all(
        is_known_child(getattr(module, n, None), c) for n, c in children.items()
    )


def patch(model: torch.nn.Module) -> Patch:
    """Replaces the timestep embedding, QK norms, modulations and gated residuals of `model`.

    Only this instance changes, and its state stays as it is. Modules of other classes are left
    alone. Call it before enabling offloading or caching hooks, as a module that has one is left
    alone too. The patched model is forward only.
    """
    changes = Patch()
    for module in modules_of(model):
        name = class_in("diffusers", module)
        if name in _ATTENTIONS:
            for child in module.children():
                if type(child) is torch.nn.RMSNorm:
                    changes._replace_forward("qk_norm", child, _qk_norm)
        elif name in _REPLACEMENTS:
            kind, forward, children = _REPLACEMENTS[name]
            if _is_known(module, forward, children):
                changes._replace_forward(kind, module, forward, children)
    return changes
