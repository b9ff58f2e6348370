"""The gated activation of a feed-forward layer."""

from .._frameworks import run
from .._operator import Array, Operator, like_first

_GATED_ACTIVATION = Operator(
    "gated_activation",
    inputs=["gate", "up?"],
    outputs={"out": like_first},
    attributes={"activation": str, "rounding": str},
    row_axes={"gate": 0, "up": 0, "out": 0},
)


def gated_activation(
    gate: Array,
    up: Array | None = None,
    *,
    activation: str = "silu",
    rounding: str = "once",
    out: Array | None = None,
) -> Array:
    """`activation(gate) * up`, in gate's dtype.

    Args:
        gate: float16, bfloat16 or float32, of any shape.
        up: Of the same shape. Without it, the result is the activation alone. For a fused
            projection, pass its two halves as views.
        activation: "silu", "gelu" or "gelu_tanh".
        rounding: "stepwise" rounds the activation before the product, as eager code does.
        out: Where to write the result. It may be `gate` or `up`.
    """
    return run(_GATED_ACTIVATION, (gate, up), (out,), (activation, rounding))[0]
