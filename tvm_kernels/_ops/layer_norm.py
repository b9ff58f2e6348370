"""Layer normalisation, and the modulated norms of diffusion transformers."""

from typing import Annotated, TypeAlias

from .._arguments import Array, Choice
from .._declare import operator
from .._declare.annotations import In, Result, Rounding, Rows

Norm: TypeAlias = Annotated[str, Choice("Norm", ("layer", "rms"))]


@operator(since=1)
def layer_norm(
    x: Rows,
    weight: In | None = None,
    bias: In | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over the last axis.

    Args:
        x: `[..., D]`, of float16, bfloat16 or float32.
        weight: `[D]`, of x's dtype or float32.
        bias: Like `weight`.
        out: Where to write the result. It may be `x`.
    """


@operator(since=1)
def norm_modulate(
    x: Rows,
    scale: Rows | None,
    shift: Rows | None,
    *,
    norm: Norm = "layer",
    weight: In | None = None,
    bias: In | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    out: Array | None = None,
) -> Array:
    """`norm(x) * (1 + scale) + shift`.

    Args:
        x: `[..., D]`, of float16, bfloat16 or float32.
        scale: Broadcasts to x's shape, in x's dtype or float32. None skips the step.
        shift: Like `scale`.
        norm: "layer" or "rms", with the optional `weight` and `bias` of shape `[D]`.
        rounding: "once" rounds only the result, as Wan does. "stepwise" rounds as eager code does,
            such as Flux: the norm, `1 + scale` and their product, unless `scale` is float32.
        out: Where to write the result. It may be `x`.
    """


@operator(since=1, results=[Result(), Result("residual_out")])
def gate_add_norm_modulate(
    residual: Rows,
    update: Rows,
    gate: Rows | None,
    scale: Rows | None,
    shift: Rows | None,
    *,
    norm: Norm = "layer",
    weight: In | None = None,
    bias: In | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    out: Array | None = None,
    residual_out: Array | None = None,
) -> tuple[Array, Array]:
    """`(norm_modulate(h, scale, shift), h)` for `h = residual_gate_add(residual, update, gate)`.

    It has the bits of those two calls, in one pass. `gate`, `scale` and `shift` may each be None,
    which skips that step. `out=update, residual_out=residual` works in place.
    """
