"""Decode attention as an implementation of transformers' attention interface.

There is one for each implementation that it can stand in front of. That one still does the prefill,
and whatever `decode_attention` cannot: dropout, attention weights, and masks that add a bias.
"""

import copy
import functools
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import decode_attention
from ._patch import Patch, serves

IMPLEMENTATIONS = {original: f"tvm_kernels_{original}" for original in ("eager", "sdpa")}


class RoutedConfig:
    """A model's configuration, but for the name of its attention. All else goes to the original."""

    _config: Any
    _patch: Patch
    _family: Any  # The Python module of the layer's class. A trace must not read `sys.modules`.

    def __init__(self, config: Any, patch: Patch, family: Any) -> None:
        self.__dict__.update(_config=config, _patch=patch, _family=family)

    @property
    def _attn_implementation(self) -> str:
        name = self._config._attn_implementation
        return IMPLEMENTATIONS.get(name, name) if self._patch._is_active else name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __repr__(self) -> str:
        return repr(self._config)

    def __deepcopy__(self, memo: dict) -> "RoutedConfig":
        return RoutedConfig(copy.deepcopy(self._config, memo), self._patch, self._family)

    def __reduce_ex__(self, protocol: object) -> tuple:
        """A pickle holds the configuration itself."""
        return next, (iter([self._config]),)


def _mask(original: str, *args: Any, **kwargs: Any) -> Any:
    """A decode step's mask is boolean. A float one that arrives later is thus the caller's own."""
    mask = ALL_MASK_ATTENTION_FUNCTIONS[original](*args, **kwargs)
    if mask is None or mask.shape[2] != 1:
        return mask
    mask = mask == 0 if mask.is_floating_point() else mask
    if not torch.compiler.is_compiling():
        mask._tvm_kernels_slots = {}  # Nothing changes this mask, so all layers can share them.
    return mask


def _seen_slots(mask: Any, batch: int, heads: int) -> tuple[Any, Any]:
    """A page table and lengths for pages of one token, so any mask works with no host check."""
    known = {} if torch.compiler.is_compiling() else getattr(mask, "_tvm_kernels_slots", {})
    if heads not in known:
        seen = mask[:, 0, 0].expand(batch, -1)
        first = torch.arange(batch, device=mask.device)[:, None] * (heads * seen.shape[1])
        known[heads] = first + (~seen).to(torch.uint8).argsort(dim=1, stable=True), seen.sum(1)
    return known[heads]


def _decode(query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    batch, heads, length, size = key.shape
    if mask is None:
        table, lengths = None, torch.full((batch,), length, device=key.device)
    else:
        table, lengths = _seen_slots(mask, batch, heads)
        shape = ((batch * heads - heads + 1) * length, heads, 1, size)
        key, value = (
            x.contiguous().as_strided(shape, (size, length * size, size, 1)) for x in (key, value)
        )
    return decode_attention(
        query.transpose(1, 2), key, value, table, lengths, layout="HND", **options
    )


def _attend(
    original: str, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> Any:
    mask, size = attention_mask, query.shape[3]
    is_boolean = mask is not None and mask.dtype == torch.bool
    if (
        query.shape[2] == 1
        and serves(query, key, value)
        and size % 8 == 0
        and size <= 512
        and key.stride(3) == value.stride(3) == 1
        and (mask is None or (is_boolean and mask.shape[1:] == (1, 1, key.shape[2])))
        and not kwargs.get("dropout")
        and not kwargs.get("output_attentions", module.config.output_attentions)
    ):
        # Like the original, it takes the window from the mask, and a soft cap only in eager.
        softcap = kwargs.get("softcap") if original == "eager" else None
        return _decode(query, key, value, mask, scale=kwargs.get("scaling"), softcap=softcap), None
    if original != "eager":
        return ALL_ATTENTION_FUNCTIONS[original](module, query, key, value, mask, **kwargs)
    if is_boolean:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    is_routed = type(module.config) is RoutedConfig
    family = module.config._family if is_routed else sys.modules[type(module).__module__]
    return family.eager_attention_forward(module, query, key, value, mask, **kwargs)


for _original, _name in IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, functools.partial(_attend, _original))
    AttentionMaskInterface.register(_name, functools.partial(_mask, _original))
