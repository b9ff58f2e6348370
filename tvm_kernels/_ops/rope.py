"""The rotary embedding, and the ways into a KV cache."""

from typing import Annotated, TypeAlias

from .._arguments import Array
from .._declare import operator
from .._declare.annotations import CacheLayout, In, Input, Rounding, Scale, Updated

Broadcast: TypeAlias = Annotated[Array, Input(broadcasts=True)]


def _rope_rows(x: Array, cos: Array, sin: Array, positions: Array | None) -> dict[str, int]:
    if positions is not None:
        return {"x": 2, "out": 2, "positions": 0}
    cos_axes, sin_axes = (2 if len(table.shape) == len(x.shape) else 1 for table in (cos, sin))
    return {"x": 2, "out": 2, "cos": cos_axes, "sin": sin_axes}


@operator(since=1, row_axes=_rope_rows)
def rope(
    x: In,
    cos: Broadcast,
    sin: Broadcast,
    *,
    positions: Broadcast | None = None,
    interleaved: bool = False,
    norm_weight: In | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    norm_rounding: Rounding | None = None,
    out: Array | None = None,
) -> Array:
    """Rotates the first 2P channels of every head: `(a, b)` to `(a cos - b sin, b cos + a sin)`.

    Args:
        x: `[..., H, D]`, of float16, bfloat16 or float32.
        cos: Broadcasts to `[..., P]` and serves all heads; with x's rank it is `[..., H or 1, P]`.
            Of x's dtype or float32.
        sin: Like `cos`.
        positions: int32 or int64 `[...]`. `cos` and `sin` are then tables `[max_position, P]`. A
            position outside them is a ValueError on the CPU, and gives NaN on CUDA.
        interleaved: Pair channels (2i, 2i + 1), and not (i, i + P).
        norm_weight: Apply `rms_norm` first, with `eps`: `[D]` or `[H, D]` per head, or `[H * D]`
            across heads. Of any of x's three dtypes.
        rounding: "stepwise" rounds both products as eager code does, unless the tables are float32.
        norm_rounding: The norm's `rounding`; by default the same.
        out: Where to write the result. It may be `x`.
    """


@operator(since=1, results=[])
def append_kv(
    k_cache: Updated,
    v_cache: Updated,
    k: In,
    v: In,
    slots: In,
    *,
    layout: CacheLayout = "NHD",
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
) -> tuple[Array, Array]:
    """Writes keys and values into their caches, in place, and returns the caches.

    In JAX the results reuse the caches' memory when those are donated. The caches, `layout` and the
    scales are those of `decode_attention`: values are divided by their scale, and saturated for an
    8-bit cache.

    Args:
        k: `[N, Hkv, D]`, of float16, bfloat16 or float32.
        v: `[N, Hkv, Dv]`, of k's dtype. Dv is the last axis of `v_cache`, and may differ from D.
        slots: int32 or int64 `[N]`, each `page * page_size + offset`. A negative slot is skipped.
            One past the cache is a ValueError on the CPU, and skipped on CUDA. A slot named twice
            ends up unspecified.
    """


@operator(since=1, first_options="layout k_scale_value v_scale_value")
def rope_append_kv(
    q: In,
    k: In,
    v: In,
    cos: In,
    sin: In,
    positions: In | None,
    k_cache: Updated,
    v_cache: Updated,
    slots: In,
    *,
    interleaved: bool = False,
    q_norm_weight: In | None = None,
    k_norm_weight: In | None = None,
    eps: float = 1e-6,
    layout: CacheLayout = "NHD",
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    rounding: Rounding = "once",
    norm_rounding: Rounding | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`rope` of q and of k, and `append_kv` of that k and of v, with their bits, in one launch.

    q is `[N, Hq, D]`, k is `[N, Hkv, D]` and v is `[N, Hkv, Dv]`; none is changed, unless `out` is
    q. A Dv other than D takes a second launch. Returns the rotated q and the two caches.
    """
