"""The sinusoidal embedding of diffusion timesteps."""

from .._arguments import Array, Layout, size_or
from .._declare import operator
from .._declare.annotations import Elements, FloatDType, Result


def _embedding(t: Array, dim: int, dtype: str | None) -> Layout:
    return (*t.shape, size_or(dim, 0)), dtype or "float32"


@operator(since=1, results=[Result(rule=_embedding, row_axes=1)])
def timestep_embedding(
    t: Elements,
    dim: int | None,
    *,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 1.0,
    scale: float = 1.0,
    max_period: float = 10000.0,
    dtype: FloatDType = "float32",
    out: Array | None = None,
) -> Array:
    """`[sin a, cos a]` of shape `t.shape + (dim,)`, as in diffusers' `get_timestep_embedding`.

    With `h = dim // 2`, `a[i] = scale * t * max_period ** (-i / (h - downscale_freq_shift))`.
    Angles are formed in float64, so the result is accurate to float32 even at large `t`.

    Args:
        t: Of any shape, and any integer or float dtype.
        dim: The length of an embedding. An odd one ends in a zero. Beside `out` it may be None.
        flip_sin_to_cos: Put the cosines first.
        dtype: float16, bfloat16 or float32.
        out: Where to write the result.
    """
