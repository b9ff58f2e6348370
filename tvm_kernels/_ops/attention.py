"""Decode attention over a paged KV cache, and the merge of partial results."""

import functools
from typing import Annotated, Any, TypeAlias

from .._arguments import Array, DTypes, Layout
from .._declare import operator
from .._declare.annotations import FLOATS, CacheLayout, Elements, In, Request, Result, Rows, Scale
from .._library import exported

OutputDType: TypeAlias = Annotated[Any, DTypes((*FLOATS, "float8_e4m3fn"))]


def _output(out_dtype: str | None) -> Layout:
    return None, out_dtype


def _lse(q: Array) -> Layout:
    return tuple(q.shape[:-1]), "float32"


def _merged_lse(o_a: Array) -> Layout:
    return _lse(o_a)


def _scratch(
    q: Array, k_cache: Array, page_table: Array, layout: str, batch_invariant: bool
) -> Layout:
    if k_cache is None:
        return (0,), "uint8"
    # Only with batch invariance does the size follow from the table.
    table = page_table.shape if batch_invariant and page_table is not None else (1,)
    return _scratch_for(q.shape, k_cache.shape, table, layout == "HND", bool(batch_invariant))


@functools.lru_cache(maxsize=1024)
def _scratch_for(q: tuple, cache: tuple, table: tuple, is_hnd: bool, is_invariant: bool) -> Layout:
    if len(q) not in (3, 4) or len(cache) != 4 or not table:
        return (0,), "uint8"
    heads, page_size = cache[1:3] if is_hnd else cache[2:0:-1]
    drafts, longest = q[1] if len(q) == 4 else 1, min(table[-1] * page_size, 2**62)
    sizes = (q[0], drafts, q[-2], heads, q[-1], longest)
    return (exported("decode_attention_scratch_bytes")(*sizes, is_invariant),), "uint8"


@operator(
    since=1,
    results=[Result(rule=_output), Result("lse", _lse, when="return_lse")],
    scratch=_scratch,
    first_options="layout k_scale_value v_scale_value",
)
def decode_attention(
    q: In,
    k_cache: In,
    v_cache: In,
    page_table: In | None,
    seq_lens: In,
    *,
    scale: float | None = None,
    layout: CacheLayout = "NHD",
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: In | None = None,
    seq_starts: In | None = None,
    q_lens: In | None = None,
    draft_mask: In | None = None,
    out_dtype: OutputDType = None,
    out_scale: float = 1.0,
    batch_invariant: bool = False,
    return_lse: Request = False,
    out: Array | tuple[Array | None, Array | None] | None = None,
) -> Array | tuple[Array, Array]:
    """Attention of each sequence's newest tokens over its keys and values in a paged cache.

    There is no plan step: work is shared out on the device from `seq_lens`, so a captured graph
    stays right as the lengths change. A page id outside the cache, or a length that is negative,
    beyond the table, or above 0 and below its count of drafts, is a ValueError on the CPU. On CUDA
    that sequence's output is NaN, and nothing outside the arrays is touched.

    Args:
        q: `[B, Hq, D]`, or `[B, T, Hq, D]` for T draft tokens, which are the sequence's last T and
            already in the cache. Hq is a multiple of Hkv, and D a multiple of 8, up to 512.
        k_cache: `[pages, page_size, Hkv, D]`, with any strides on the first three axes. Of q's
            dtype, float8_e4m3fn (or uint8 with its bits) or int8.
        v_cache: Like `k_cache`.
        page_table: int32 or int64 `[B, max_pages]`. None means that page b is sequence b.
        seq_lens: int32 or int64 `[B]`. Length 0 gives zeros and an lse of -inf. Slots past the
            length may hold anything.
        scale: Of the logits; `1 / sqrt(D)` by default.
        layout: "NHD", or "HND" for caches of `[pages, Hkv, page_size, D]`.
        k_scale: Real key = stored key * scale. A number, or 1 or Hkv float32 elements.
        v_scale: The same for values.
        window: A token sees the last `window` positions, itself included.
        softcap: Scaled logits become `softcap * tanh(logit / softcap)`.
        sinks: `[Hq]`: one more logit per head in the softmax's denominator, with no value. One of
            +inf gives zeros, and the largest finite lse.
        seq_starts: `[B]`: the positions before it are left padding, and unseen.
        q_lens: `[B]`: how many of the T rows are tokens. The others give zeros and an lse of -inf.
        draft_mask: bool `[B, T, T]` or `[T, T]`: draft i sees draft j. Causal by default. For
            `window`, a draft's position is the count of earlier tokens, padding included, plus the
            drafts that it sees, less one.
        out_dtype: q's by default. float8_e4m3fn saturates.
        out_scale: The output is divided by it.
        batch_invariant: A sequence's bits do not depend on the batch or the page table's width.
        return_lse: Return `(o, lse)`, with the float32 natural log of the softmax's denominator.
        out: Where to write the result; with `return_lse`, a pair.
    """


@operator(since=1, results=[Result(), Result("lse", _merged_lse, row_axes=0)])
def merge_attention(
    o_a: Rows,
    lse_a: Elements,
    o_b: Rows,
    lse_b: Elements,
    *,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """`(o, lse)` over two disjoint sets of keys, from the result over each.

    Args:
        o_a: `[..., D]`, of float16, bfloat16 or float32.
        lse_a: float32 `[...]`. Where it is -inf, or +inf as FlashAttention 2 and vLLM have it, the
            part is empty, and `o_a` may hold anything. Two empty parts give zeros and -inf.
        o_b: Like `o_a`.
        lse_b: Like `lse_a`.
        out: A pair of buffers, which may be either part.
    """
