"""Runs transformers' Llama, Mistral, Qwen2, Qwen3, Gemma 2 and T5 models on this library."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import gated_activation, rms_norm, rope
from . import _decode, _masks
from ._guards import ACTIVATIONS, class_in, needs_gradient, serves
from ._patch import HOOKED, Patch, obstacle
from ._rebind import in_front_of, own_function, uses, with_globals
from ._swap import host_class, is_replaced, is_wrapped

__all__ = ["Patch", "patch"]

_ROLES = ("Norm", "Attention|Attn", "MLP|Mlp|FeedForward|FFN|Dense.*Dense|Experts")

_ROTATION = "apply_rotary_pos_emb"
_MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask")

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    **dict.fromkeys(["GELUTanh", "NewGELUActivation", "PytorchGELUTanh"], "gelu_tanh"),
}


def _llama_norm(norm: Any, hidden_states: Any) -> Any:
    if not serves(hidden_states, norm.weight):
        return NotImplemented
    return rms_norm(hidden_states, norm.weight, norm.variance_epsilon, rounding="stepwise")


def _gemma_norm(norm: Any, x: Any) -> Any:
    return (
        rms_norm(x, norm.weight, norm.eps, weight_offset=1)
        if serves(x, norm.weight)
        else NotImplemented
    )


def _t5_norm(norm: Any, hidden_states: Any) -> Any:
    """In float16, T5 keeps its residual stream in float32."""
    weight = norm.weight
    if not serves(hidden_states) or weight.dtype not in ACTIVATIONS or needs_gradient(weight):
        return NotImplemented
    return rms_norm(
        hidden_states, weight, norm.variance_epsilon, rounding="stepwise", out_dtype=weight.dtype
    )


def _activation_of(module: Any) -> str | None:
    return _ACTIVATIONS.get(class_in("transformers", module) or class_in("torch", module) or "")


def _gated(activation: str, module: Any, gate: Any, up: Any) -> Any:
    if not serves(gate, up):
        return module(gate) * up
    return gated_activation(gate, up, activation=activation, rounding="stepwise")


def _decoder_mlp(activation: str, mlp: Any, x: Any) -> Any:
    return mlp.down_proj(_gated(activation, mlp.act_fn, mlp.gate_proj(x), mlp.up_proj(x)))


def _t5_mlp(activation: str, mlp: Any, hidden_states: Any) -> Any:
    hidden = mlp.dropout(
        _gated(activation, mlp.act, mlp.wi_0(hidden_states), mlp.wi_1(hidden_states))
    )
    weight = mlp.wo.weight
    return mlp.wo(
        hidden.to(weight.dtype)
        if torch.is_tensor(weight) and weight.is_floating_point()
        else hidden
    )


def _rotate(original: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    """Of `[B, H, S, D]`, by tables that hold every angle twice."""
    if not serves(q, k, cos, sin):
        return original(q, k, cos, sin)
    pairs = cos.shape[-1] // 2
    cos, sin = cos[..., :pairs], sin[..., :pairs]
    q, k = (rope(x.transpose(1, 2), cos, sin, rounding="stepwise").transpose(1, 2) for x in (q, k))
    return q, k


def _family_of(forward: Any) -> Any:
    """The modelling file."""
    return inspect.getmodule(inspect.unwrap(forward))


def _attention_forward(forward: Any, rotates: bool) -> Any:
    """The class's own forward, with our decode attention and rotation."""
    family = _family_of(forward)
    names: dict[str, Any] = {"ALL_ATTENTION_FUNCTIONS": _decode.Attentions(family)}
    if rotates:
        names[_ROTATION] = in_front_of(family, _ROTATION, _rotate)
    return with_globals(forward, names)


def _patch_attention(changes: Patch, module: Any, rebound: Callable[..., Any]) -> None:
    forward = host_class(module).forward
    if reason := obstacle(module, allow_dispatch=True):
        return changes._skip(module, reason)
    if not (uses(forward, _ROTATION) and uses(forward, "get_interface")):
        return changes._skip(module, "its forward is not the expected one")
    family, implementation = _family_of(forward), module.config._attn_implementation
    reasons = []
    if is_wrapped(module):
        reasons.append(f"rope: {HOOKED}")
    elif not own_function(family, _ROTATION):
        reasons.append(f"other code has replaced {_ROTATION}")
    else:
        changes._count("rope")
    changes._install(module, rebound(forward, rotates=not reasons))
    if implementation in _decode.IMPLEMENTATIONS:
        changes._count("attention")
    else:
        reasons.append(f'its attention is "{implementation}", not "sdpa" or "eager"')
    if reasons:
        changes._skip(module, "; ".join(reasons))


def _stack(marking: Callable[..., Any], stack: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return NotImplemented
    if stack.config._attn_implementation == "eager":
        # A user's class around an attention module may read the weights that it returns.
        for layer in stack.layers:
            attention = layer._modules.get("self_attn")
            if not (class_in("transformers", layer) and class_in("transformers", attention)):
                return NotImplemented
    return marking(stack, *args, **kwargs)


def _patch_stack(changes: Patch, stack: Any) -> None:
    """The stack of layers makes the masks. It computes nothing else of ours, and is not counted."""
    forward = host_class(stack).forward
    if obstacle(stack, allow_dispatch=True) or not any(map(is_replaced, stack.modules())):
        return
    family = _family_of(forward)
    names = {n: in_front_of(family, n, _masks.marked) for n in _MASK_MAKERS if uses(forward, n)}
    if names:
        changes._install(stack, functools.partial(_stack, with_globals(forward, names)))


def _patch_mlp(changes: Patch, module: Any, forward: Callable[..., Any], child: str) -> None:
    activation = getattr(module, child)
    if kind := _activation_of(activation):
        changes._replace("activation", module, functools.partial(forward, kind), [child])
    else:
        changes._skip(module, f"its activation is {type(activation).__name__}")


def patch(model: torch.nn.Module) -> Patch:
    """Replaces the norms, rotary embeddings, gated activations and decode attention of `model`.

    Only this instance changes, and its state and configuration stay as they are. Where a gradient
    is needed, PyTorch's own code runs. The result says what was replaced and what was skipped. It
    warns if nothing was replaced.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"patch: model is of type {type(model).__name__}, expected a torch.nn.Module"
        )
    changes, modules = Patch(), list(model.modules())
    # For this call only: the modelling file may have changed by the next.
    rebound = functools.cache(_attention_forward)
    for module in modules:
        name = class_in("transformers.models", module) or ""
        family = next((family for family in _decode.DECODERS if name.startswith(family)), None)
        part = name.removeprefix(family) if family else None
        if part == "RMSNorm" or name == "T5LayerNorm":
            norm = {"Gemma2": _gemma_norm, None: _t5_norm}.get(family, _llama_norm)
            changes._replace("norm", module, norm)
        elif part == "MLP":
            _patch_mlp(changes, module, _decoder_mlp, "act_fn")
        elif name == "T5DenseGatedActDense":
            _patch_mlp(changes, module, _t5_mlp, "act")
        elif part == "Attention":
            _patch_attention(changes, module, rebound)
        elif name == "T5Attention":
            changes._skip(module, "it adds a position bias")
    stacks = {f"{family}Model" for family in _decode.DECODERS}
    for module in modules:
        if any(kind.__name__ in stacks for kind in type(module).__mro__):
            _patch_stack(changes, module)
    return changes._finish(model, modules, _ROLES)
