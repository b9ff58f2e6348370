"""Attention of many queries to a sequence, whose keys are dense, packed or paged."""

import functools

from .._arguments import Array, Layout
from .._declare import operator
from .._declare.annotations import CacheLayout, In, Request, Result, Scale
from .._library import exported


def _output(q: Array, v: Array) -> Layout:
    return None if v is None else (*q.shape[:-1], *v.shape[-1:]), None


def _paged_output(q: Array, v_cache: Array) -> Layout:
    return _output(q, v_cache)


def _lse(q: Array) -> Layout:
    return tuple(q.shape[:-1]), "float32"


def _varlen_scratch(q: Array, v: Array, q_offsets: Array) -> Layout:
    if v is None or q_offsets is None:
        return (0,), "uint8"
    return _scratch_for(q.shape, v.shape, q_offsets.shape, -2)


def _paged_scratch(q: Array, v_cache: Array, q_offsets: Array, layout: str) -> Layout:
    if v_cache is None or q_offsets is None:
        return (0,), "uint8"
    return _scratch_for(q.shape, v_cache.shape, q_offsets.shape, -3 if layout == "HND" else -2)


@functools.lru_cache(maxsize=1024)
def _scratch_for(q: tuple, v: tuple, offsets: tuple, head_axis: int) -> Layout:
    if len(q) != 3 or len(v) < 3 or len(offsets) != 1:
        return (0,), "uint8"
    sizes = (max(offsets[0] - 1, 0), q[0], q[1], v[head_axis], v[-1])
    return (exported("packed_attention_scratch_bytes")(*sizes),), "uint8"


_LSE = Result("lse", _lse, when="return_lse")


@operator(since=2, results=[Result(rule=_output), _LSE])
def attention(
    q: In,
    k: In,
    v: In,
    *,
    causal: bool = False,
    mask: In | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: In | None = None,
    return_lse: Request = False,
    out: Array | tuple[Array | None, Array | None] | None = None,
) -> Array | tuple[Array, Array]:
    """`softmax(scale * q @ k.T + mask) @ v`, as `[B, Sq, Hq, Dv]`.

    Query i stands at position `i + Sk - Sq`, so `causal` and `window` are aligned at the end. A
    query that sees no key gives zeros and an lse of -inf. No output may overlap an input.

    Args:
        q: `[B, Sq, Hq, D]`, of float16, bfloat16 or float32. Hq is a multiple of Hkv, and D a
            multiple of 8, up to 512. Pass `[B, H, S, D]` as a transposed view.
        k: `[B, Sk, Hkv, D]`, of q's dtype.
        v: `[B, Sk, Hkv, Dv]`, of q's dtype. Dv is a multiple of 8, up to 512.
        causal: A query sees the positions up to its own.
        mask: Broadcasts to `[B, Hq, Sq, Sk]`. Either bool, where True is seen, or of any float
            dtype, and added to the logits after `softcap`. Only False and -inf hide a key.
        scale: Of the logits; `1 / sqrt(D)` by default.
        window: A query sees the keys at a distance below `window` from its position: on the left
            if `causal`, and on both sides if not.
        softcap: Scaled logits become `softcap * tanh(logit / softcap)`.
        sinks: `[Hq]`: one more logit per head in the softmax's denominator, with no value.
        return_lse: Return `(o, lse)`, with the float32 natural log of the softmax's denominator as
            `[B, Sq, Hq]`.
        out: Where to write the result; with `return_lse`, a pair.
    """


@operator(since=2, results=[Result(rule=_output), _LSE], scratch=_varlen_scratch)
def varlen_attention(
    q: In,
    k: In,
    v: In,
    q_offsets: In,
    k_offsets: In | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: In | None = None,
    return_lse: Request = False,
    out: Array | tuple[Array | None, Array | None] | None = None,
) -> Array | tuple[Array, Array]:
    """`attention` over sequences of any lengths, packed one after another, as `[Nq, Hq, Dv]`.

    The options are those of `attention`. No maximum length is passed, and a sequence may have no
    queries or no keys. Offsets that decrease or leave their array are a ValueError on the CPU. On
    CUDA that sequence's output is NaN, and nothing outside the arrays is touched.

    Args:
        q: `[Nq, Hq, D]`. Rows before the first offset or from the last one on are padding, and give
            zeros and an lse of -inf.
        k: `[Nk, Hkv, D]`. Rows that belong to no sequence may hold anything.
        v: `[Nk, Hkv, Dv]`.
        q_offsets: int32 or int64 `[B + 1]`: sequence b has the rows of q from `q_offsets[b]` to
            before `q_offsets[b + 1]`.
        k_offsets: The same for k and v. `q_offsets` by default.
    """


@operator(since=2, results=[Result(rule=_paged_output), _LSE], scratch=_paged_scratch)
def paged_attention(
    q: In,
    k_cache: In,
    v_cache: In,
    page_table: In | None,
    seq_lens: In,
    q_offsets: In,
    *,
    causal: bool = True,
    scale: float | None = None,
    layout: CacheLayout = "NHD",
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: In | None = None,
    batch_invariant: bool = False,
    return_lse: Request = False,
    out: Array | tuple[Array | None, Array | None] | None = None,
) -> Array | tuple[Array, Array]:
    """`attention` of packed queries over a paged cache, as `[Nq, Hq, Dv]`.

    One call serves prefills, chunks after a cached prefix, and single tokens together. There is no
    plan step, so a captured graph stays right as that mix changes. Options that are not listed are
    those of `attention`. A bad offset, length or page id is a ValueError on the CPU. On CUDA that
    sequence's output is NaN, and nothing outside the arrays is touched.

    Args:
        q: `[Nq, Hq, D]`, packed as in `varlen_attention`.
        k_cache: `[pages, page_size, Hkv, D]`, with any strides on the first three axes. Of q's
            dtype, float8_e4m3fn (or uint8 with its bits) or int8.
        v_cache: Like `k_cache`, but its head size Dv may differ.
        page_table: int32 or int64 `[B, max_pages]`. None means that page b is sequence b. Pages
            wholly before the window of a sequence's first query may have any id.
        seq_lens: int32 or int64 `[B]`: the keys of each sequence, its new tokens included. There
            may be fewer than queries. Slots past the length may hold anything.
        q_offsets: int32 or int64 `[B + 1]`, as in `varlen_attention`.
        layout: "NHD", or "HND" for caches of `[pages, Hkv, page_size, D]`.
        k_scale: Real key = stored key * scale. A number, or 1 or Hkv float32 elements.
        v_scale: The same for values.
        batch_invariant: A token's bits depend neither on the batch nor on how its sequence was cut
            into chunks, single tokens included.
    """
