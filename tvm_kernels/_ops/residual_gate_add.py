"""The gated residual of a diffusion transformer block."""

from typing import Annotated

from .._arguments import Array
from .._declare import operator
from .._declare.annotations import Elements, Input


@operator(since=1)
def residual_gate_add(
    residual: Elements,
    update: Elements,
    gate: Annotated[Array, Input(row_axes=0, broadcasts=True)],
    *,
    out: Array | None = None,
) -> Array:
    """`residual + update * gate` in residual's dtype, bit for bit as eager PyTorch computes it.

    Only the sign and payload of a NaN may differ.

    Args:
        residual: float16, bfloat16 or float32, of any shape.
        update: Of the same shape. Either of the two may be float32 beside a 16-bit other.
        gate: Broadcasts to that shape. The product is rounded to 16 bits only if `update` and
            `gate` have the same 16-bit dtype.
        out: Where to write the result. It may be `residual` or `update`.
    """
