"""Loads quantised checkpoints through `from_pretrained`.

Before transformers loads the rest, each quantised layer gives up its parameters. Afterwards its
tensors are read from the files, one layer at a time, straight into our layout.
"""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import QuantizedWeight, load_weight
from ..._weights import stored
from . import quantized
from .experts import Experts, experts_of, holds_experts

#: The ends of names that only quantised layers have.
_SIGNS = re.compile(
    r"(qweight|weight_packed|weight_codes|[._]scale_inv|(weight|proj)_scale|_blocks)$"
)

#: What an expert's gate, up and down are called in files that hold each expert apart.
_EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


@register_quantization_config(quantized.METHOD)
class Settings(QuantizationConfigMixin):
    """`checkpoint` is the writer's own `quantization_config`, or None for a model that we saved."""

    def __init__(self, checkpoint: Mapping[str, Any] | None = None, **_: Any) -> None:
        self.quant_method: Any = quantized.METHOD
        self.checkpoint = checkpoint


class _Waiting(torch.nn.Module):
    """A layer while transformers loads the others."""


@dataclasses.dataclass
class _Layer:
    #: The file and the key of each tensor, by its name within the layer.
    sources: dict[str, tuple[str, str]]
    shape: tuple[int, ...]
    has_bias: bool
    dtype: Any
    experts: Experts | None


def _under(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}


def _owner(key: str, layers: Container[str], base: str) -> tuple[str, str] | None:
    """The layer that a tensor is of, and its name there. The base's name may be missing."""
    for name in (key, f"{base}.{key}", key.removeprefix(f"{base}.")):
        for dot in re.finditer(r"\.", name):
            if name[: dot.start()] in layers:
                return name[: dot.start()], name[dot.end() :]
    return None


def _quantized_sources(model: Any, files: list[str]) -> dict[str, dict[str, tuple[str, str]]]:
    layers = {n: m for n, m in model.named_modules() if quantized.is_linear(m) or holds_experts(m)}
    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    sources: dict[str, dict[str, tuple[str, str]]] = collections.defaultdict(dict)
    numbered = {name for name, _ in model.named_modules() if name[-1:].isdigit()}

    def is_spare(key: str) -> bool:
        """Of a layer that the model does not have, such as DeepSeek's for drafts."""
        return bool(re.search(r"\.\d+\.", key)) and not _owner(
            key, numbered, model.base_model_prefix
        )

    for file in files:
        with safe_open(file, "pt") as tensors:
            keys = tensors.keys()
        for key in keys:
            renamed = rename_source_key(key, renamings, [])[0]
            if owner := _owner(renamed, layers, model.base_model_prefix):
                sources[owner[0]][owner[1]] = file, key
            elif _SIGNS.search(key) and not is_spare(renamed):
                raise ValueError(
                    f"from_pretrained: {key} is quantised, but is of no linear layer or experts"
                )
    return {name: own for name, own in sources.items() if any(map(_SIGNS.search, own))}


def _weight(tensors: Mapping[str, Any], config: Any) -> QuantizedWeight:
    if "weight_codes" not in tensors:
        return load_weight(tensors, config)
    own = _under(tensors, "weight_")
    state = stored.config_of(own.pop("config").tolist(), own, "weight") | own
    return QuantizedWeight._of(*stored.parts_of(state, "weight"))


def _experts(form: Experts, tensors: Mapping[str, Any], config: Any, count: int) -> tuple[Any, Any]:
    """The gate, up and down, and their biases."""
    if "gate.weight_codes" in tensors:
        parts = [_under(tensors, f"{name}.") for name in quantized.EXPERT_LAYERS]
        return [_weight(part, config) for part in parts], [part.get("bias") for part in parts]
    for names in _EXPERT_NAMES:
        if _under(tensors, f"0.{names[0]}."):
            layers = [[_under(tensors, f"{e}.{name}.") for e in range(count)] for name in names]
            has_bias = "bias" in layers[0][0]
            biases = [
                torch.stack([e["bias"] for e in layer]) if has_bias else None for layer in layers
            ]
            return [load_weight(layer, config) for layer in layers], biases
    # gpt-oss holds all experts in one tensor.
    both, down = (load_weight(_under(tensors, n), config) for n in ("gate_up_proj_", "down_proj_"))
    bias = tensors.get("gate_up_proj_bias")
    biases = [None] * 3 if bias is None else [*form.halves(bias), tensors["down_proj_bias"]]
    return [*form.halves(both), down], biases


