"""Our attention in front of transformers' "eager" and "sdpa".

Those still do whatever ours cannot: gradients, dropout, attention weights and position biases.
"""

import dataclasses
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from ... import attention, decode_attention
from .. import _speed
from .._guards import is_result_watched, needs_gradient, serves
from .._rebind import own_function
from . import masks
from .passes import current_pass, shared
from .probe import agree, noise, probe

IMPLEMENTATIONS = ("eager", "sdpa")

_EAGER = "eager_attention_forward"
_EAGER_OPTIONS = {"scaling", "dropout", "softcap"}

# Early releases ignore a softcap under "sdpa", and so must we. Later ones raise.
SDPA_REFUSES_SOFTCAP = "softcap" in inspect.unwrap(sdpa_attention_forward).__code__.co_consts


def is_head_size(size: int) -> bool:
    return size % 8 == 0 and 0 < size <= 512


def _takes(query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> bool:
    return (
        serves(query, key, value)
        and query.ndim == 4
        and query.shape[0] == key.shape[0]
        and key.shape[:3] == value.shape[:3]
        and is_head_size(query.shape[3])
        and is_head_size(value.shape[3])
        and key.stride(3) == value.stride(3) == 1
        and (mask is None or is_mask_for(mask, key.shape[2]))
        and not options.get("dropout")
        and options.get("position_bias") is None
    )


def is_mask_for(mask: Any, length: int) -> bool:
    if not torch.is_tensor(mask) or mask.ndim != 4 or mask.shape[3] != length:
        return False
    return mask.dtype == torch.bool or serves(mask)


def only_hides_keys(mask: Any, mark: Any) -> bool:
    """Of a single query."""
    return mask is None or (mask.shape[1:3] == (1, 1) and (mask.dtype == torch.bool or bool(mark)))


def decode(
    query: Any, key: Any, value: Any, mask: Any, mark: Any, lengths: Any, **options: Any
) -> Any:
    """Of `[B, 1, H, D]` or `[B, H, D]`. Like the originals, it takes the window from the mask."""
    batch, heads, length, size = key.shape
    if mask is None:
        table = None
        lengths = torch.full((batch,), length, device=key.device) if lengths is None else lengths
    else:
        if key.stride() != value.stride() or key.stride(2) != size or key.stride(0) % size:
            key, value = (x.clone(memory_format=torch.contiguous_format) for x in (key, value))
        step = key.stride(0) // size
        table, lengths = masks.seen_slots(mask, mark, batch, step)
        tokens = ((batch - 1) * step + length, heads, 1, size), (size, key.stride(1), size, 1)
        key, value = key.as_strided(*tokens), value.as_strided(*tokens)
    return decode_attention(query, key, value, table, lengths, layout="HND", **options)


def _is_decode_step(query: Any, value: Any, mask: Any, mark: Any) -> bool:
    return query.shape[2] == 1 and query.shape[3] == value.shape[3] and only_hides_keys(mask, mark)


def _prefill(query: Any, key: Any, value: Any, mask: Any, window: Any, **options: Any) -> Any:
    if mask is not None:
        is_worth_a_wait = masks.mark_of(mask) and mask.shape[2] == query.shape[2] > 1
        window = window if type(window) is int and window > 0 else None
        options |= masks.for_prefill(mask, window) if is_worth_a_wait else {"mask": mask}
    return attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), **options)


def sdpa(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any) -> Any:
    mask, scale, count = attention_mask, kwargs.get("scaling"), query.shape[2]
    is_refused = SDPA_REFUSES_SOFTCAP and kwargs.get("softcap") is not None
    if _takes(query, key, value, mask, kwargs) and not is_refused:
        mark = masks.mark_of(mask)
        if _is_decode_step(query, value, mask, mark):
            return decode(query.transpose(1, 2), key, value, mask, mark, None, scale=scale), None
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        causal = bool(causal and mask is None and count > 1)
        is_latent = mask is None and query.shape[3] != value.shape[3]
        is_usual = mark is None and query.shape[1] == key.shape[1] and not is_latent
        if _speed.wins_attention(query, is_usual) and (not causal or key.shape[2] >= count):
            if causal:  # SDPA aligns it at the start, as an empty static cache needs.
                key, value = key[:, :, :count], value[:, :, :count]
            window = kwargs.get("sliding_window")
            return _prefill(query, key, value, mask, window, scale=scale, causal=causal), None
    return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


def are_weights_unread(module: Any, kwargs: dict[str, Any], is_vouched: bool = False) -> bool:
    running = current_pass()
    return (
        (is_vouched or (running is not None and running.drops_weights))
        and not kwargs.get("output_attentions", is_vouched and module.config.output_attentions)
        and not is_result_watched(module)
    )


