"""Decoding on a `StaticCache`, whose rows serve as pages."""

import copy
import weakref
from typing import Any

import torch
from torch.nn import functional
from transformers.cache_utils import StaticCache, StaticLayer
from transformers.masking_utils import create_masks_for_generate

from .._guards import serves
from .._patch import Patch
from .passes import shared


def _slots(layer: Any) -> Any:
    """By an index, so that a full cache is an error, as it is in transformers."""
    batch, _, size, _ = layer.keys.shape
    slots = torch.arange(batch * size, device=layer.keys.device).view(batch, size)
    return slots.index_select(1, layer.cumulative_length.view(1)).view(batch)


class Place:
    """As `growth.Place`. Like their mask, all layers follow the length of the first."""

    lengths = None

    def __init__(self, cache: Any, layer: Any) -> None:
        self._layer, self.keys, self.values = layer, layer.keys, layer.values
        self.length = self.keys.shape[2]
        self.slots = shared("place", cache, (self.length, self.keys.device), lambda: _slots(layer))

    def commit(self) -> tuple[Any, Any]:
        self._layer.cumulative_length.add_(1)
        return self.keys, self.values


def may_write(cache: Any) -> bool:
    return type(cache) is StaticCache and not cache.offloading and not torch.is_grad_enabled()


def next_place(cache: Any, index: int, like: Any) -> Place | None:
    layer = cache.layers[index]
    if type(layer) is not StaticLayer or not layer.is_initialized:
        return None
    fits = serves(like, layer.keys, layer.values) and layer.keys.shape[0] == like.shape[0]
    return Place(cache, layer) if fits else None


def _padded(inputs_embeds: Any, attention_mask: Any, **more: Any) -> Any:
    """None but for a plain decode step, on layers of one length."""
    cache: Any = more.get("cache", more.get("past_key_values"))
    if attention_mask is None or inputs_embeds.shape[1] != 1 or not may_write(cache):
        return None
    lengths = {layer.max_cache_len if type(layer) is StaticLayer else 0 for layer in cache.layers}
    missing = min(lengths) - attention_mask.shape[1]
    if len(lengths) > 1 or missing < 0 or more.get("block_sequence_ids") is not None:
        return None
    return functional.pad(attention_mask, (0, missing))


class MaskMaker:
    """Stands for `create_masks_for_generate`, which `generate` calls before each compiled step.

    Its dozen launches come while the GPU is idle. With a padding mask of the cache's length, the
    model makes the same mask within its graph.
    """

    NAME = "create_masks_for_generate"

    def __init__(self) -> None:
        self.is_active = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        padded = _padded(**kwargs) if self.is_active and not args else None
        return create_masks_for_generate(*args, **kwargs) if padded is None else padded

    def __deepcopy__(self, memo: dict) -> "MaskMaker":
        return self

    def __reduce__(self) -> tuple:
        """A pickle loads without this library."""
        return copy.copy, (create_masks_for_generate,)


def install_mask_maker(changes: Patch, model: Any) -> None:
    present = getattr(model, MaskMaker.NAME, create_masks_for_generate)
    if present is not create_masks_for_generate and not isinstance(present, MaskMaker):
        return
    maker = vars(model)[MaskMaker.NAME] = MaskMaker()
    reference = weakref.ref(model)

    def undo() -> None:
        maker.is_active = False
        if (owner := reference()) is not None and vars(owner).get(MaskMaker.NAME) is maker:
            del vars(owner)[MaskMaker.NAME]

    changes._undos.append(undo)
