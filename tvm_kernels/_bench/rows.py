"""The cases of the operators that stream rows: norms, the gate and the timestep embedding."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

import tvm_kernels as tk

from .case import MB, OURS, Case, Contender, Inputs, Target, direct, random, with_pytorch

EPS = 1e-6
FLOAT8 = torch.float8_e4m3fn
ROW_SHAPES = (
    *((1, 4096), (32, 4096), (256, 8192), (4096, 4096)),
    *((32768, 4096), (262144, 128), (4096, 32768)),
)


def streaming_case(group: str, name: str, size: int, **fields: Any) -> Case:
    """Large ones are held to the copy ceiling, and small ones to the peers."""
    target = Target("ceiling", 0.97) if size >= 64 * MB else Target("peers", 1)
    return Case(group, name, "cuda", bytes=size, targets=(target,), ceiling="copy", **fields)


def norm(x: Any, weight: Any) -> Any:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def add_norm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    return norm(total, weight), total


def gate_add(residual: Any, update: Any, gate: Any) -> Any:
    return residual + update * gate


def _flashinfer_norm(a: Inputs) -> Any:
    import flashinfer

    return lambda: flashinfer.norm.rmsnorm(a.x, a.weight, EPS, enable_pdl=True)


def _flashinfer_add_norm(a: Inputs) -> Any:
    import flashinfer

    x, residual = a.x.clone(), a.residual.clone()
    return lambda: (flashinfer.norm.fused_add_rmsnorm(x, residual, a.weight, EPS, True), x)[1]


def _flashinfer_static(a: Inputs) -> Any:
    import flashinfer

    y, residual = torch.empty_like(a.x, dtype=FLOAT8), a.residual.clone()
    arguments = (y, a.x, residual, a.weight, a.scale, EPS, True)
    return lambda: (flashinfer.norm.fused_add_rmsnorm_quant(*arguments), y)[1]


def _liger_norm(a: Inputs) -> Any:
    from liger_kernel.transformers.functional import liger_rms_norm

    return lambda: liger_rms_norm(a.x, a.weight, EPS)


def _liger_add_norm(a: Inputs) -> Any:
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm

    return lambda: liger_fused_add_rms_norm(a.x, a.residual, a.weight, EPS)


def _quantized(dtype: Any, largest: float) -> Any:
    def function(x: Any, residual: Any, weight: Any, scale: Any = None) -> Any:
        total = x + residual
        v = norm(total.float(), weight.float())
        scale = v.abs().amax(-1, keepdim=True) / largest if scale is None else scale
        y = (v / scale).clamp(-largest, largest)
        return (y.round() if dtype == torch.int8 else y).to(dtype), total, scale

    return function


def _norm_cases(rows: int, width: int) -> Iterator[Case]:
    def case(
        name: str, bytes_each: int, plain: Any, ours: Any, peers: dict[str, Contender], *names: str
    ) -> Case:
        def make() -> Inputs:
            arrays = {name: random("cuda", rows, width) for name in ("x", *names[:1])}
            if "scale" in names:
                arrays["scale"] = torch.full((1,), 0.05, device="cuda")
            return Inputs(weight=random("cuda", width), **arrays)

        return streaming_case(
            "norm",
            f"{name}, {rows}x{width}",
            (bytes_each * rows + 2) * width,
            make=make,
            expected=lambda a: plain(**vars(a)),
            contenders={OURS: direct(ours), **with_pytorch(plain), **peers},
            # Another rounding of the row moves some 8-bit results by a whole step.
            tolerance=0.02 if bytes_each == 7 else 0.005,
        )

    def fused(**options: Any) -> Any:
        return lambda a: tk.fused_rms_norm(
            a.x, a.weight, residual=a.residual, static_scale=getattr(a, "scale", None), **options
        )

    peers: dict[str, Contender] = {"flashinfer": _flashinfer_norm, "liger": _liger_norm}
    yield case("plain", 4, norm, lambda a: tk.rms_norm(a.x, a.weight), peers)
    peers = {"flashinfer": _flashinfer_add_norm, "liger": _liger_add_norm}
    yield case("add", 8, add_norm, fused(), peers, "residual")
    to_float8, to_int8 = _quantized(FLOAT8, 448), _quantized(torch.int8, 127)
    peers = {"flashinfer": _flashinfer_static}
    yield case("add, static float8", 7, to_float8, fused(quant=FLOAT8), peers, "residual", "scale")
    yield case("add, per-row float8", 7, to_float8, fused(quant=FLOAT8), {}, "residual")
    yield case("add, per-row int8", 7, to_int8, fused(quant="int8"), {}, "residual")


def _gate_case(tokens: int, width: int) -> Case:
    return streaming_case(
        "gate",
        f"1x{tokens}x{width}",
        (6 * tokens + 2) * width,
        make=lambda: Inputs(
            residual=random("cuda", 1, tokens, width),
            update=random("cuda", 1, tokens, width),
            gate=random("cuda", 1, 1, width),
        ),
        expected=lambda a: gate_add(**vars(a)),
        contenders={
            OURS: direct(lambda a: tk.residual_gate_add(a.residual, a.update, a.gate)),
            **with_pytorch(gate_add),
        },
    )


def _timestep_case(count: int, dim: int, at_least: float) -> Case:
    def embed(t: Any) -> Any:
        exponents = torch.arange(dim // 2, device=t.device) * (-math.log(10000) / (dim // 2 - 1))
        angles = t[:, None] * exponents.exp()
        return torch.cat([angles.sin(), angles.cos()], dim=-1)

    return Case(
        "timestep",
        f"{count}x{dim}",
        "cuda",
        make=lambda: Inputs(t=1000 * torch.rand(count, device="cuda")),
        expected=lambda a: embed(a.t),
        contenders={OURS: direct(lambda a: tk.timestep_embedding(a.t, dim)), **with_pytorch(embed)},
        bytes=4 * count * (dim + 1),
        targets=(Target("peers", at_least),),
        tolerance=1e-4,
    )


def cases() -> Iterator[Case]:
    for shape in ROW_SHAPES:
        yield from _norm_cases(*shape)
    for shape in ((126, 2048), (8160, 4096), (32640, 4096)):
        yield _gate_case(*shape)
    for count, dim, at_least in ((2, 256, 1.5), (128, 1024, 1.5), (16384, 512, 3)):
        yield _timestep_case(count, dim, at_least)
