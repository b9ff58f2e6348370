"""The rotary embedding, and the ways into a KV cache."""

from typing import Any

import numpy as np

from .attention import as_pages
from .expected import Bounded, Expected, wide
from .norms import rms_normalized
from .sample import Model, Sample, call, reference


def _rotated(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    positions: np.ndarray | None = None,
    interleaved: bool = False,
    norm_weight: np.ndarray | None = None,
    eps: float = 1e-6,
    rounding: str = "once",
    norm_rounding: str | None = None,
) -> Bounded:
    dtype, pairs, v = x.dtype.name, cos.shape[-1], Bounded(wide(x))
    if norm_weight is not None and x.size:
        rows = v.value.reshape(-1, *norm_weight.shape)
        v = rms_normalized(rows, norm_weight, eps, dtype, norm_rounding or rounding)
        v = v.round(dtype).reshape(x.shape)

    def per_head(table: np.ndarray) -> np.ndarray:
        if positions is not None:
            return wide(table[positions])[..., None, :]
        return wide(table) if table.ndim == x.ndim else wide(table)[..., None, :]

    def product(channels: slice, factor: np.ndarray) -> Bounded:
        exact = v[..., channels] * factor
        return exact.round(cos.dtype.name) if rounding == "stepwise" else exact

    a, b = (
        slice(i, 2 * pairs, 2) if interleaved else slice(i * pairs, (i + 1) * pairs) for i in (0, 1)
    )
    value, error = v.value.copy(), np.broadcast_to(v.error, x.shape).copy()
    for own, other, sign in ((a, b, -1), (b, a, 1)):
        turned = product(own, per_head(cos)) + product(other, sign * per_head(sin))
        value[..., own], error[..., own] = turned.value, turned.error
    return Bounded(value, error)


def _tables(m: Model) -> tuple[np.ndarray, np.ndarray]:
    angles = m.rng.uniform(0, 7, (512, m.head_size // 2)).astype(np.float32)
    return np.cos(angles), np.sin(angles)


def _new_tokens(m: Model) -> tuple[np.ndarray, ...]:
    """k, v and their slots."""
    k, v = m.normal(2, m.tokens, m.heads, m.head_size)
    return k, v, m.rng.permutation(16 * m.pages)[: m.tokens].astype(np.int32)


def _rope_sample(m: Model) -> Sample:
    return call(
        m.queries(), *_tables(m), positions=m.positions(), norm_weight=m.normal(m.head_size)
    )


@reference(_rope_sample)
@np.errstate(all="ignore")
def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, **options: Any) -> Expected:
    return _rotated(x, cos, sin, **options).stored(x.dtype.name)


def _appended(
    cache: np.ndarray, new: Bounded, slots: np.ndarray, layout: str, scale: Any
) -> Expected:
    pages = as_pages(cache, layout)
    value, slack = wide(pages), np.zeros(pages.shape)
    scaled = (new / wide(scale).reshape(-1, 1))[slots >= 0]
    places = np.divmod(slots[slots >= 0], max(pages.shape[1], 1))
    value[places], slack[places] = scaled.value, scaled.error
    return Expected(as_pages(value, layout), pages.dtype.name, as_pages(slack, layout))


@reference(lambda m: call(*m.caches(), *_new_tokens(m), **(m.cache_scales() or {"k_scale": 0.5})))
@np.errstate(all="ignore")
def append_kv(
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    k: np.ndarray | Bounded,
    v: np.ndarray,
    slots: np.ndarray,
    *,
    layout: str = "NHD",
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
) -> tuple[Expected, Expected]:
    keys = k if isinstance(k, Bounded) else Bounded(wide(k))
    return (
        _appended(k_cache, keys, slots, layout, k_scale),
        _appended(v_cache, Bounded(wide(v)), slots, layout, v_scale),
    )


def _fused_sample(m: Model) -> Sample:
    k, v, slots = _new_tokens(m)
    weights = m.optional(q_norm_weight=m.normal(m.head_size), k_norm_weight=m.normal(m.head_size))
    arrays = (m.queries(), k, v, *_tables(m), m.positions(), *m.caches(), slots)
    return call(*arrays, interleaved=True, **m.cache_scales(), **weights)


@reference(_fused_sample)
@np.errstate(all="ignore")
def rope_append_kv(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    positions: np.ndarray | None,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    slots: np.ndarray,
    *,
    q_norm_weight: np.ndarray | None = None,
    k_norm_weight: np.ndarray | None = None,
    **options: Any,
) -> tuple[Expected, ...]:
    of_cache = {
        name: options.pop(name) for name in ("layout", "k_scale", "v_scale") if name in options
    }
    keys = _rotated(k, cos, sin, positions=positions, norm_weight=k_norm_weight, **options)
    return (
        rope(q, cos, sin, positions=positions, norm_weight=q_norm_weight, **options),
        *append_kv(k_cache, v_cache, keys.round(k.dtype.name), v, slots, **of_cache),
    )
