"""One decode step of a Llama-3-8B layer at context 1024, with and without its matrix products."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

import tvm_kernels as tk

from . import attention
from .attention import HEAD_SIZE, PAGE_SIZE
from .case import OURS, Call, Case, Contender, Inputs, Target, direct, random
from .layer_ops import rotate
from .rows import EPS, add_norm

WIDTH, HIDDEN, Q_HEADS, KV_HEADS, CONTEXT = 4096, 14336, 32, 8, 1024
HEADS = (Q_HEADS, KV_HEADS, KV_HEADS)

#: The (outputs, inputs) of each matrix.
MATRICES = {
    "qkv": (sum(HEADS) * HEAD_SIZE, WIDTH),
    "out": (WIDTH, WIDTH),
    "gate_up": (2 * HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
}


def projections(matrices: dict[str, tuple[int, int]], rows: tuple[int, ...], is_real: bool) -> Any:
    """`project(name, x)`: a product with a random matrix, or a random array in its place."""
    if is_real:
        weights = {
            name: random("cuda", *shape) / shape[1] ** 0.5 for name, shape in matrices.items()
        }
        return lambda name, x: functional.linear(x, weights[name])
    results = {name: random("cuda", *rows, shape[0]) for name, shape in matrices.items()}
    return lambda name, x: results[name]


def _inputs(batch: int, has_products: bool) -> Inputs:
    a = attention.paged_inputs("cuda", [CONTEXT] * batch, Q_HEADS, KV_HEADS, torch.bfloat16)
    angles = random("cuda", CONTEXT, HEAD_SIZE // 2, dtype=torch.float32)
    a.cos, a.sin, a.positions = angles.cos(), angles.sin(), a.seq_lens - 1
    a.slots = a.table[:, -1] * PAGE_SIZE + PAGE_SIZE - 1
    a.x, a.residual = random("cuda", batch, WIDTH), random("cuda", batch, WIDTH)
    a.norms = random("cuda", 2, WIDTH).unbind()
    a.project = projections(MATRICES, (batch,), has_products)
    a.has_products = has_products
    return a


def _heads(qkv: Any) -> Any:
    return qkv.unflatten(1, (-1, HEAD_SIZE)).split(HEADS, dim=1)


def _layer(a: Inputs, add_norm: Callable, attend: Callable, activate: Callable) -> Any:
    x, residual = add_norm(a.x, a.residual, a.norms[0])
    o = attend(*_heads(a.project("qkv", x)))
    x, residual = add_norm(a.project("out", o.flatten(1)), residual, a.norms[1])
    y = a.project("down", activate(a.project("gate_up", x)))
    return y if a.has_products else o


def _ours(a: Inputs) -> Any:
    def attend(q: Any, k: Any, v: Any) -> Any:
        q, k, v = tk.rope_append_kv(
            q, k, v, a.cos, a.sin, a.positions, a.k, a.v, a.slots, layout="HND"
        )
        return tk.decode_attention(q, k, v, a.table, a.seq_lens, layout="HND")

    return _layer(a, tk.add_rms_norm, attend, lambda x: tk.gated_activation(*x.chunk(2, dim=1)))


def _expected(a: Inputs) -> Any:
    def attend(q: Any, k: Any, v: Any) -> Any:
        q, k = (rotate(x, a.cos[a.positions], a.sin[a.positions]) for x in (q, k))
        own = Inputs(**{**vars(a), "q": q, "k": a.k.clone(), "v": a.v.clone()})
        own.k[a.table[:, -1], :, -1], own.v[a.table[:, -1], :, -1] = k, v
        return attention.expected(own).to(q.dtype)

    return _layer(a, add_norm, attend, lambda x: functional.silu(x[:, :HIDDEN]) * x[:, HIDDEN:])


def _flashinfer(decode: Contender, a: Inputs) -> Call:
    import flashinfer

    a = Inputs(**{**vars(a), "x": a.x.clone(), "residual": a.residual.clone()})
    run_decode, table = decode(a), torch.cat([a.cos, a.sin], dim=1)
    sequences = torch.arange(len(a.x) + 1, dtype=torch.int32, device="cuda")
    pages = (a.pages, sequences * a.table.shape[1], torch.full_like(a.seq_lens, PAGE_SIZE))
    owners = sequences[:-1]

    def add_norm(x: Any, residual: Any, weight: Any) -> Any:
        flashinfer.norm.fused_add_rmsnorm(x, residual, weight, EPS, True)
        return x, residual

    def attend(q: Any, k: Any, v: Any) -> Any:
        a.q, k = flashinfer.rope.apply_rope_with_cos_sin_cache(
            a.positions, q.flatten(1), k.flatten(1), HEAD_SIZE, table
        )
        a.q = a.q.view(q.shape)
        flashinfer.append_paged_kv_cache(
            k.view(v.shape), v, owners, a.positions, (a.k, a.v), *pages, "HND"
        )
        return run_decode()

    return lambda: _layer(
        a, add_norm, attend, functools.partial(flashinfer.silu_and_mul, enable_pdl=True)
    )


def cases() -> Iterator[Case]:
    peers = {
        name: functools.partial(_flashinfer, peer) for name, peer in attention.PAGED_PEERS.items()
    }
    weights = 2 * sum(outputs * inputs for outputs, inputs in MATRICES.values())
    for has_products in (False, True):
        for batch, at_least in ((1, 1.2), (32, 1.05)):
            yield Case(
                "layer",
                f"Llama-3-8B, batch {batch}" + ", with matrix products" * has_products,
                "cuda",
                make=functools.partial(_inputs, batch, has_products),
                expected=_expected,
                contenders={OURS: direct(_ours), **peers},
                bytes=attention.cache_bytes([CONTEXT] * batch, KV_HEADS, torch.bfloat16)
                + weights * has_products,
                targets=() if has_products else (Target("peers", at_least),),
                tolerance=0.02,
            )
