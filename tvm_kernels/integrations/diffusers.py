"""Runs diffusers' image and video transformers on this library."""

import copy
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from .. import gated_activation, layer_norm, rms_norm, timestep_embedding
from . import _blocks, _processor_swap, _processors
from ._glue import is_plain, linear_gelu, rms_options
from ._guards import class_in, is_from_a_host, needs_gradient, serves
from ._patch import Patch
from ._swap import host_class, is_replaced

__all__ = ["Patch", "patch"]

_ROLES = ("Transformer.*Block|CogVideoXBlock", "Attention$", "Norm", "Timesteps")


def _timesteps(module: Any, timesteps: Any) -> Any:
    if not isinstance(timesteps, torch.Tensor) or needs_gradient(timesteps):
        return NotImplemented
    if timesteps.device.type not in ("cpu", "cuda"):
        return NotImplemented
    options = {
        name: getattr(module, name) for name in ("flip_sin_to_cos", "downscale_freq_shift", "scale")
    }
    return timestep_embedding(timesteps, module.num_channels, **options)


def _rms_norm(module: Any, hidden_states: Any) -> Any:
    options = rms_options(module, hidden_states)
    return NotImplemented if options is None else rms_norm(hidden_states, **options)


def _qk_norm(module: Any, x: Any) -> Any:
    return _rms_norm(module, x)


def _qk_layer_norm(module: Any, input: Any) -> Any:
    """PyTorch's is as quick on the CPU. On CUDA it gives each short row a whole block."""
    weights = module.weight, module.bias
    if not (is_plain(input, *weights) and input.is_cuda):
        return NotImplemented
    is_one_axis = input.shape[-1:] == module.normalized_shape
    return layer_norm(input, *weights, module.eps) if is_one_axis else NotImplemented


def _swiglu(module: Any, x: Any) -> Any:
    if not is_plain(x):
        return NotImplemented
    return gated_activation(*x.chunk(2, dim=-1), rounding="stepwise")


def _gated_feed_forward(module: Any, x: Any) -> Any:
    if not is_plain(x):
        return NotImplemented
    gate, up = module.w1(x), module.w3(x)
    if gate.shape != up.shape or not serves(gate, up):
        return module.w2(module._forward_silu_gating(gate, up))
    return module.w2(gated_activation(gate, up, rounding="stepwise"))


def _gelu(module: Any, hidden_states: Any) -> Any:
    return linear_gelu(module, "proj", module.approximate, hidden_states)


def _each(classes: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), classes)


_LATE_NORMS = _each("LayerNorm", "norm2 norm2_context")
_NORM = {"norm": "LayerNorm"}

#: By class: the kind, the new forward, and the classes of the children that it does the work of.
_REPLACEMENTS: dict[str, tuple[str, Any, dict[str, str]]] = {
    "Timesteps": ("timestep", _timesteps, {}),
    "RMSNorm": ("norm", _rms_norm, {}),
    "Flux2SwiGLU": ("activation", _swiglu, {"gate_fn": "SiLU"}),
    "ZImageFeedForward": ("activation", _gated_feed_forward, {}),
    "GELU": ("gelu", _gelu, {}),
    "AdaLayerNormZero": ("modulation", _blocks.ada_zero, _NORM),
    "AdaLayerNormZeroSingle": ("modulation", _blocks.ada_zero_single, _NORM),
    "AdaLayerNormContinuous": ("modulation", _blocks.ada_continuous, _NORM),
    "SD35AdaLayerNormZeroX": ("modulation", _blocks.ada_zero_dual, _NORM),
    "CogVideoXLayerNormZero": ("modulation", _blocks.ada_zero_joint, _NORM),
    "CogVideoXBlock": ("block", _blocks.cogvideox, {}),
    "FluxTransformerBlock": ("block", _blocks.flux, _LATE_NORMS),
    "FluxSingleTransformerBlock": ("block", _blocks.flux_single, {}),
    "Flux2TransformerBlock": (
        "block",
        _blocks.flux2,
        _each("LayerNorm", "norm1 norm1_context") | _LATE_NORMS,
    ),
    "Flux2SingleTransformerBlock": ("block", _blocks.flux2_single, _NORM),
    "HunyuanVideoTransformerBlock": ("block", _blocks.hunyuan_video, _LATE_NORMS),
    "HunyuanVideoSingleTransformerBlock": ("block", _blocks.hunyuan_video_single, {}),
    "JointTransformerBlock": (
        "block",
        _blocks.sd3,
        {"norm2": "LayerNorm", "norm2_context": "LayerNorm None"},
    ),
    "LTXVideoTransformerBlock": ("block", _blocks.ltx, _each("RMSNorm", "norm1 norm2")),
    "LTX2VideoTransformerBlock": (
        "block",
        _blocks.ltx2,
        dict.fromkeys(_blocks.LTX2_NORMS, "RMSNorm"),
    ),
    "QwenImageTransformerBlock": (
        "block",
        _blocks.qwen_image,
        _each("LayerNorm", "img_norm1 img_norm2 txt_norm1 txt_norm2"),
    ),
    "WanTransformerBlock": (
        "block",
        _blocks.wan,
        {"norm1": "FP32LayerNorm", "norm2": "FP32LayerNorm Identity", "norm3": "FP32LayerNorm"},
    ),
    "ZImageTransformerBlock": (
        "block",
        _blocks.z_image,
        _each("RMSNorm", "attention_norm1 ffn_norm1"),
    ),
}

