"""Decode attention, one query token at a time."""

from typing import Any

import numpy as np

from .._dtypes import numpy_dtype
from .expected import FLOAT32_ERROR, Expected, step, wide
from .sample import Model, Sample, call, reference


def as_pages(cache: np.ndarray, layout: str) -> np.ndarray:
    """A view of `[pages, page_size, Hkv, D]`, in the dtype that its bits have."""
    cache = cache.view(numpy_dtype("float8_e4m3fn")) if cache.dtype == np.uint8 else cache
    return cache.swapaxes(1, 2) if layout == "HND" else cache


def _seen_keys(length: int, start: int, mask: np.ndarray, window: int | None) -> np.ndarray:
    """`[drafts, length]`: which keys each draft sees."""
    prefix = length - len(mask)
    positions = np.concatenate([np.arange(prefix), prefix + mask.sum(axis=1) - 1])
    seen = np.concatenate([np.ones((len(mask), prefix), bool), mask], axis=1)
    if window is not None:
        seen &= positions > positions[prefix:, None] - window
    return seen & (np.arange(length) >= start)


def _attend(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, softcap: float | None, sinks: Any, rounding: float
) -> tuple[np.ndarray, ...]:
    """Scaled queries `[Hkv, group, D]` over `[Hkv, keys, D]`: o and lse, each with its slack."""
    logits = q @ k.mT
    if softcap is not None:
        logits = softcap * np.tanh(logits / softcap)
    top = np.maximum(logits.max(axis=-1, keepdims=True), sinks)
    total = np.exp(logits - top).sum(axis=-1, keepdims=True) + np.exp(sinks - top)
    p, lse = np.exp(logits - top) / total, top + np.log(total)
    o = p @ v
    logit_error = FLOAT32_ERROR * (1 + np.abs(lse) + (np.abs(q) @ np.abs(k).mT).max(-1)[..., None])
    # Each probability may be rounded. Those errors are independent, and this is seven deviations.
    spread = 4 * rounding * np.sqrt(p**2 @ v**2)
    return o, spread + 2 * logit_error * (p @ np.abs(v)), lse[..., 0], logit_error[..., 0]


def _decode_sample(m: Model) -> Sample | None:
    if m.head_size % 8:
        return None
    # A GPU shares out the work in one way for narrow tables, and in another for wide ones.
    table = m.rng.integers(0, m.pages, (m.tokens, 32 if m.stored is None else 1024), np.int32)
    if not m.is_complete:
        return call(m.queries(), *m.caches(), table, m.positions(), return_lse=True)
    return call(
        np.stack([m.queries() for _ in range(3)], axis=1),
        *m.caches(),
        table,
        m.positions().clip(40),
        return_lse=True,
        sinks=5 * m.positive(4 * m.heads),
        seq_starts=np.full(m.tokens, 20, np.int32),
        q_lens=np.arange(m.tokens, dtype=np.int32) % 2 + 2,
        draft_mask=np.tile(np.eye(3, dtype=bool), (m.tokens, 1, 1)),
        **m.cache_scales(),
    )


@reference(_decode_sample)
@np.errstate(all="ignore")
def decode_attention(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    page_table: np.ndarray | None,
    seq_lens: np.ndarray,
    *,
    scale: float | None = None,
    layout: str = "NHD",
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    seq_starts: np.ndarray | None = None,
    q_lens: np.ndarray | None = None,
    draft_mask: np.ndarray | None = None,
    out_dtype: str | None = None,
    out_scale: float = 1.0,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Any:
    k_cache, v_cache = as_pages(k_cache, layout), as_pages(v_cache, layout)
    _, page_size, heads, size = k_cache.shape
    batch, drafts, group = len(q), q.shape[1] if q.ndim == 4 else 1, q.shape[-2] // heads
    queries = wide(q).reshape(batch, drafts, heads, group, size)
    queries *= size**-0.5 if scale is None else scale
    masks = np.tri(drafts, dtype=bool) if draft_mask is None else draft_mask
    masks = np.broadcast_to(masks, (batch, drafts, drafts))
    sink_logits = -np.inf if sinks is None else wide(sinks).reshape(heads, group, 1)
    sink_logits = np.minimum(sink_logits, float(np.finfo(np.float32).max))
    rounding = float(step(np.ones(()), q.dtype.name)) / 2

    o, o_slack = np.zeros_like(queries), np.zeros_like(queries)
    lse, lse_slack = np.full(queries.shape[:-1], -np.inf), np.zeros(queries.shape[:-1])
    for b in np.flatnonzero(seq_lens):
        count = drafts if q_lens is None else q_lens[b]
        start = 0 if seq_starts is None else seq_starts[b]
        for t, seen in enumerate(_seen_keys(seq_lens[b], start, masks[b, :count, :count], window)):
            entries, tokens = np.divmod(np.flatnonzero(seen), page_size)
            if len(tokens) == 0:
                continue
            pages = b if page_table is None else page_table[b, entries]
            k = wide(k_cache[pages, tokens]).swapaxes(0, 1) * wide(k_scale).reshape(-1, 1, 1)
            v = wide(v_cache[pages, tokens]).swapaxes(0, 1) * wide(v_scale).reshape(-1, 1, 1)
            results = _attend(queries[b, t], k, v, softcap, sink_logits, rounding)
            o[b, t], o_slack[b, t], lse[b, t], lse_slack[b, t] = results

    output = Expected(o.reshape(q.shape), out_dtype or q.dtype.name, o_slack.reshape(q.shape))
    statistic = Expected(lse.reshape(q.shape[:-1]), "float32", lse_slack.reshape(q.shape[:-1]))
    output = output.divided_by(out_scale)
    return (output, statistic) if return_lse else output


def _merge_sample(m: Model) -> Sample:
    lse = m.normal(2, m.tokens, 4 * m.heads, dtype="float32")
    return call(m.queries(), lse[0], m.queries(), lse[1])


@reference(_merge_sample)
@np.errstate(all="ignore")
def merge_attention(
    o_a: np.ndarray, lse_a: np.ndarray, o_b: np.ndarray, lse_b: np.ndarray
) -> tuple[Expected, Expected]:
    lse_a, lse_b = (np.where(np.isinf(own), -np.inf, own) for own in (lse_a, lse_b))
    lse = np.logaddexp(wide(lse_a), wide(lse_b))
    a, b = (
        np.where(own[..., None] == -np.inf, 0, np.exp(own - lse)[..., None] * wide(o))
        for o, own in ((o_a, lse_a), (o_b, lse_b))
    )
    error = FLOAT32_ERROR * (1 + np.nan_to_num(np.abs(lse), posinf=0))
    merged = Expected(a + b, o_a.dtype.name, error[..., None] * (np.abs(a) + np.abs(b)))
    return merged, Expected(lse, "float32", error)
