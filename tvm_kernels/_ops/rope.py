"""The rotary embedding, and the ways into a KV cache."""

from .._frameworks import run
from .._operator import Array, Operator, like_first, split_scale

_CACHE_OPTIONS = {"layout": str, "k_scale_value?": float, "v_scale_value?": float}
_ROPE_OPTIONS = {"interleaved": bool, "eps": float, "rounding": str, "norm_rounding?": str}


def _rope_rows(x: Array, cos: Array, sin: Array, positions: Array | None) -> dict[str, int]:
    if positions is not None:
        return {"x": 2, "out": 2, "positions": 0}
    cos_axes, sin_axes = (2 if len(table.shape) == len(x.shape) else 1 for table in (cos, sin))
    return {"x": 2, "out": 2, "cos": cos_axes, "sin": sin_axes}


_ROPE = Operator(
    "rope",
    inputs=["x", "cos", "sin", "positions?", "norm_weight?"],
    outputs={"out": like_first},
    attributes=_ROPE_OPTIONS,
    row_axes=_rope_rows,
)

_APPEND_KV = Operator(
    "append_kv",
    inputs=["k_cache!", "v_cache!", "k", "v", "slots", "k_scale?", "v_scale?"],
    outputs={},
    attributes=_CACHE_OPTIONS,
)

_ROPE_APPEND_KV = Operator(
    "rope_append_kv",
    inputs=[
        *("q", "k", "v", "cos", "sin", "positions?", "k_cache!", "v_cache!", "slots"),
        *("q_norm_weight?", "k_norm_weight?", "k_scale?", "v_scale?"),
    ],
    outputs={"out": like_first},
    attributes={**_CACHE_OPTIONS, **_ROPE_OPTIONS},
)


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    norm_weight: Array | None = None,
    eps: float = 1e-6,
    rounding: str = "once",
    norm_rounding: str | None = None,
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
        norm_weight: Apply `rms_norm` first, with `eps`: `[D]` per head, or `[H * D]` across heads.
        rounding: "stepwise" rounds both products as eager code does, unless the tables are float32.
        norm_rounding: The norm's `rounding`; by default the same.
        out: Where to write the result. It may be `x`.
    """
    options = (interleaved, eps, rounding, norm_rounding)
    return run(_ROPE, (x, cos, sin, positions, norm_weight), (out,), options)[0]


def append_kv(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
    slots: Array,
    *,
    layout: str = "NHD",
    k_scale: Array | float = 1.0,
    v_scale: Array | float = 1.0,
) -> tuple[Array, Array]:
    """Writes keys and values into their caches, in place, and returns the caches.

    In JAX the results reuse the caches' memory when those are donated. The caches, `layout` and the
    scales are those of `decode_attention`: values are divided by their scale, and saturated for an
    8-bit cache.

    Args:
        k: `[N, Hkv, D]`, of float16, bfloat16 or float32.
        v: Like `k`.
        slots: int32 or int64 `[N]`, each `page * page_size + offset`. A negative slot is skipped.
            One past the cache is a ValueError on the CPU, and skipped on CUDA. A slot named twice
            ends up unspecified.
    """
    k_scales, k_value = split_scale(k_scale)
    v_scales, v_value = split_scale(v_scale)
    inputs = (k_cache, v_cache, k, v, slots, k_scales, v_scales)
    k_cache, v_cache = run(_APPEND_KV, inputs, (), (layout, k_value, v_value))
    return k_cache, v_cache


def rope_append_kv(
    q: Array,
    k: Array,
    v: Array,
    cos: Array,
    sin: Array,
    positions: Array | None,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    interleaved: bool = False,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    eps: float = 1e-6,
    layout: str = "NHD",
    k_scale: Array | float = 1.0,
    v_scale: Array | float = 1.0,
    rounding: str = "once",
    norm_rounding: str | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`rope` of q and of k, and `append_kv` of that k and of v, with their bits, in one launch.

    q is `[N, Hq, D]`, and k and v are `[N, Hkv, D]`; none is changed, unless `out` is q. Returns
    the rotated q and the two caches.
    """
    k_scales, k_value = split_scale(k_scale)
    v_scales, v_value = split_scale(v_scale)
    inputs = (q, k, v, cos, sin, positions, k_cache, v_cache, slots)
    extras = (q_norm_weight, k_norm_weight, k_scales, v_scales)
    options = (layout, k_value, v_value, interleaved, eps, rounding, norm_rounding)
    q, k_cache, v_cache = run(_ROPE_APPEND_KV, inputs + extras, (out,), options)
    return q, k_cache, v_cache
