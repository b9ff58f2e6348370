"""The cases of the other operators of a layer, one at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

import tvm_kernels as tk

from .case import OURS, Case, Inputs, direct, eager, random, with_pytorch
from .rows import EPS, ROW_SHAPES, norm, streaming_case

_on_gpu = functools.partial(random, "cuda")


def modulate(x: Any, scale: Any, shift: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def rotate(x: Any, cos: Any, sin: Any) -> Any:
    a, b = x.float().chunk(2, dim=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def _case(name: str, size: int, plain: Any, ours: Any, make: Any, group: str = "layer op") -> Case:
    contenders = {OURS: eager(ours), **with_pytorch(plain)}
    # Eager code rounds after every step.
    fields = {"make": make, "expected": lambda a: plain(**vars(a)), "tolerance": 0.008}
    return streaming_case(group, name, size, contenders=contenders, **fields)


def _random(**shapes: tuple[int, ...]) -> Any:
    def make() -> Inputs:
        dtypes = {"cos": torch.float32, "sin": torch.float32}
        return Inputs(
            **{n: _on_gpu(*s, dtype=dtypes.get(n, torch.bfloat16)) for n, s in shapes.items()}
        )

    return make


def _norm_cases(rows: int, width: int) -> Iterator[Case]:
    def gated(residual: Any, update: Any, gate: Any, scale: Any, shift: Any) -> Any:
        total = residual + update * gate
        return modulate(total, scale, shift), total

    def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
        return functional.layer_norm(x, weight.shape, weight, bias)

    full, row, name, size = (rows, width), (width,), f"{rows}x{width}", 4 * rows * width
    make = _random(x=full, weight=row, bias=row)
    yield _case(f"layer_norm, {name}", size, layer_norm, tk.layer_norm, make)
    make = _random(residual=full, update=full, gate=row, scale=row, shift=row)
    yield _case(f"gate_add_norm_modulate, {name}", 2 * size, gated, tk.gate_add_norm_modulate, make)


def _rope_cases(tokens: int, heads: int, size: int) -> Iterator[Case]:
    def normed(x: Any, cos: Any, sin: Any, norm_weight: Any) -> Any:
        return rotate(
            norm(x.view(tokens, -1, len(norm_weight)), norm_weight).view(x.shape), cos, sin
        )

    shapes = {"x": (tokens, heads, size), "cos": (tokens, size // 2), "sin": (tokens, size // 2)}
    name, moved = f"{tokens}x{heads}x{size}", 4 * tokens * size * (heads + 1)
    yield _case(f"rope, {name}", moved, rotate, tk.rope, _random(**shapes))
    for kind, width in (("per head", size), ("across heads", heads * size)):
        make = _random(**shapes, norm_weight=(width,))
        yield _case(f"rope, norm {kind}, {name}", moved, normed, tk.rope, make)


def _append_cases(tokens: int, q_heads: int, heads: int, size: int) -> Iterator[Case]:
    new, pages, table = (tokens, heads, size), (tokens // 16, 16, heads, size), (tokens, size // 2)
    draw = _random(
        q=(tokens, q_heads, size), k=new, v=new, cos=table, sin=table, k_cache=pages, v_cache=pages
    )

    def make() -> Inputs:
        positions = torch.arange(tokens, device="cuda")
        slots = positions.view(-1, 16)[torch.randperm(tokens // 16)].flatten()
        return Inputs(**vars(draw()), positions=positions, slots=slots)

    def append(a: Inputs) -> Any:
        return tk.append_kv(a.k_cache, a.v_cache, a.k, a.v, a.slots)

    yield streaming_case(
        "layer op",
        f"append_kv, {tokens}x{heads}x{size}",
        8 * tokens * heads * size,
        make=make,
        expected=lambda a: a.k[a.slots.argsort()].view(pages),
        contenders={OURS: direct(append)},
    )
    yield streaming_case(
        "layer op",
        f"rope_append_kv, {tokens}x({q_heads}+2x{heads})x{size}",
        4 * tokens * size * (q_heads + 2 * heads + 1),
        make=make,
        expected=lambda a: rotate(a.q, a.cos, a.sin),
        contenders={OURS: eager(tk.rope_append_kv)},
    )


def _activation_case(kind: str, rows: int, width: int) -> Case:
    def plain(gate: Any, up: Any) -> Any:
        approximate = "tanh" if kind == "gelu_tanh" else "none"
        return up * (
            functional.silu(gate)
            if kind == "silu"
            else functional.gelu(gate, approximate=approximate)
        )

    ours = functools.partial(tk.gated_activation, activation=kind)
    make = _random(gate=(rows, width), up=(rows, width))
    return _case(f"gated_activation, {kind}, {rows}x{width}", 6 * rows * width, plain, ours, make)


def cases() -> Iterator[Case]:
    for rows, width in ROW_SHAPES:
        make = _random(x=(rows, width), scale=(width,), shift=(width,))
        name, size = f"layer, modulate, {rows}x{width}", 4 * (rows + 1) * width
        yield _case(name, size, modulate, tk.norm_modulate, make, group="norm")
    for shape in ((32, 4096), (8160, 4096)):
        yield from _norm_cases(*shape)
    for tokens in (32, 8192):
        yield from _rope_cases(tokens, 32, 128)
    yield from _append_cases(16384, 32, 8, 128)
    yield _activation_case("silu", 32, 14336)
    for kind in ("silu", "gelu", "gelu_tanh"):
        yield _activation_case(kind, 4096, 14336)
