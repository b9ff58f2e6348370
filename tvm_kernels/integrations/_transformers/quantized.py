"""Turns layers into quantised ones in place, so that they keep their names and their hooks."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ... import moe_experts, nn, quantize_weight
from .._guards import ACTIVATIONS, class_in
from .._patch import Patch, obstacle
from .._swap import host_class
from .experts import Experts, experts_of, holds_experts, local_ids

METHOD = "tvm_kernels"

EXPERT_LAYERS = ("gate", "up", "down")


class ExpertLayer(nn.Linear):
    """One layer of all experts, `[E, N, K]`. It moves, saves and loads as a linear layer does."""

    def __init__(self, weight: Any, bias: Any) -> None:
        torch.nn.Module.__init__(self)
        _give(self, weight, bias)


class QuantizedExperts(torch.nn.Module):
    """It is called as the module that it was."""

    form: Experts

    def forward(self, x: Any, ids: Any = None, weights: Any = None) -> Any:
        layers: Any = self._modules
        gate, up, down = layers["gate"], layers["up"], layers["down"]
        count = gate.weight.shape[0]
        if ids is None:
            ids = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)[:, None]
            weights = x.new_ones(ids.shape)
        return moe_experts(
            x,
            gate.weight,
            up.weight,
            down.weight,
            weights,
            local_ids(ids, count),
            activation=self.form.activation,
            gate_bias=gate.bias,
            up_bias=up.bias,
            down_bias=down.bias,
            weight_input=self.form.is_dense,
        )


def _give(layer: Any, weight: Any, bias: Any) -> None:
    layer.out_features, layer.in_features = weight.shape[-2:]
    layer.weight = weight
    own = None if bias is None else torch.nn.Parameter(bias.detach().clone(), requires_grad=False)
    layer.register_parameter("bias", own)


def strip(module: Any, kind: type) -> None:
    module._parameters.clear()
    module._modules.clear()
    vars(module).pop("forward", None)
    module.__class__ = kind


def become_linear(module: Any, weight: Any, bias: Any) -> None:
    strip(module, nn.Linear)
    _give(module, weight, bias)


def become_experts(module: Any, form: Experts, weights: Any, biases: dict[str, Any]) -> None:
    strip(module, QuantizedExperts)
    module.form = form
    for name, weight in zip(EXPERT_LAYERS, weights, strict=True):
        module.add_module(name, ExpertLayer(weight, biases.get(f"{name}_bias")))


def is_linear(module: Any) -> bool:
    return host_class(module) in (torch.nn.Linear, Conv1D)


def _weights_read_by(module: Any) -> set[str]:
    """Each `name` of a `name.weight` in its code. Mamba's mixer, for one, multiplies by them."""
    members = (m for name, m in vars(host_class(module)).items() if name != "__init__")
    codes = (dis.get_instructions(inspect.unwrap(m)) for m in members if inspect.isfunction(m))
    pairs = itertools.chain.from_iterable(map(itertools.pairwise, codes))
    return {str(owner.argval) for owner, step in pairs if step.argval == "weight"}


def _candidates(module: Any, read: set[str] | None = None) -> Iterator[tuple[Any, bool]]:
    """Each with whether other code reads its weight, as `read` tells from the list of layers down.

    Embeddings and heads lie outside that list.
    """
    if read is not None or type(module) is torch.nn.ModuleList:
        read = (read or set()) | _weights_read_by(module)
    is_theirs = class_in("transformers", module) or isinstance(module, torch.nn.Sequential)
    for name, child in module.named_children():
        # Routers stay exact, and so does all of an adapter but the layer that it wraps.
        is_router = hasattr(module, "experts") and is_linear(child)
        if not is_linear(child) and not holds_experts(child):
            if not name.startswith("lora_"):
                yield from _candidates(child, read)
        elif read is not None and not is_router and (is_theirs or name == "base_layer"):
            yield child, name in read and bool(is_theirs)


def _obstacle(module: Any, is_read: bool) -> str | None:
    if reason := obstacle(module):
        return reason
    if any(p.is_meta or type(p) is not torch.nn.Parameter for p in module.parameters()):
        return "its weights are not plain tensors in memory"
    if any(p.dtype not in ACTIVATIONS for p in module.parameters()):
        return "its weights are not of float16, bfloat16 or float32"
    if holds_experts(module):
        return None if experts_of(module) else "its experts are of an unknown kind"
    return "a parent reads its weight" if is_read else None


def quantize_decoder(changes: Patch, model: Any, format: str) -> None:
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for module, is_read in [*_candidates(owners[0].get_decoder() if owners else model)]:
        if reason := _obstacle(module, is_read):
            changes._skip(module, f"not quantised: {reason}")
            continue
        if is_linear(module):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            become_linear(module, quantize_weight(weight, format), module.bias)
        elif form := experts_of(module):
            weights = [quantize_weight(layer, format) for layer in form.layers(module)]
            become_experts(module, form, weights, form.biases(module))
        changes._count("quantized")
    if owners and "quantized" in changes.replaced:
        # So that `from_pretrained` can read what `save_pretrained` writes.
        owners[0].config.quantization_config = {"quant_method": METHOD}