@dataclasses.dataclass(frozen=True)
class Eager:
    """Stands for a family's eager function."""

    original: Callable[..., Any]
    has_softcap: bool
    has_sinks: bool
    #: Chosen by name, it has no stack to ask, and trusts the masks that transformers made.
    trusts_marks: bool = False

    def __call__(
        self,
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mask, mark = attention_mask, masks.mark_of(attention_mask)
        sinks = module.sinks if self.has_sinks else None
        if (
            args
            or not are_weights_unread(module, kwargs, self.trusts_marks and mark is not None)
            or not _takes(query, key, value, mask, kwargs)
            or (mask is not None and not mask.is_floating_point())
            or kwargs.get("scaling") is None
            or needs_gradient(sinks)
        ):
            return self.original(module, query, key, value, mask, *args, **kwargs)
        softcap = kwargs.get("softcap") if self.has_softcap else None
        options = {"scale": kwargs["scaling"], "softcap": softcap, "sinks": sinks}
        if _is_decode_step(query, value, mask, mark):
            return decode(query.transpose(1, 2), key, value, mask, mark, None, **options), None
        return _prefill(query, key, value, mask, kwargs.get("sliding_window"), **options), None


@probe
def eager_of(function: Any) -> Eager | None:
    code, parameters = inspect.unwrap(function).__code__, inspect.signature(function).parameters
    *options, rest = [*parameters][5:]
    reads_the_rest = any(rest in str(step.argval) for step in dis.get_instructions(code))
    if reads_the_rest or not {*options} <= _EAGER_OPTIONS:
        return None
    form = Eager(function, "softcap" in options, "sinks" in code.co_names)
    # Any other setting that it reads off the module is missing, and fails the probe.
    groups = 2 if "num_key_value_groups" in code.co_names else 1
    module = types.SimpleNamespace(num_key_value_groups=groups, training=False, sinks=noise(4))
    q, (k, v), mask = 4 * noise(2, 4, 3, 8), noise(2, 2, 4 // groups, 5, 8), noise(2, 1, 3, 5)
    theirs, _ = function(module, q, k, v, mask, scaling=0.3, dropout=0.0, softcap=2.0)
    logits = 0.3 * q @ k.repeat_interleave(groups, 1).mT
    logits = (2 * (logits / 2).tanh() if form.has_softcap else logits) + mask
    total = logits.exp().sum(-1, keepdim=True) + form.has_sinks * module.sinks.exp()[:, None, None]
    ours = (logits.exp() / total) @ v.repeat_interleave(groups, 1)
    return form if agree(theirs, ours.transpose(1, 2)) else None


class Attentions:
    """Stands for `ALL_ATTENTION_FUNCTIONS` in the forward of a patched attention module."""

    def __init__(self, family: Any) -> None:
        self._family = family  # The modelling file. A trace must not read `sys.modules`.
        self.eager = eager_of(own_function(family, _EAGER))

    def of(self, config: Any) -> Callable[..., Any]:
        """Layers share it, as a configuration is slow to read."""
        return shared(
            "attention", config, self, lambda: self.get_interface(config._attn_implementation)
        )

    def get_interface(self, name: str, default: Any = None) -> Callable[..., Any]:
        """`default` is the family's eager function of the time of the patch, so it is read anew."""
        family, eager = self._family, self.eager
        theirs = family.ALL_ATTENTION_FUNCTIONS.get_interface(name, family.eager_attention_forward)
        if theirs is sdpa_attention_forward:
            return sdpa
        return eager if eager is not None and theirs is eager.original else theirs


@functools.cache
def _trusting(function: Any) -> Callable[..., Any]:
    form = eager_of(function)
    return function if form is None else dataclasses.replace(form, trusts_marks=True)


def _eager_by_name(module: Any, *args: Any, **kwargs: Any) -> Any:
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    family = next(file for file in files if hasattr(file, _EAGER))
    own = None if torch.compiler.is_compiling() else own_function(family, _EAGER)
    return (_trusting(own) if own else getattr(family, _EAGER))(module, *args, **kwargs)


# For `set_attn_implementation`, on a model that is not patched.
for _name, _function in (("eager", _eager_by_name), ("sdpa", sdpa)):
    AttentionInterface.register(f"tvm_kernels_{_name}", _function)
    AttentionMaskInterface.register(
        f"tvm_kernels_{_name}",
        functools.partial(masks.marked, ALL_MASK_ATTENTION_FUNCTIONS[_name]),
    )
