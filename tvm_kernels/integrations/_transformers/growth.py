"""Lets a `DynamicCache` grow in place, where transformers copies all of it for every token.

The cache and its layers stay transformers' own. Their keys and values become views of buffers with
room to spare, and the newest view of the keys carries the only right to write there. So whatever
replaces that view, as cropping, beam search and offloading do, drops the room with it, and no
tensor that was handed out ever changes.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ... import append_kv
from .._guards import serves
from .passes import shared

# It holds plain tuples, so that a pickled cache loads without this library.
_ROOM = "_tvm_kernels_room"

# Room is an eighth of the length, and at least this. It trades memory for rarer copies.
_LEAST_ROOM = 128


def may_grow(cache: Any) -> bool:
    """A write in place would spoil what autograd has saved."""
    if type(cache) is not DynamicCache or torch.compiler.is_compiling():
        return False
    return not cache.offloading and not torch.is_grad_enabled()


class Place:
    """Where a layer's next token goes. `slots` and `lengths` are the kernels' arguments for it."""

    def __init__(self, cache: Any, layer: Any, room: tuple) -> None:
        self._layer = layer
        _, self.keys, self.values, self._all_slots, self._all_lengths, self._used = room
        #: Of the keys that `commit` returns.
        self.length = layer.keys.shape[2] + 1
        alike = self._used, self.length, self._all_slots.shape, self.keys.device
        self.slots, self.lengths = shared("room", cache, alike, self._indices)

    def _indices(self) -> tuple[Any, Any]:
        return self._all_slots[self._used], self._all_lengths[self.length - 1]

    def commit(self) -> tuple[Any, Any]:
        """Once the token is written. Returns what `update` would."""
        layer, length, end = self._layer, self.length, self._used + 1
        keys = self.keys.narrow(2, end - length, length)
        values = self.values.narrow(2, end - length, length)
        del vars(layer.keys)[_ROOM]
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length += 1
            if length >= layer.sliding_window:
                layer.keys, layer.values = (
                    x[:, :, -layer.sliding_window + 1 :] for x in (keys, values)
                )
        room = self.keys, self.values, self._all_slots, self._all_lengths, end
        vars(layer.keys)[_ROOM] = layer.values, *room
        return keys, values


def _layer_of(cache: Any, index: int) -> Any:
    layer = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) is DynamicSlidingWindowLayer:
        return None if getattr(layer, "record_past", False) else layer
    return layer if type(layer) is DynamicLayer else None


def _with_room(keys: Any, values: Any) -> tuple:
    batch, heads, length, _ = keys.shape
    size = length + max(_LEAST_ROOM, length // 8)
    buffers = [x.new_empty(batch, heads, size, x.shape[3]) for x in (keys, values)]
    for buffer, x in zip(buffers, (keys, values), strict=True):
        buffer[:, :, :length] = x
    slots = torch.arange(batch * size, device=keys.device).view(batch, size).T.contiguous()
    return values, *buffers, slots, (slots[:, :1] + 1).repeat(1, batch), length


def next_place(cache: Any, index: int, like: Any) -> Place | None:
    """For one token of each sequence, with the batch, dtype and device of `like`.

    None unless the layer is as its last update left it. Where something replaces its tensors at
    every step, room would be made in vain.
    """
    layer = _layer_of(cache, index)
    room = getattr(getattr(layer, "keys", None), _ROOM, None)
    if room is None or room[0] is not layer.values or not serves(like, layer.keys, layer.values):
        return None
    if layer.keys.shape[0] != like.shape[0]:
        return None
    is_full = len(room) == 1 or room[-1] == room[1].shape[2]
    if is_full or (room[1].is_inference() and not torch.is_inference_mode_enabled()):
        room = _with_room(layer.keys, layer.values)
    return Place(cache, layer, room)


class Growing(DynamicCache):
    """Stands for a cache in the forward of one attention module, and shares all its state."""

    def __init__(self, cache: Any) -> None:
        self.__dict__ = vars(cache)

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        is_plain = keys.ndim == 4 and keys.shape[:3] == values.shape[:3] and serves(keys, values)
        is_one = is_plain and keys.shape[2] == 1
        if is_one and (place := next_place(self, layer_idx, keys)):
            new = keys[:, :, 0], values[:, :, 0]
            append_kv(place.keys, place.values, *new, place.slots, layout="HND")
            return place.commit()
        result = super().update(keys, values, layer_idx, *args, **kwargs)
        if is_plain and (layer := _layer_of(self, layer_idx)) is not None:
            vars(layer.keys)[_ROOM] = (layer.values,)
        return result
