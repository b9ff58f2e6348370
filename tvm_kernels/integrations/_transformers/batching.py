"""Attention over the paged cache of `generate_batch`.

transformers gathers every sequence's keys into a copy, by a list of their slots. We read the pages
where they lie, by a table made from that list.
"""

from typing import Any, NamedTuple

import torch
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from ... import varlen_attention
from .passes import shared

IMPLEMENTATIONS = ("paged|eager", "paged|sdpa", "sdpa")


class Pages(NamedTuple):
    """One layer's part of the cache."""

    #: `[pages, page_size, H, D]`, or None in a layer with a window, whose pages form a ring.
    keys: Any
    values: Any
    #: Layers of one group use the same slots.
    group: int
    window: int | None
    #: transformers counts so many pages for each of these.
    spacing: int = 1


def pages_of(cache: Any, layer: int) -> Pages | None:
    if type(cache) is not PagedAttentionCache:
        return None
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer]
        if allocator.layer_type == "full_attention":
            # Pages of keys and of values alternate, and both views hold both.
            keys, values = allocator.get_cache_for_block_table(layer)
            return Pages(keys[::2], values[::2], allocator.index, None, spacing=2)
        if allocator.layer_type == "sliding_attention":
            return Pages(None, None, allocator.index, allocator.sliding_window)
    elif hasattr(cache, "layer_index_to_group_indices"):  # As in transformers 5.17.
        group, index = cache.layer_index_to_group_indices[layer]
        if (window := cache.sliding_windows[layer]) != 1:
            return Pages(None, None, group, window)
        rows = cache.key_cache[index], cache.value_cache[index]
        keys, values = (x.unflatten(0, (-1, cache.block_size)) for x in rows)
        return Pages(keys, values, group, None)
    return None


def _key_offsets(pages: Pages, step: dict[str, Any]) -> Any:
    offsets = step["cu_seq_lens_k"]
    kind = "full_attention" if pages.window is None else "sliding_attention"
    return offsets[kind] if isinstance(offsets, dict) else offsets


class Plan(NamedTuple):
    """The kernels' arguments for one step."""

    slots: Any
    page_table: Any
    seq_lens: Any
    q_offsets: Any


def _plan(pages: Pages, step: dict[str, Any]) -> Plan:
    """The table's width follows from shapes alone, as a graph needs."""
    written, read = step["write_index"][pages.group], step["read_index"][pages.group]
    read = read if len(read) else written  # It is empty if no sequence has a past.
    size, offsets = pages.keys.shape[1], _key_offsets(pages, step)
    firsts = offsets[:-1, None] + torch.arange(0, len(read), size, device=read.device)
    table = read[firsts.clamp(max=len(read) - 1)] // (size * pages.spacing)
    slots = written // (size * pages.spacing) * size + written % size
    return Plan(slots, table, offsets.diff(), step["cu_seq_lens_q"])


def plan_for(pages: Pages, step: dict[str, Any]) -> Plan:
    """`step` holds the keywords of the model's call."""
    return shared("plan", step["cache"], pages.group, lambda: _plan(pages, step))


def attend_to_ring(
    q: Any,
    k: Any,
    v: Any,
    cache: Any,
    layer: int,
    pages: Pages,
    step: dict[str, Any],
    **options: Any,
) -> Any:
    """New keys overwrite some that the step still reads, so transformers has to gather them."""
    k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    if hasattr(cache, "layer_to_allocator"):
        k, v = (x[0].transpose(0, 1) for x in cache.update(k, v, layer, kwargs=dict(step)))
    else:
        k, v = cache.update(k, v, layer, step["read_index"], step["write_index"])
    offsets = step["cu_seq_lens_q"], _key_offsets(pages, step)
    return varlen_attention(q, k, v, *offsets, causal=True, window=pages.window, **options)
