"""A block of LTX-Video's size, with and without its matrix products and attention."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

import tvm_kernels as tk

from .case import OURS, Case, Contender, Inputs, Target, random
from .rows import EPS, gate_add, norm

TOKENS, WIDTH, HEADS, TEXT_TOKENS = 8160, 4096, 32, 128

MATRICES = {
    **dict.fromkeys(["q", "k", "v", "out", "cross_q", "cross_out"], (WIDTH, WIDTH)),
    "up": (4 * WIDTH, WIDTH),
    "down": (WIDTH, 4 * WIDTH),
}


def _projections(is_real: bool) -> Any:
    """`project(name, x)`: a product with a random matrix, or a random array in its place."""
    if is_real:
        weights = {
            name: random("cuda", *shape) / shape[1] ** 0.5 for name, shape in MATRICES.items()
        }
        return lambda name, x: functional.linear(x, weights[name])
    results = {name: random("cuda", 1, TOKENS, shape[0]) for name, shape in MATRICES.items()}
    return lambda name, x: results[name]


def _modulate(x: Any, scale: Any, shift: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def _add_modulate(x: Any, update: Any, scale: Any, shift: Any) -> Any:
    total = x + update
    return _modulate(total, scale, shift), total


def _norm_rope(x: Any, cos: Any, sin: Any, weight: Any) -> Any:
    a, b = norm(x.flatten(-2), weight).float().view(*cos.shape, 2).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2).to(x.dtype)


#: Each is all that lies between two matrix products, so a compiler may fuse within one.
_PYTORCH = {
    "modulate": _modulate,
    "norm_rope": _norm_rope,
    "gate_add": gate_add,
    "norm": norm,
    "add_modulate": _add_modulate,
    "activate": lambda x: functional.gelu(x, approximate="tanh"),
}

_OURS = {
    "modulate": functools.partial(tk.norm_modulate, norm="rms"),
    "norm_rope": lambda x, cos, sin, weight: tk.rope(
        x, cos, sin, norm_weight=weight, interleaved=True
    ),
    "gate_add": tk.residual_gate_add,
    "norm": tk.rms_norm,
    "add_modulate": lambda x, update, *rest: tk.gate_add_norm_modulate(
        x, update, None, *rest, norm="rms"
    ),
    "activate": functools.partial(tk.gated_activation, activation="gelu_tanh"),
}


def _inputs(is_whole: bool) -> Inputs:
    def attend(*qkv: Any) -> Any:
        heads = (x.view(1, -1, HEADS, WIDTH // HEADS).transpose(1, 2) for x in qkv)
        return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    angles = random("cuda", 1, TOKENS, HEADS, WIDTH // HEADS // 2, dtype=torch.float32)
    return Inputs(
        x=random("cuda", 1, TOKENS, WIDTH),
        text=random("cuda", 2, 1, TEXT_TOKENS, WIDTH).unbind(),
        tables=(angles.cos(), angles.sin()),
        weights=(1 + random("cuda", 3, WIDTH) / 8).unbind(),
        modulation=(random("cuda", 6, 1, 1, WIDTH) / 2).unbind(),
        project=_projections(is_whole),
        attend=attend if is_whole else lambda q, k, v: q,
        is_whole=is_whole,
    )


def _block(a: Inputs, steps: dict[str, Any]) -> Any:
    step, project = SimpleNamespace(**steps), a.project
    scale, shift, gate, late_scale, late_shift, late_gate = a.modulation
    h = step.modulate(a.x, scale, shift)
    q, k = (
        step.norm_rope(project(name, h).unflatten(-1, (HEADS, -1)), *a.tables, weight)
        for name, weight in zip("qk", a.weights, strict=False)
    )
    x = step.gate_add(a.x, project("out", a.attend(q, k, project("v", h))), gate)
    o = a.attend(step.norm(project("cross_q", x), a.weights[2]), *a.text)
    h, x = step.add_modulate(x, project("cross_out", o), late_scale, late_shift)
    hidden = step.activate(project("up", h))
    y = step.gate_add(x, project("down", hidden), late_gate)
    return y if a.is_whole else (y, q, k, o, h, hidden)


def cases() -> Iterator[Case]:
    def contender(steps: dict[str, Any]) -> Contender:
        return lambda a: lambda: _block(a, steps)

    compiled = {
        name: torch.compile(step, dynamic=False, fullgraph=True) for name, step in _PYTORCH.items()
    }
    for is_whole in (False, True):
        yield Case(
            "layer",
            f"LTX block, {TOKENS}x{WIDTH}" + ", with matrix products and attention" * is_whole,
            "cuda",
            make=functools.partial(_inputs, is_whole),
            expected=lambda a: _block(a, _PYTORCH),
            contenders={
                OURS: contender(_OURS),
                "eager": contender(_PYTORCH),
                "torch.compile": contender(compiled),
            },
            bytes=2 * 30 * TOKENS * WIDTH,
            targets=() if is_whole else (Target("eager", 3), Target("torch.compile", 1.05)),
            tolerance=0.02,
        )
