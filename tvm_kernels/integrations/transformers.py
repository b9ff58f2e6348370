"""Runs transformers' models on this library, and loads their quantised checkpoints."""

import functools
import os
from typing import Any

import torch
from transformers import AutoConfig, GenerationMixin, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .._declare.annotations import FORMATS
from .._dtypes import dtype_name
from .._weights.checkpoints import reader_for
from ._guards import class_in, is_hosts
from ._patch import Patch, obstacle
from ._swap import host_class, is_replaced
from ._transformers import experts, feed_forward, layer, loading, quantized, static
from ._transformers.attention_module import AttentionPatcher, is_attention
from ._transformers.norms import norm_of
from ._transformers.stack import stack_forward

__all__ = ["Patch", "patch", "quantized_config"]

_ROLES = ("Norm", "Attention|Attn", "MLP|Mlp|FeedForward|FFN|Dense.*Dense|Experts", "Router")


def _patch_leaf(changes: Patch, module: Any) -> None:
    kind = host_class(module)
    if kind is torch.nn.Linear:
        changes._replace("linear", module, feed_forward.linear_forward)
    elif kind is Conv1D:
        changes._skip(module, "its weight is transposed, which PyTorch multiplies faster")
    elif is_hosts(module) and (norm := norm_of(module)):
        changes._replace("norm", module, changes._first_like(norm).forward)


def _patch_mlp(changes: Patch, module: Any, layers: tuple[str, ...], others: list[str]) -> None:
    activation = getattr(module, others[0])
    if not feed_forward.activation_of(activation):
        changes._skip(module, f"its activation is {type(activation).__name__}")
    elif mlp := feed_forward.gated_mlp_of(module, layers, others):
        changes._replace("activation", module, changes._first_like(mlp), mlp.fused)


def _patch_activations(changes: Patch, parent: Any) -> None:
    """Those of an MLP that has no gate."""
    for child in parent.children():
        kind = not child._modules and feed_forward.activation_of(child)
        if kind:
            changes._seen.add(id(parent))
        if kind and not is_replaced(child) and feed_forward.takes_several_steps(child):
            forward = functools.partial(feed_forward.activation_forward, kind)
            changes._replace("ungated_activation", child, forward)


def _patch_sparse_block(changes: Patch, block: Any) -> None:
    held = block.experts
    is_quantized = isinstance(held, quantized.QuantizedExperts)
    form = (
        held.form if is_quantized else class_in("transformers", held) and experts.experts_of(held)
    )
    if is_quantized:
        changes._seen.update(map(id, held.modules()))
    if form and form.is_dense:
        if experts.is_dense_block(block):
            within = {name: type(child) for name, child in held.named_children()}
            fast = experts.DenseBlock(None if is_quantized else form, within)
            changes._replace("experts", block, fast.forward, ["experts"])
    elif form and not is_quantized:
        changes._replace("experts", held, changes._first_like(form).forward, held._modules)
    if form:
        changes._seen.add(id(block))
    for child in block.children():
        if class_in("transformers", child) and (router := experts.router_of(child)):
            changes._replace("router", child, changes._first_like(router).forward)


def _patch_layer(changes: Patch, module: Any) -> None:
    """Its children are counted already, and still run on this library if the layer stays."""
    if not obstacle(module) and (form := layer.layer_of(module)):
        changes._install(module, changes._first_like(form).forward)


def _own_attentions(module: Any, prefix: str = "") -> list[str]:
    """The names of the patched ones, but for those of another model within it."""
    names = []
    for name, child in module.named_children():
        if is_replaced(child) and is_attention(child):
            names.append(prefix + name)
        elif not isinstance(child, PreTrainedModel):
            names += _own_attentions(child, f"{prefix}{name}.")
    return names


def _is_usual_decoder(model: Any, fused: set[int]) -> bool:
    """Others may read more from a padding mask than its padding, such as positions."""
    attentions = {id(module) for module in model.modules() if is_attention(module)}
    is_text = model.config.get_text_config() is model.config and not model.config.is_encoder_decoder
    return is_text and bool(attentions) and attentions <= fused


def _modules_of(model: Any) -> list[Any]:
    """Those that are transformers', or lie within one that is."""
    if any(kind.__module__.startswith("transformers.") for kind in type(model).__mro__):
        return list(model.modules())
    return list(dict.fromkeys(m for child in model.children() for m in _modules_of(child)))


def patch(model: torch.nn.Module, *, quantize: Any = None) -> Patch:
    """Replaces the attention, linear layers, experts, norms and rotary embeddings of `model`.

    Only this instance changes. Where a gradient is needed, or PyTorch's kernel is faster, PyTorch's
    own code runs. The result says what was replaced and what was skipped. It warns if nothing was
    replaced.

    Args:
        quantize: A format of `quantize_weight`, for the decoder's linear layers and experts. The
            originals are freed, so `undo` leaves them quantised. Without it, the model's state and
            configuration stay as they are.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"patch: model is of type {type(model).__name__}, expected a torch.nn.Module"
        )
    changes = Patch()
    if quantize is not None:
        if (format := dtype_name(quantize)) not in FORMATS.texts:
            raise ValueError(
                f"patch: quantize is {quantize!r}, expected one of {', '.join(FORMATS.texts)}"
            )
        quantized.quantize_decoder(changes, model, format)

    # Leaves come first, as a parent that does their work notes their classes.
    modules = _modules_of(model)
    for module in modules:
        if not module._modules and id(module) not in changes._seen:
            _patch_leaf(changes, module)
    attentions = AttentionPatcher(changes, modules)
    for module in modules:
        if is_attention(module):
            attentions.patch(module)
        elif not class_in("transformers.models", module) or experts.holds_experts(module):
            continue
        elif "experts" in module._modules:
            _patch_sparse_block(changes, module)
        elif parts := feed_forward.parts_of_mlp(module):
            _patch_mlp(changes, module, *parts)
        else:
            _patch_activations(changes, module)
    for module in modules:
        if class_in("transformers.models", module) and layer.has_the_usual_children(module):
            _patch_layer(changes, module)
    for module in modules:
        is_free = isinstance(module, PreTrainedModel) and not obstacle(module, allow_dispatch=True)
        if is_free and (names := _own_attentions(module)):
            changes._install(module, stack_forward(host_class(module).forward, names))
        if isinstance(module, GenerationMixin) and _is_usual_decoder(module, attentions.fused):
            static.install_mask_maker(changes, module)
    return changes._finish(model, list(model.modules()), _ROLES)


def quantized_config(name_or_path: str | os.PathLike, **kwargs: Any) -> Any:
    """The `config` with which `from_pretrained` loads a quantised checkpoint onto this library.

    It takes the arguments of `AutoConfig.from_pretrained`, and the layouts of `load_weight`.
    """
    config = AutoConfig.from_pretrained(name_or_path, **kwargs)
    for owner in (config, config.get_text_config(decoder=True)):
        if (written := getattr(owner, "quantization_config", None)) is not None:
            if written.get("quant_method") != quantized.METHOD:
                reader_for(written)  # It refuses an unknown method before any weight is fetched.
                config.quantization_config = loading.Settings(written).to_dict()
            return config
    raise ValueError(
        f"quantized_config: {name_or_path} has no quantization_config. "
        "Load it as usual, and pass quantize= to patch"
    )