def _fill(module: Any, layer: _Layer, tensors: Mapping[str, Any], config: Any) -> None:
    biases: list[Any]
    if layer.experts is None:
        weights, biases = [_weight(tensors, config)], [tensors.get("bias")]
    else:
        weights, biases = _experts(layer.experts, tensors, config, layer.shape[0])
    if weights[-1].shape != layer.shape:
        raise ValueError(f"it has shape {list(weights[-1].shape)}, expected {list(layer.shape)}")
    if layer.has_bias and biases[0] is None:
        raise ValueError("its bias is missing")
    # Some writers save a bias of zeros for layers that have none.
    biases = [bias.to(layer.dtype) if layer.has_bias else None for bias in biases]
    if layer.experts is None:
        quantized.become_linear(module, weights[0], biases[0])
    else:
        named = {f"{n}_bias": bias for n, bias in zip(quantized.EXPERT_LAYERS, biases, strict=True)}
        quantized.become_experts(module, layer.experts, weights, named)


def _describe(name: str, module: Any, sources: dict[str, tuple[str, str]]) -> _Layer:
    if quantized.is_linear(module):
        form, bias = None, module.bias
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    elif form := experts_of(module):
        weight, bias = form.layers(module)[2], form.biases(module).get("down_bias")
    else:
        raise ValueError(f"from_pretrained: {name} has experts of an unknown kind")
    return _Layer(sources, tuple(weight.shape), bias is not None, weight.dtype, form)


@register_quantizer(quantized.METHOD)
class Loader(HfQuantizer):
    requires_calibration = True  # It only reads what is quantised already.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [str(file) for file in kwargs.get("checkpoint_files") or ()]
        if not files or not all(file.endswith(".safetensors") for file in files):
            raise ValueError("from_pretrained: a quantised checkpoint must be in safetensors files")
        self._layers: dict[str, _Layer] = {}
        for name, sources in _quantized_sources(model, files).items():
            module = model.get_submodule(name)
            self._layers[name] = _describe(name, module, sources)
            quantized.strip(module, _Waiting)
            # Some parents initialise their children's weights.
            module.weight, module.bias = torch.empty(0, 0), None
            # transformers puts it on the layer's device.
            module.register_buffer("place", torch.empty(0), persistent=False)
        # One pattern serves all layers of a role, as a file may have a hundred thousand keys.
        names = (
            re.escape(name.removeprefix(f"{model.base_model_prefix}.")) for name in self._layers
        )
        patterns = {r"(^|\.)" + re.sub(r"\d+", r"\\d+", name) + r"\." for name in names}
        self._ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), *patterns}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        model._keys_to_ignore_on_load_unexpected = self._ignored
        layers, self._layers = self._layers, {}
        for name, layer in layers.items():
            module = model.get_submodule(name)
            device = module._buffers.pop("place").device
            if device.type == "meta":
                raise ValueError(f"from_pretrained: {name} is quantised, and cannot be offloaded")
            hooked = vars(module).get("forward")
            del module.weight, module.bias
            try:
                _fill(module, layer, _read(layer, device), self.quantization_config.checkpoint)
            except (TypeError, ValueError) as error:
                raise type(error)(f"from_pretrained: {name}: {error}") from None
            if hooked is not None:  # By accelerate, for a `device_map`.
                module._old_forward, module.forward = module.forward, hooked
        # From here on, the model is saved in our layout.
        self.quantization_config.checkpoint = None
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _read(layer: _Layer, device: Any) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        paths = {path for path, _ in layer.sources.values()}
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
        return {
            n: files[path].get_tensor(key).to(device) for n, (path, key) in layer.sources.items()
        }
