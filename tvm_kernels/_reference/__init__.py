"""Every operator in float64 NumPy, sharing no code with the kernels.

Each takes its operator's arguments as NumPy arrays, and returns an `Expected` for each result.
"""

from .attention import decode_attention, merge_attention
from .diffusion import residual_gate_add, timestep_embedding
from .expected import Expected, check
from .norms import add_rms_norm, fused_rms_norm, rms_norm

__all__ = [
    "Expected",
    "add_rms_norm",
    "check",
    "decode_attention",
    "fused_rms_norm",
    "merge_attention",
    "residual_gate_add",
    "rms_norm",
    "timestep_embedding",
]