_PROCESSORS: dict[str | None, Any] = {
    "CogVideoXAttnProcessor2_0": _processors.cogvideox,
    "FluxAttnProcessor": _processors.flux,
    "Flux2AttnProcessor": _processors.flux2,
    "Flux2ParallelSelfAttnProcessor": _processors.flux2_single,
    "HunyuanVideoAttnProcessor2_0": _processors.hunyuan_video,
    "JointAttnProcessor2_0": _processors.sd3,
    "LTXVideoAttnProcessor": _processors.ltx,
    "LTX2AudioVideoAttnProcessor": _processors.ltx2,
    "LTX2PerturbedAttnProcessor": _processors.ltx2_perturbed,
    "QwenDoubleStreamAttnProcessor2_0": _processors.qwen_image,
    "WanAttnProcessor": _processors.wan,
    "ZSingleStreamAttnProcessor": _processors.z_image,
}


def _parameters(function: Any) -> list[str]:
    return [*inspect.signature(function).parameters]


def _is_known(module: Any, forward: Any, children: dict[str, str]) -> bool:
    """Another release of diffusers may have other parameters, or other children."""

    def class_of(child: Any) -> Any:
        if child is None:
            return "None"
        return class_in("diffusers", child) or (
            not isinstance(child, torch.nn.RMSNorm) and class_in("torch", child)
        )

    return _parameters(forward)[1:] == _parameters(host_class(module).forward)[1:] and all(
        class_of(getattr(module, name, False)) in classes.split()
        for name, classes in children.items()
    )


def _register(registry_name: str, swapped: Any) -> None:
    """diffusers' caching and layer skipping look a block or a processor up by its exact class."""
    try:
        registry = getattr(importlib.import_module("diffusers.hooks._helpers"), registry_name)
        metadata = registry.get(host_class(swapped))
    except (ImportError, AttributeError, ValueError):  # Then they cannot find the original either.
        return
    registry.register(type(swapped), copy.copy(metadata))


def _replace_forward(changes: Patch, module: Any, name: str) -> list[Any]:
    """Returns the children that it does the work of."""
    kind, forward, children = _REPLACEMENTS[name]
    if not _is_known(module, forward, children):
        changes._skip(module, "its parameters or norms are not the expected ones")
        return []
    fused = [child for child in children if getattr(module, child) is not None]
    if changes._replace(kind, module, forward, fused) and kind == "block":
        _register("TransformerBlockRegistry", module)
    return [getattr(module, child) for child in fused]


def _replace_qk_norms(changes: Patch, attn: Any) -> list[Any]:
    """Returns those of a known class."""
    norms = []
    for name in ("norm_q", "norm_k", "norm_added_q", "norm_added_k"):
        norm = getattr(attn, name, None)
        forward = {torch.nn.RMSNorm: _qk_norm, torch.nn.LayerNorm: _qk_layer_norm}.get(
            host_class(norm), _rms_norm if class_in("diffusers", norm) == "RMSNorm" else None
        )
        if forward:
            changes._replace("qk_norm", norm, forward)
            norms.append(norm)
    return norms


def _processor_obstacle(attn: Any) -> str | None:
    processor = attn.processor
    name, fast = type(processor).__name__, _PROCESSORS.get(class_in("diffusers", processor))
    if fast is None:
        return f"its processor is {name}"
    if is_replaced(processor):
        return "already patched"
    call = host_class(processor).__call__
    if not is_from_a_host(call):
        return f"other code has replaced {name}.__call__"
    for used in call.__code__.co_names:
        is_ours_too = used.startswith(("apply_", "dispatch_", "_get_")) and used in call.__globals__
        if is_ours_too and not is_from_a_host(call.__globals__[used]):
            return f"other code has replaced {used}"
    if _parameters(call)[1:] != _parameters(fast):
        return f"the parameters of {name} are not the expected ones"
    if not _processor_swap.can_see_choices():
        return "this release of diffusers chooses attention backends in another way"
    return _processor_swap.other_choice(processor)


def _replace_processor(changes: Patch, attn: Any) -> None:
    if reason := _processor_obstacle(attn):
        changes._skip(attn, reason)
        return
    fast = _PROCESSORS[type(attn.processor).__name__]
    changes._undos.append(_processor_swap.install(attn, fast))
    changes._count("attention")
    changes._seen.add(id(attn))
    _register("AttentionProcessorRegistry", attn.processor)


def _name_of(module: Any) -> str | None:
    """Some classes share a name with others, such as the RMSNorm of the Kolors pipeline."""
    name = class_in("diffusers.models", module)
    is_z_images = type(module).__module__.endswith("z_image")
    return "ZImageFeedForward" if name == "FeedForward" and is_z_images else name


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
    """Replaces the attention, rotary embedding, norms, modulations and gates of `model`.

    `model` is a module, or a pipeline for all of its modules. Only this instance changes, and its
    state stays as it is. Where a gradient is needed, PyTorch's own code runs. Call it before
    enabling offloading or caching hooks, as a module that has one is left alone. The result says
    what was replaced and what was skipped. It warns if nothing was replaced.
    """
    changes, modules = Patch(), _modules_of(model)
    taken: set[Any] = set()  # By their parents, which come first.
    for module in modules:
        name = _name_of(module)
        if name and hasattr(module, "set_processor") and hasattr(module, "processor"):
            taken.update(_replace_qk_norms(changes, module))
            _replace_processor(changes, module)
        elif name in _REPLACEMENTS and module not in taken:
            taken.update(_replace_forward(changes, module, name))
    return changes._finish(model, modules, _ROLES)
