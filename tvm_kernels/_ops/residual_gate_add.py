"""The gated residual of a diffusion transformer block."""

from .._frameworks import run
from .._operator import Array, Operator, like_first

_RESIDUAL_GATE_ADD = Operator(
    "residual_gate_add",
    inputs=["residual", "update", "gate"],
    outputs={"out": like_first},
    attributes={},
    row_axes={"residual": 0, "update": 0, "gate": 0, "out": 0},
)


def residual_gate_add(
    residual: Array, update: Array, gate: Array, *, out: Array | None = None
) -> Array:
    """`residual + update * gate` in residual's dtype, bit for bit as eager PyTorch computes it.

    Only the sign and payload of a NaN may differ.

    Args:
        residual: float16, bfloat16 or float32, of any shape.
        update: Of the same shape. Either of the two may be float32 beside a 16-bit other.
        gate: Broadcasts to that shape. With a float32 gate the product is not rounded to 16 bits.
        out: Where to write the result. It may be `residual` or `update`.
    """
    return run(_RESIDUAL_GATE_ADD, (residual, update, gate), (out,), ())[0]
