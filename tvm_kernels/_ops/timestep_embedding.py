"""The sinusoidal embedding of diffusion timesteps."""

from typing import Any

from .._dtypes import dtype_name
from .._frameworks import run
from .._operator import Array, Layout, Operator, size_or


def _embedding(t: Array, dim: int, dtype: str | None) -> Layout:
    return (*t.shape, size_or(dim, 0)), dtype or "float32"


_TIMESTEP_EMBEDDING = Operator(
    "timestep_embedding",
    inputs=["t"],
    outputs={"out": _embedding},
    attributes={
        "dim": int,
        "flip_sin_to_cos": bool,
        "downscale_freq_shift": float,
        "scale": float,
        "max_period": float,
        "dtype": str,
    },
    row_axes={"t": 0, "out": 1},
)


def timestep_embedding(
    t: Array,
    dim: int,
    *,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 1.0,
    scale: float = 1.0,
    max_period: float = 10000.0,
    dtype: Any = "float32",
    out: Array | None = None,
) -> Array:
    """`[sin a, cos a]` of shape `t.shape + (dim,)`, as in diffusers' `get_timestep_embedding`.

    With `h = dim // 2`, `a[i] = scale * t * max_period ** (-i / (h - downscale_freq_shift))`.
    Angles are formed in float64, so the result is accurate to float32 even at large `t`.

    Args:
        t: Of any shape, and any integer or float dtype.
        dim: The length of an embedding. An odd one ends in a zero.
        flip_sin_to_cos: Put the cosines first.
        dtype: float16, bfloat16 or float32.
        out: Where to write the result.
    """
    options = (dim, flip_sin_to_cos, downscale_freq_shift, scale, max_period, dtype_name(dtype))
    return run(_TIMESTEP_EMBEDDING, (t,), (out,), options)[0]
