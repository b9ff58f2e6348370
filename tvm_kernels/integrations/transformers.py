"""Runs transformers' Llama, Mistral, Qwen2, Qwen3, Gemma 2 and T5 models on this library."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import gated_activation, rms_norm, rope
from . import _decode
from ._patch import ACTIVATIONS, Patch, class_in, modules_of, serves

__all__ = ["Patch", "patch"]

_DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2")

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
    if not serves(hidden_states) or weight.dtype not in ACTIVATIONS:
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


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy of `function`, decorators included, that sees other values for some global names."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(
            types.CellType(_with_globals(inner, names)) if cell.cell_contents is inner else cell
            for cell in cells
        )
    else:
        # With its module's name, torch.compile would look the names up in that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | names
    changed = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, cells
    )
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed


def _rotating_forward(attention_class: Any) -> Any:
    """The class's own forward, with our rotation: transformers has no hook for that alone."""
    name, innermost = "apply_rotary_pos_emb", inspect.unwrap(attention_class.forward)
    if name not in innermost.__code__.co_names:
        return None
    return _with_globals(
        attention_class.forward, {name: functools.partial(_rotate, innermost.__globals__[name])}
    )


def _route_attention(changes: Patch, modules: list[Any], attentions: list[Any]) -> None:
    """Through a view of the configuration, as other models may share it."""
    # The stacks of layers make the masks. The model itself keeps its configuration, for its users.
    stacks = [module for module in modules[1:] if hasattr(module, "layers")]
    for module in attentions + stacks:
        config = vars(module).get("config")
        if type(config) is _decode.RoutedConfig and config._patch._is_active:
            continue
        is_known = module in attentions or any(a in attentions for a in module.modules())
        if is_known and getattr(config, "_attn_implementation", None) in _decode.IMPLEMENTATIONS:
            family = inspect.getmodule(type(module))
            changes._set(module, "config", _decode.RoutedConfig(config, changes, family))
            if module in attentions:
                changes._count("attention")


def patch(model: torch.nn.Module) -> Patch:
    """Replaces the norms, rotary embeddings, gated activations and decode attention of `model`.

    Only this instance changes, and its state stays as it is. Modules of other classes are left
    alone, as is attention other than "sdpa" and "eager". The patched model is forward only.
    """
    changes, modules, attentions = Patch(), modules_of(model), []
    # For this call only: the class or its module may have changed by the next.
    rotating_forward = functools.cache(_rotating_forward)
    for module in modules:
        name = class_in("transformers.models", module) or ""
        family = next((family for family in _DECODERS if name.startswith(family)), None)
        part = name.removeprefix(family) if family else None
        if part == "RMSNorm" or name == "T5LayerNorm":
            norm = {"Gemma2": _gemma_norm, None: _t5_norm}.get(family, _llama_norm)
            changes._replace_forward("norm", module, norm)
        elif part == "MLP" and (kind := _activation_of(module.act_fn)):
            changes._replace_forward(
                "activation", module, functools.partial(_decoder_mlp, kind), ["act_fn"]
            )
        elif name == "T5DenseGatedActDense" and (kind := _activation_of(module.act)):
            changes._replace_forward(
                "activation", module, functools.partial(_t5_mlp, kind), ["act"]
            )
        elif part == "Attention":
            attentions.append(module)
            if forward := rotating_forward(module.__class__):
                changes._replace_forward("rope", module, forward)
    _route_attention(changes, modules, attentions)
    return changes
