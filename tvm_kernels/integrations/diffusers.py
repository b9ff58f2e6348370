"""Runs diffusers' LTX-Video, Wan and Flux transformers on this library."""

import copy
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from .. import timestep_embedding
from ..nn import RMSNorm
from . import _blocks
from ._guards import class_in, needs_gradient, serves
from ._patch import Patch
from ._swap import host_class

__all__ = ["Patch", "patch"]

_ATTENTIONS = ("LTXAttention", "WanAttention", "FluxAttention")
_ROLES = ("Transformer.*Block", "Norm", "Timesteps")


def _timesteps(module: Any, timesteps: Any) -> Any:
    if not isinstance(timesteps, torch.Tensor) or needs_gradient(timesteps):
        return NotImplemented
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

    forwards = forward, host_class(module).forward
    ours, theirs = ([*inspect.signature(f).parameters][1:] for f in forwards)
    return ours == theirs and all(
        is_known_child(getattr(module, n, None), c) for n, c in children.items()
    )


def _register_block(block: Any) -> None:
    """diffusers' caching and layer skipping look a block up by its exact class."""
    try:
        registry = importlib.import_module("diffusers.hooks._helpers").TransformerBlockRegistry
        metadata = registry.get(host_class(block))
    except (ImportError, AttributeError, ValueError):  # Then they cannot find the original either.
        return
    registry.register(type(block), copy.copy(metadata))


def _modules_of(model: Any) -> list[Any]:
    if isinstance(model, torch.nn.Module):
        return list(model.modules())
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"patch: model is of type {type(model).__name__}, "
            "expected a torch.nn.Module or a pipeline"
        )
    models = [part for part in components.values() if isinstance(part, torch.nn.Module)]
    return list(dict.fromkeys(module for part in models for module in part.modules()))


def patch(model: Any) -> Patch:
    """Replaces the timestep embedding, QK norms, modulations and gated residuals of `model`.

    `model` is a module, or a pipeline for all of its modules. Only this instance changes, and its
    state stays as it is. Where a gradient is needed, PyTorch's own code runs. Call it before
    enabling offloading or caching hooks, as a module that has one is left alone. The result says
    what was replaced and what was skipped. It warns if nothing was replaced.
    """
    changes, modules = Patch(), _modules_of(model)
    for module in modules:
        name = class_in("diffusers", module)
        if name in _ATTENTIONS:
            for child in module.children():
                if host_class(child) is torch.nn.RMSNorm:
                    changes._replace("qk_norm", child, _qk_norm)
        elif name in _REPLACEMENTS:
            kind, forward, children = _REPLACEMENTS[name]
            if not _is_known(module, forward, children):
                changes._skip(module, "its parameters or norms are not the expected ones")
            elif changes._replace(kind, module, forward, children) and kind == "block":
                _register_block(module)
    return changes._finish(model, modules, _ROLES)
