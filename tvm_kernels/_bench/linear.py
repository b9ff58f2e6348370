"""The cases of linear layers: the four products of a layer of Llama-3-8B, one after the other."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import tvm_kernels as tk

from .case import OURS, Call, Case, Contender, Inputs, Parts, Target, random

FLOAT8 = "float8_e4m3fn"
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
ROWS = (1, 8, 16, 32, 64, 128, 256, 4096)
#: Products that are timed alone, at row counts that fit no tile.
_SINGLE_SHAPES = ((1024, 4096), (2048, 2048), (6144, 2048), (2048, 8192), *SHAPES)
_ODD_ROWS = (65, 100, 130, 200, 300, 450, 600, 800, 1000)

#: Marlin must be built from source. These are its times on an H100, over that card's read ceiling.
_MARLIN = {32: 95.2 / 38.7, 64: 133 / 38.7, 128: 183 / 38.7, 256: 326 / 38.7}


@dataclass(frozen=True)
class Kind:
    format: str | None = None
    group_size: int | None = None
    #: What shares a scale of an 8-bit x: "all", a "row" or a "group".
    x_scale: str | None = None
    dtype: Any = torch.bfloat16

    def bytes(self, rows: int, outputs: int, inputs: int) -> int:
        """The weight counts as it does in a checkpoint."""
        bits = {None: 8 * self.dtype.itemsize, "int4": 4 + 20 / 128, "mxfp4": 4 + 8 / 32}
        size = self.dtype.itemsize
        activations = rows * (inputs * (1 if self.x_scale else size) + outputs * size)
        return int(outputs * inputs * bits.get(self.format, 8) / 8) + activations


KINDS = {
    "bfloat16": Kind(),
    "float8": Kind(FLOAT8),
    "float8 blocks": Kind(FLOAT8, 128),
    "int8": Kind("int8"),
    "int4": Kind("int4"),
    "mxfp4": Kind("mxfp4"),
    "float8 x, one scale": Kind(FLOAT8, x_scale="all"),
    "float8 x, rows": Kind(FLOAT8, x_scale="row"),
    "float8 x, blocks": Kind(FLOAT8, 128, "group"),
    "int8 x, rows": Kind("int8", x_scale="row"),
}


def product_inputs(device: str, kind: Kind, rows: int, outputs: int, inputs: int) -> Inputs:
    """`dense` and `dense_x` have the same values, rounded to the kind's dtype."""
    draw = functools.partial(random, device, dtype=kind.dtype)
    x, weight, scale = draw(rows, inputs), draw(outputs, inputs) * inputs**-0.5, None
    dense_x, dense = x, weight
    if kind.x_scale == "all":
        weight = (weight * 64).to(torch.float8_e4m3fn)
        dense = weight.to(kind.dtype)
    elif kind.format:
        weight = tk.quantize_weight(weight, kind.format, group_size=kind.group_size)
        dense = weight.dequantize(kind.dtype)
    if kind.x_scale:
        x = (x * 20).clamp(-127, 127).to(getattr(torch, str(kind.format)))
        sizes = {"all": (1, 1), "row": (rows, 1), "group": (-(-inputs // 128), rows)}[kind.x_scale]
        scale = wide = (torch.rand(sizes, device=device) + 1) / 32
        if kind.x_scale == "group":
            scale = scale.t()  # Column-major, as `_scaled_mm` wants it.
            wide = scale.repeat_interleave(128, 1)[:, :inputs]
        dense_x = (x.float() * wide).to(kind.dtype)
    return Inputs(x=x, x_scale=scale, weight=weight, dense_x=dense_x, dense=dense)


def ours(a: Inputs) -> Call:
    return functools.partial(tk.linear, a.x, a.weight, x_scale=a.x_scale)


def dense(a: Inputs) -> Call:
    return functools.partial(functional.linear, a.dense_x, a.dense)


def _ours_gated(a: Inputs) -> Call:
    half = a.weight.shape[0] // 2
    gate, up = a.weight[:half], a.weight[half:]
    return functools.partial(tk.gated_linear, a.x, gate, up, x_scale=a.x_scale)


def _dense_gated(a: Inputs) -> Call:
    return lambda: tk.gated_activation(*dense(a)().chunk(2, -1))


def _scaled_mm(a: Inputs) -> Call:
    if isinstance(a.weight, torch.Tensor):
        codes, scales = a.weight, torch.ones_like(a.x_scale)
    else:
        state = a.weight.__getstate__()
        codes, scales = state["codes"].view(a.x.dtype), state["scales"].t()
    return functools.partial(
        torch._scaled_mm, a.x, codes.t(), a.x_scale, scales, out_dtype=torch.bfloat16
    )


def _int4pack_mm(a: Inputs) -> Call:
    """It wants the first code of a pair in the high bits, and computes `(code - 8) * s + z`."""
    state = a.weight.__getstate__()
    codes, scales = state["codes"], state["scales"]
    packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
    offsets = (8 - state["zeros"].to(scales.dtype)) * scales
    both = torch.stack([scales.t(), offsets.t()], -1).contiguous()
    return functools.partial(torch._weight_int4pack_mm, a.x, packed, 128, both)


def _in_turn(contender: Contender) -> Contender:
    def prepare(a: Inputs) -> Call:
        calls = [contender(product) for product in a.products]
        return lambda: Parts([call() for call in calls])

    return prepare


def make_case(
    group: str,
    name: str,
    kind: Kind,
    rows: int,
    *targets: Target,
    peers: dict[str, Contender] | None = None,
    device: str = "cuda",
    shapes: tuple[tuple[int, int], ...] = SHAPES,
    is_gated: bool = False,
) -> Case:
    sizes = tuple(kind.bytes(rows, n, k) - is_gated * rows * n for n, k in shapes)
    contenders: dict[str, Contender] = {OURS: _ours_gated if is_gated else ours, **(peers or {})}
    return Case(
        group,
        name,
        device,
        make=lambda: Inputs(products=[product_inputs(device, kind, rows, *s) for s in shapes]),
        expected=lambda a: _in_turn(_dense_gated if is_gated else dense)(a)(),
        contenders={name: _in_turn(contender) for name, contender in contenders.items()},
        bytes=sum(sizes),
        launch_bytes=sizes,
        targets=targets,
        ceiling="read" if device == "cuda" and rows <= 256 else None,
        # What is expected has rounded weights, and rounds before the activation.
        tolerance=0.008 if is_gated else 0.005,
    )


def _target(kind: Kind, rows: int) -> Iterator[Target]:
    has_nibbles = kind.format in ("int4", "mxfp4")
    if rows <= 16:
        yield Target("ceiling", 0.8 if has_nibbles else 0.9 if kind.format else 0.95)
    elif kind.x_scale:
        if kind.format == FLOAT8:
            yield Target("_scaled_mm", 1 if rows <= 256 else 0.95)
    elif rows > 256:
        yield Target("cuBLAS", 0.85 if kind.format else 0.95)
    elif has_nibbles:
        yield Target("ceiling", 1.35 / _MARLIN[rows])
    elif kind.format:
        yield Target("cuBLAS", 1.5 if rows <= 64 else 0.95)
    else:
        yield Target("ceiling", 0.9) if rows == 32 else Target("cuBLAS", 1)


def _host_case(name: str) -> Case:
    return Case(
        "host",
        f"linear of {name} from PyTorch",
        "cuda",
        make=functools.partial(product_inputs, "cuda", KINDS[name], 1, 256, 1024),
        expected=lambda a: dense(a)(),
        contenders={OURS: ours, "eager": dense},
        bytes=1,
        targets=(),
        clock="host",
    )


def cases() -> Iterator[Case]:
    for name, kind in KINDS.items():
        for rows in ROWS:
            peers: dict[str, Contender] = {"cuBLAS": dense}
            # With blocks it takes only multiples of 4 rows.
            if kind.x_scale and kind.format == FLOAT8 and (rows > 1 or not kind.group_size):
                peers["_scaled_mm"] = _scaled_mm
            if kind.format == "int4" and rows <= 64:
                peers["_weight_int4pack_mm"] = _int4pack_mm
            yield make_case(
                f"linear, {name}", f"{rows} rows", kind, rows, *_target(kind, rows), peers=peers
            )
    apart: dict[str, Contender] = {"cuBLAS and gated_activation": _dense_gated}
    gated = functools.partial(make_case, peers=apart, shapes=SHAPES[2:3], is_gated=True)
    for rows in (1, 16, 256, 4096):
        yield gated("gated linear", f"{rows} rows", Kind(), rows, Target("peers", 1))
    single = functools.partial(make_case, "single product", peers={"cuBLAS": dense})
    for (n, k), rows in itertools.product(_SINGLE_SHAPES, _ODD_ROWS):
        yield single(f"{rows} rows by {n} x {k}", Kind(), rows, shapes=((n, k),))
    yield from map(_host_case, ("bfloat16", "int4"))
    on_cpu = functools.partial(make_case, "cpu", peers={"F.linear": dense}, device="cpu")
    yield on_cpu("linear, bfloat16, 1 row", Kind(), 1, Target("peers", 1))
    yield on_cpu("linear, int4, 1 row", Kind("int4"), 1, Target("peers", 2))
    float32 = Kind(dtype=torch.float32)
    yield on_cpu("linear, float32, 256 rows", float32, 256, Target("peers", 0.8))
