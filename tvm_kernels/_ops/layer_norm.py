"""Layer normalisation, and the modulated norms of diffusion transformers."""

from dataclasses import replace
from typing import Annotated, TypeAlias

from .._arguments import Array, Choice, Layout
from .._declare import operator
from .._declare.annotations import BroadcastRows, In, QuantDType, Result, Rounding, Rows, Scale
from ._quantization import CODES, SCALES, per_group

Norm: TypeAlias = Annotated[str, Choice("Norm", ("layer", "rms"))]


@operator(since=1)
def layer_norm(
    x: Rows,
    weight: BroadcastRows | None = None,
    bias: BroadcastRows | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over the last axis.

    Args:
        x: `[..., D]`, of float16, bfloat16 or float32.
        weight: `[D]`, or with leading axes that broadcast to x's. Of any of those dtypes.
        bias: Like `weight`.
        out: Where to write the result. It may be `x`.
    """


@operator(since=1)
def norm_modulate(
    x: Rows,
    scale: BroadcastRows | None,
    shift: BroadcastRows | None,
    *,
    norm: Norm = "layer",
    weight: BroadcastRows | None = None,
    bias: BroadcastRows | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    out: Array | None = None,
) -> Array:
    """`norm(x) * (1 + scale) + shift`.

    Args:
        x: `[..., D]`, of float16, bfloat16 or float32.
        scale: Broadcasts to x's shape, in any of those dtypes. None skips the step.
        shift: Like `scale`.
        norm: "layer" or "rms", with the optional `weight` and `bias` of `layer_norm`.
        rounding: "once" rounds only the result, as Wan does. "stepwise" rounds as eager code does,
            such as Flux: the norm, `1 + scale` and their product, each to its eager dtype.
        out: Where to write the result. It may be `x`.
    """


@operator(since=1, results=[Result(), Result("residual_out")])
def gate_add_norm_modulate(
    residual: Rows,
    update: Rows,
    gate: BroadcastRows | None,
    scale: BroadcastRows | None,
    shift: BroadcastRows | None,
    *,
    norm: Norm = "layer",
    weight: BroadcastRows | None = None,
    bias: BroadcastRows | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    out: Array | None = None,
    residual_out: Array | None = None,
) -> tuple[Array, Array]:
    """`(norm_modulate(h, scale, shift), h)` for `h = residual_gate_add(residual, update, gate)`.

    It has the bits of those two calls, in one pass. `gate`, `scale` and `shift` may each be None,
    which skips that step. `out=update, residual_out=residual` works in place.
    """


@operator(since=2, results=[CODES, SCALES])
def layer_norm_quantize(
    x: Rows,
    weight: BroadcastRows | None,
    bias: BroadcastRows | None,
    quant: QuantDType,
    *,
    eps: float = 1e-5,
    smooth_scale: In | None = None,
    static_scale: Scale | None = None,
    group_size: int | None = None,
    scale_ub: Scale | None = None,
    out: tuple[Array | None, ...] | None = None,
) -> tuple[Array, Array | None]:
    """`(y, scale)`: the unrounded `layer_norm` in 8 bits, and its float32 scales, in one pass.

    `quant` and the options after `eps` are those of `fused_rms_norm`. With `static_scale`, `scale`
    is None.
    """


@operator(since=2, results=[CODES, SCALES])
def norm_modulate_quantize(
    x: Rows,
    scale: BroadcastRows | None,
    shift: BroadcastRows | None,
    quant: QuantDType,
    *,
    norm: Norm = "layer",
    weight: BroadcastRows | None = None,
    bias: BroadcastRows | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    smooth_scale: In | None = None,
    static_scale: Scale | None = None,
    group_size: int | None = None,
    scale_ub: Scale | None = None,
    out: tuple[Array | None, ...] | None = None,
) -> tuple[Array, Array | None]:
    """`norm_modulate`, quantised and returned as in `layer_norm_quantize`.

    With `rounding="stepwise"`, the result is rounded to x's dtype first.
    """


def _residual_scales(residual: Array, group_size: int | None) -> Layout:
    return per_group(residual, group_size)


@operator(since=2, results=[CODES, Result("out.residual"), replace(SCALES, rule=_residual_scales)])
def gate_add_norm_modulate_quantize(
    residual: Rows,
    update: Rows,
    gate: BroadcastRows | None,
    scale: BroadcastRows | None,
    shift: BroadcastRows | None,
    quant: QuantDType,
    *,
    norm: Norm = "layer",
    weight: BroadcastRows | None = None,
    bias: BroadcastRows | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    smooth_scale: In | None = None,
    static_scale: Scale | None = None,
    group_size: int | None = None,
    scale_ub: Scale | None = None,
    out: tuple[Array | None, ...] | None = None,
) -> tuple[Array, Array, Array | None]:
    """`(y, h, scale)`: `h = residual_gate_add(residual, update, gate)`, and its
    `norm_modulate_quantize`.

    It has the bits of those two calls, in one pass. `out=(None, residual, None)` adds in place.
    """
