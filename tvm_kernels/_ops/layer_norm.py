"""Layer normalisation, and the modulated norms of diffusion transformers."""

from .._frameworks import run
from .._operator import Array, Operator, like_first, result_and_residual_outs

_OPTIONS = {"norm": str, "eps": float, "rounding": str}

_LAYER_NORM = Operator(
    "layer_norm",
    inputs=["x", "weight?", "bias?"],
    outputs={"out": like_first},
    attributes={"eps": float},
    row_axes={"x": 1, "out": 1},
)

_NORM_MODULATE = Operator(
    "norm_modulate",
    inputs=["x", "scale?", "shift?", "weight?", "bias?"],
    outputs={"out": like_first},
    attributes=_OPTIONS,
    row_axes=dict.fromkeys(["x", "scale", "shift", "out"], 1),
)

_GATE_ADD_NORM_MODULATE = Operator(
    "gate_add_norm_modulate",
    inputs=["residual", "update", "gate?", "scale?", "shift?", "weight?", "bias?"],
    outputs={"out": like_first, "residual_out": like_first},
    attributes=_OPTIONS,
    row_axes=dict.fromkeys(
        ["residual", "update", "gate", "scale", "shift", "out", "residual_out"], 1
    ),
)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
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
    return run(_LAYER_NORM, (x, weight, bias), (out,), (eps,))[0]


def norm_modulate(
    x: Array,
    scale: Array | None,
    shift: Array | None,
    *,
    norm: str = "layer",
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-6,
    rounding: str = "once",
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
    return run(_NORM_MODULATE, (x, scale, shift, weight, bias), (out,), (norm, eps, rounding))[0]


def gate_add_norm_modulate(
    residual: Array,
    update: Array,
    gate: Array | None,
    scale: Array | None,
    shift: Array | None,
    *,
    norm: str = "layer",
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-6,
    rounding: str = "once",
    out: Array | None = None,
    residual_out: Array | None = None,
) -> tuple[Array, Array]:
    """`(norm_modulate(h, scale, shift), h)` for `h = residual_gate_add(residual, update, gate)`.

    It has the bits of those two calls, in one pass. `gate`, `scale` and `shift` may each be None,
    which skips that step. `out=update, residual_out=residual` works in place.
    """
    outs = result_and_residual_outs(_GATE_ADD_NORM_MODULATE, out, residual_out)
    inputs = (residual, update, gate, scale, shift, weight, bias)
    y, total = run(_GATE_ADD_NORM_MODULATE, inputs, outs, (norm, eps, rounding))
    return y, total
