"""Every operator in float64 NumPy, sharing no code with the kernels.

Each takes its operator's arguments as NumPy arrays, and returns an `Expected` for each result.
"""

from .attention import decode_attention, merge_attention
from .elementwise import gated_activation, residual_gate_add, timestep_embedding
from .expected import Expected, check
from .norms import (
    add_rms_norm,
    fused_rms_norm,
    gate_add_norm_modulate,
    layer_norm,
    norm_modulate,
    rms_norm,
)
from .rope import append_kv, rope, rope_append_kv

__all__ = [
    "Expected",
    "add_rms_norm",
    "append_kv",
    "check",
    "decode_attention",
    "fused_rms_norm",
    "gate_add_norm_modulate",
    "gated_activation",
    "layer_norm",
    "merge_attention",
    "norm_modulate",
    "residual_gate_add",
    "rms_norm",
    "rope",
    "rope_append_kv",
    "timestep_embedding",
]
