"""The usual decoder layer, whose residual sums need no launches of their own."""

import dataclasses
import inspect
from typing import Any

import torch

from ... import add_rms_norm
from .._guards import are_plain, is_compiled, is_hosts, serves
from .._swap import fast_of, host_class, is_replaced
from .feed_forward import GatedMlp
from .norms import Norm, norm_of
from .probe import Recorder, agree, noise, probe, stand_in, wide_noise

_SECOND_NORM = "post_attention_layernorm"
_CHILDREN = ("input_layernorm", "self_attn", _SECOND_NORM, "mlp")


@dataclasses.dataclass(frozen=True)
class Layer:
    norm: Norm
    #: The keywords that it names, and hands to its attention with all others.
    keywords: tuple[str, ...]
    #: Whether its MLP returns more than its result, as gpt-oss's does.
    unpacks: bool
    #: The classes of its children.
    kinds: dict[str, type]

    def forward(self, layer: Any, /, *args: Any, **step: Any) -> Any:
        if len(args) != 1 or not are_plain(layer, self.kinds):
            return NotImplemented
        for name in self.keywords:
            if name not in step:
                return NotImplemented
        first, attention, second, mlp = [layer._modules[name] for name in _CHILDREN]
        # A module's call also serves its backward hooks, and its `compile`.
        is_direct = not (torch.is_grad_enabled() or is_compiled(attention) or is_compiled(mlp))
        if is_direct:
            y, _ = attention.forward(hidden_states=first.forward(args[0]), **step)
        else:
            y, _ = attention(hidden_states=first(args[0]), **step)
        y, x = self._add_and_normalize(second, y, args[0])
        gated = fast_of(mlp) if is_direct else None
        if isinstance(gated, GatedMlp) and not (gated.has_dropout and mlp.training):
            return gated.added_to(x, mlp, y)
        return x + (mlp(y)[0] if self.unpacks else mlp(y))

    def _add_and_normalize(self, norm: Any, y: Any, x: Any) -> tuple[Any, Any]:
        weight, form = norm._parameters.get("weight"), self.norm
        is_ours = weight is not None and fast_of(norm) is not None
        if not (is_ours and serves(x, y, weight) and x.shape == y.shape):
            x = x + y
            return norm(x), x
        eps = getattr(norm, form.eps_name)
        return add_rms_norm(y, x, weight, eps, weight_offset=form.offset, rounding=form.rounding)


def has_the_usual_children(module: Any) -> bool:
    children = module._modules
    is_alike = {*children} == {*_CHILDREN} and all(map(is_hosts, children.values()))
    return is_alike and is_replaced(children[_SECOND_NORM])


@probe
def _layer_as(module: Any, norm: Norm, unpacks: bool) -> Layer | None:
    forward = host_class(module).forward
    _, _, *keywords, _ = inspect.signature(forward).parameters
    step = {name: object() for name in (*keywords, "any_other")}
    x, normed, attended, fed = wide_noise(4, 2, 3, 8)
    results = normed, (attended, None), noise(2, 3, 8), (fed, None) if unpacks else fed
    first, attention, second, mlp = steps = [Recorder(result) for result in results]
    twin = stand_in(module, **dict(zip(_CHILDREN, steps, strict=True)))
    result = forward(twin, x.clone(), **step)
    given = attention.kwargs.pop("hidden_states")
    inputs = (*first.args, given, *second.args, *mlp.args, result)
    expected = x, normed, x + attended, second.result, x + attended + fed
    is_alike = all(agree(*pair, 0) for pair in zip(inputs, expected, strict=True))
    has_more = attention.args or first.kwargs or second.kwargs or mlp.kwargs
    if not is_alike or has_more or attention.kwargs != step:
        return None
    kinds = {name: type(child) for name, child in module._modules.items()}
    return Layer(norm, tuple(keywords), unpacks, kinds)


@probe
def layer_of(module: Any) -> Layer | None:
    # A probe would miss a step that depends on a setting or a dtype, such as a clamp for float16.
    if {*inspect.unwrap(host_class(module).forward).__code__.co_names} != {*_CHILDREN}:
        return None
    norm = norm_of(module._modules[_SECOND_NORM])
    if norm is None or norm.is_centered or norm.casts_to_weight:
        return None
    return _layer_as(module, norm, False) or _layer_as(module, norm, True)
