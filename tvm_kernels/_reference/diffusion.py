"""The gated residual and the timestep embedding."""

import numpy as np

from .expected import FLOAT32_ERROR, Expected, rounded, wide, wider


@np.errstate(all="ignore")
def residual_gate_add(residual: np.ndarray, update: np.ndarray, gate: np.ndarray) -> Expected:
    product = rounded(wide(update) * wide(gate), wider(update.dtype.name, gate.dtype.name))
    dtype = residual.dtype.name
    return Expected(rounded(wide(residual) + product, dtype), dtype, slack=0.0)


@np.errstate(all="ignore")
def timestep_embedding(
    t: np.ndarray,
    dim: int,
    *,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 1.0,
    scale: float = 1.0,
    max_period: float = 10000.0,
    dtype: str = "float32",
) -> Expected:
    half = dim // 2
    frequencies = max_period ** (-np.arange(half) / (half - downscale_freq_shift))
    angles = scale * wide(t)[..., None] * frequencies
    parts = [np.sin(angles), np.cos(angles)][:: -1 if flip_sin_to_cos else 1]
    embedding = np.concatenate([*parts, np.zeros((*t.shape, dim % 2))], axis=-1)
    return Expected(embedding, dtype, slack=FLOAT32_ERROR / 4)
