"""RMS and layer norms, under any name."""

import dataclasses
from typing import Any

import torch

from ... import layer_norm, rms_norm
from .._guards import ACTIVATIONS, is_autocast, needs_gradient, serves
from .probe import agree, noise, probe, rounding_of, run, takes_one_input

_EPSILONS = ("variance_epsilon", "eps", "epsilon")


@dataclasses.dataclass(frozen=True)
class Norm:
    """What a module with a `weight`, and perhaps a `bias`, computes over the last axis."""

    eps_name: str
    is_centered: bool
    offset: int
    rounding: str = "once"
    #: In float16, T5 keeps its residual stream in float32.
    casts_to_weight: bool = False

    def forward(self, norm: Any, x: Any = None, **_: Any) -> Any:
        weight: Any = getattr(norm, "weight", None)
        eps = getattr(norm, self.eps_name)
        if self.is_centered:
            bias = getattr(norm, "bias", None)
            if not serves(x, weight, bias) or is_autocast(x):
                return NotImplemented
            return layer_norm(x, weight, bias, eps)
        if not self.casts_to_weight:
            if not serves(x, weight):
                return NotImplemented
            return rms_norm(x, weight, eps, weight_offset=self.offset, rounding=self.rounding)
        if not serves(x) or weight.dtype not in ACTIVATIONS or needs_gradient(weight):
            return NotImplemented
        return rms_norm(x, weight, eps, rounding=self.rounding, out_dtype=weight.dtype)


def _normalized(x: Any, eps: float, is_centered: bool) -> Any:
    x = x.float() - x.float().mean(-1, keepdim=True) * is_centered
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


@probe
def norm_of(module: Any) -> Norm | None:
    eps_name = next(name for name in _EPSILONS if isinstance(vars(module).get(name), float))
    eps, shapes = vars(module)[eps_name], {n: p.shape for n, p in module.named_parameters()}
    holds_more = module._modules or module._buffers or {*shapes} - {"weight", "bias"}
    if holds_more or not takes_one_input(module):
        return None
    tensors = {name: noise(*shape) for name, shape in shapes.items()}
    weight, bias = tensors.get("weight", 1), tensors.get("bias", 0)
    shape = shapes.get("weight") or getattr(module, "normalized_shape", (32,))
    x = noise(2, 2, 3, *shape) + 1
    x[0] *= eps**0.5
    theirs = run(module, x, **tensors)
    is_centered, offset = next(
        (is_centered, offset)
        for is_centered, offset in ((True, 0), (False, 0), (False, 1))
        if agree(theirs, _normalized(x, eps, is_centered) * (weight + offset) + bias)
    )
    if is_centered or not tensors:
        return Norm(eps_name, is_centered, offset)
    if "bias" in tensors:
        return None

    x, weight = x.bfloat16(), tensors["weight"].bfloat16()
    theirs, unscaled = run(module, x, weight=weight), _normalized(x, eps, False)
    once, stepwise = (y * (weight.float() + offset) for y in (unscaled, unscaled.bfloat16()))
    rounding = rounding_of(theirs, once.bfloat16(), stepwise.bfloat16())
    casts = run(module, x.float(), weight=weight).dtype == torch.bfloat16
    if theirs.dtype != torch.bfloat16 or (casts and offset):
        return None
    return Norm(eps_name, False, offset, rounding, casts)
