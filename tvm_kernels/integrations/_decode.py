"""Decode attention in front of transformers' "eager" and "sdpa".

Those still do the prefill, and whatever `decode_attention` cannot: gradients, dropout, attention
weights, and masks that add a bias.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from .. import decode_attention
from . import _masks
from ._guards import is_result_watched, serves
from ._rebind import own_function

IMPLEMENTATIONS = ("eager", "sdpa")

#: The families whose layers we know.
DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2")
_PLAIN_FILES = tuple(f".modeling_{family.lower()}" for family in DECODERS)


def _is_decode_step(query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> bool:
    return (
        serves(query, key, value)
        and query.shape[2] == 1
        and query.shape[3] % 8 == 0
        and query.shape[3] <= 512
        and key.stride(3) == value.stride(3) == 1
        and (mask is None or mask.shape[1:] == (1, 1, key.shape[2]))
        and not options.get("dropout")
        and options.get("position_bias") is None
        and options.get("s_aux") is None
    )


def _decode(query: Any, key: Any, value: Any, mask: Any, mark: Any, **options: Any) -> Any:
    """Like the originals, it takes the window from the mask."""
    batch, heads, length, size = key.shape
    if mask is None:
        table, lengths = None, torch.full((batch,), length, device=key.device)
    else:
        table, lengths = _masks.seen_slots(mask, mark, batch, heads)
        shape = ((batch * heads - heads + 1) * length, heads, 1, size)
        key, value = (
            x.contiguous().as_strided(shape, (size, length * size, size, 1)) for x in (key, value)
        )
    return decode_attention(
        query.transpose(1, 2), key, value, table, lengths, layout="HND", **options
    )


def _sdpa(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any) -> Any:
    mask = attention_mask
    if _is_decode_step(query, key, value, mask, kwargs) and (
        mask is None or mask.dtype == torch.bool
    ):
        mark = _masks.mark_of(mask)
        return _decode(query, key, value, mask, mark, scale=kwargs.get("scaling")), None
    return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


def _eager(
    original: Callable[..., Any],
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    **kwargs: Any,
) -> Any:
    """`original` also returns the weights, so ours runs only where nobody can read them."""
    mask, mark = attention_mask, _masks.mark_of(attention_mask)
    if (
        mark is not None
        and _is_decode_step(query, key, value, mask, kwargs)
        and not kwargs.get("output_attentions", module.config.output_attentions)
        and not is_result_watched(module)
    ):
        options = {"scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap")}
        return _decode(query, key, value, mask, mark, **options), None
    return original(module, query, key, value, mask, **kwargs)


class Attentions:
    """Stands for `ALL_ATTENTION_FUNCTIONS` in the forward of a patched attention module."""

    def __init__(self, family: Any) -> None:
        self._family = family  # The modelling file. A trace must not read `sys.modules`.
        self._their_eager = own_function(family, "eager_attention_forward")
        self._our_eager = functools.partial(_eager, self._their_eager)

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        """`default` is the family's eager function of the time of the patch, so it is read anew."""
        family = self._family
        theirs = family.ALL_ATTENTION_FUNCTIONS.get_interface(name, family.eager_attention_forward)
        if theirs is sdpa_attention_forward:
            return _sdpa
        return self._our_eager if theirs is self._their_eager else theirs


def _eager_by_name(module: Any, *args: Any, **kwargs: Any) -> Any:
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    family = next(file for file in files if hasattr(file, "eager_attention_forward"))
    # Some families add sinks or biases that they read off the module.
    if not family.__name__.endswith(_PLAIN_FILES):
        return family.eager_attention_forward(module, *args, **kwargs)
    return _eager(family.eager_attention_forward, module, *args, **kwargs)


# For `set_attn_implementation`, on a model that is not patched.
for _name, _function in (("eager", _eager_by_name), ("sdpa", _sdpa)):
    AttentionInterface.register(f"tvm_kernels_{_name}", _function)
    AttentionMaskInterface.register(
        f"tvm_kernels_{_name}",
        functools.partial(_masks.marked, ALL_MASK_ATTENTION_FUNCTIONS[_name]),
    )
