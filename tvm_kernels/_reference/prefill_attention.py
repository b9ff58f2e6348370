"""Attention over many queries, a sequence and a block of its queries at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from .attention import as_pages
from .expected import FLOAT32_ERROR, Expected, step, wide
from .sample import Model, Sample, call, reference

#: The logits that are held at a time.
_BLOCK = 2**18

#: A mask below this absorbs any logit, in float64 as in float32.
_ABSORBING = -(2.0**120)


@dataclass
class _Softmax:
    dtype: str
    causal: bool
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: np.ndarray | None

    def seen(self, positions: np.ndarray, keys: int) -> np.ndarray:
        """`[queries, keys]`, but for the mask."""
        distance = positions[:, None] - np.arange(keys)
        seen = distance >= 0 if self.causal else np.ones(distance.shape, bool)
        return seen if self.window is None else seen & (np.abs(distance) < self.window)

    def attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray) -> tuple:
        """`[Hkv, group, queries, D]` over `[Hkv, 1, keys, D]`: o and lse, each with its slack."""
        q = q * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        logits, is_hidden = q @ k.mT, bias == -np.inf
        if self.softcap is not None:
            logits = self.softcap * np.tanh(logits / self.softcap)
        logits += bias
        np.copyto(logits, -np.inf, where=is_hidden)
        top = logits.max(axis=-1, keepdims=True)
        is_empty = top == -np.inf
        top[is_empty] = 0
        weights = np.exp(logits - top)
        sum_of_keys = weights.sum(axis=-1, keepdims=True)
        sinks = -np.inf if self.sinks is None else wide(self.sinks).reshape(*q.shape[:2], 1, 1)
        sinks = np.minimum(sinks, float(np.finfo(np.float32).max))
        lse = np.where(is_empty, -np.inf, np.logaddexp(top + np.log(sum_of_keys), sinks))
        factor = np.where(is_empty, 0, 1 / (sum_of_keys + np.exp(sinks - top)))

        products = (np.abs(q) @ np.abs(k).mT).max(-1, where=~is_hidden, initial=0, keepdims=True)
        lse_error = FLOAT32_ERROR * (1 + products + np.where(is_empty, 0, np.abs(lse)))
        logit_error = np.where(lse < _ABSORBING, FLOAT32_ERROR, lse_error)
        # Each weight may be rounded to q's dtype, perhaps to a subnormal or to zero. Those errors
        # are independent, and this is seven deviations.
        relative, least = step(np.array([1.0, 0.0]), self.dtype) / 2
        roundings = np.maximum(relative * weights, np.minimum(weights, least))
        slack = 4 * np.sqrt(roundings**2 @ v**2) + 2 * logit_error * (weights @ np.abs(v))
        return weights @ v * factor, slack * factor, lse[..., 0], lse_error[..., 0]


class _Results:
    """Of rows that see nothing, until `add` fills them."""

    def __init__(self, q: np.ndarray, value_size: int, softmax: _Softmax) -> None:
        self.q, self.softmax = q, softmax
        self.o, self.o_slack = np.zeros((2, *q.shape[:-1], value_size))
        self.lse, self.lse_slack = np.full(q.shape[:-1], -np.inf), np.zeros(q.shape[:-1])

    @np.errstate(all="ignore")
    def add(
        self,
        rows: int | slice,
        keys: int,
        read: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        mask: np.ndarray | None = None,
    ) -> None:
        """One sequence. `read` gives K and V at some positions, and `mask` is `[Hq, Sq, Sk]`."""
        queries, q_heads, _ = (q := wide(self.q[rows])).shape
        if q.size == 0 or keys == 0:
            return
        positions = np.arange(queries) + keys - queries
        first = np.argmax(self.softmax.seen(positions[:1].clip(0), keys))
        k, v = (array.swapaxes(0, 1)[:, None] for array in read(np.arange(first, keys)))
        q = q.swapaxes(0, 1).reshape(len(k), -1, queries, q.shape[-1])
        count = max(_BLOCK // (q_heads * keys), 16)
        for block in (slice(start, start + count) for start in range(0, queries, count)):
            seen = self.softmax.seen(positions[block], keys)
            if not (used := np.flatnonzero(seen.any(axis=0))).size:
                continue
            span, own = slice(used[0], used[-1] + 1), slice(used[0] - first, used[-1] + 1 - first)
            bias = np.where(seen[:, span], 0, -np.inf)
            if mask is not None:
                part = mask[:, block, span].reshape(*q.shape[:2], *bias.shape)
                added = np.where(part, 0, -np.inf) if part.dtype == bool else wide(part)
                bias = np.where(seen[:, span], added, -np.inf)
            results = self.softmax.attend(q[:, :, block], k[:, :, own], v[:, :, own], bias)
            targets = (self.o, self.o_slack, self.lse, self.lse_slack)
            for target, result in zip(targets, results, strict=True):
                target[rows][block] = result.reshape(q_heads, *result.shape[2:]).swapaxes(0, 1)

    def expected(self, return_lse: bool) -> Any:
        o = Expected(self.o, self.q.dtype.name, self.o_slack)
        return (o, Expected(self.lse, "float32", self.lse_slack)) if return_lse else o


def _reader(k: np.ndarray, v: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    return lambda positions: (wide(k[positions]), wide(v[positions]))


def _sinks(m: Model) -> dict[str, Any]:
    return m.optional(sinks=3 * m.positive(4 * m.heads))


def _attention_sample(m: Model) -> Sample | None:
    if m.head_size % 8:
        return None
    queries, keys = 2 * m.tokens + 1, 2 * m.tokens + 70
    q = m.normal(2, queries, 4 * m.heads, m.head_size)
    k, v = m.normal(2, 2, keys, m.heads, m.head_size)
    mask = m.optional(mask=m.rng.random((2, 1, queries, keys)) < 0.7)
    return call(q, k, v, causal=m.head_size != 64, return_lse=True, **mask, **_sinks(m))


@reference(_attention_sample)
def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    causal: bool = False,
    mask: np.ndarray | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    return_lse: bool = False,
) -> Any:
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    masks = None if mask is None else np.broadcast_to(mask, (batch, heads, queries, keys))
    results = _Results(
        q, v.shape[-1], _Softmax(q.dtype.name, causal, scale, window, softcap, sinks)
    )
    for b in range(batch):
        results.add(b, keys, _reader(k[b], v[b]), None if masks is None else masks[b])
    return results.expected(return_lse)


def _packed_queries(m: Model) -> tuple[np.ndarray, np.ndarray]:
    """A long sequence, a single token, a short sequence, and a row of padding."""
    offsets = np.cumsum([0, 2 * m.tokens + 5, 1, m.tokens], dtype=np.int32)
    return m.normal(offsets[-1] + 1, 4 * m.heads, m.head_size), offsets


def _varlen_sample(m: Model) -> Sample | None:
    if m.head_size % 8:
        return None
    q, offsets = _packed_queries(m)
    k, v = m.normal(2, 3 * len(q), m.heads, m.head_size)
    more = m.optional(k_offsets=3 * offsets) | _sinks(m)
    return call(q, k, v, offsets, causal=m.head_size != 64, return_lse=True, **more)


@reference(_varlen_sample)
def varlen_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    q_offsets: np.ndarray,
    k_offsets: np.ndarray | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    return_lse: bool = False,
) -> Any:
    results = _Results(
        q, v.shape[-1], _Softmax(q.dtype.name, causal, scale, window, softcap, sinks)
    )
    k_offsets = q_offsets if k_offsets is None else k_offsets
    for rows, (begin, end) in zip(pairwise(q_offsets), pairwise(k_offsets), strict=True):
        results.add(slice(*rows), int(end - begin), _reader(k[begin:end], v[begin:end]))
    return results.expected(return_lse)


def _paged_sample(m: Model) -> Sample | None:
    if m.head_size % 8:
        return None
    q, offsets = _packed_queries(m)
    lengths = np.diff(offsets) + np.array([0, 300, 70], np.int32)
    table = m.rng.integers(0, m.pages, (3, lengths.max() // 16 + 1), np.int32)
    more = m.cache_scales() | _sinks(m)
    return call(q, *m.caches(), table, lengths, offsets, return_lse=True, **more)


@reference(_paged_sample)
def paged_attention(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    page_table: np.ndarray | None,
    seq_lens: np.ndarray,
    q_offsets: np.ndarray,
    *,
    causal: bool = True,
    scale: float | None = None,
    layout: str = "NHD",
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Any:
    k, v = as_pages(k_cache, layout), as_pages(v_cache, layout)
    results = _Results(
        q, v.shape[-1], _Softmax(q.dtype.name, causal, scale, window, softcap, sinks)
    )
    for b, rows in enumerate(pairwise(q_offsets)):

        def read(positions: np.ndarray, b: int = b) -> tuple[np.ndarray, np.ndarray]:
            entries, tokens = np.divmod(positions, k.shape[1])
            pages = b if page_table is None else page_table[b, entries]
            return (
                wide(k[pages, tokens]) * wide(k_scale).reshape(-1, 1),
                wide(v[pages, tokens]) * wide(v_scale).reshape(-1, 1),
            )

        results.add(slice(*rows), int(seq_lens[b]), read)
    return results.expected(return_lse)
