"""Fused inference kernels for CUDA and the CPU, on PyTorch, JAX, CuPy and NumPy arrays."""

import sys as _sys

from ._explain import explain
from ._library import get_num_threads, include_dir, library_path, set_num_threads
from ._ops.attention import decode_attention, merge_attention
from ._ops.residual_gate_add import residual_gate_add
from ._ops.rms_norm import RmsNormResult, add_rms_norm, fused_rms_norm, rms_norm
from ._ops.timestep_embedding import timestep_embedding

__version__ = "0.1.0"

__all__ = [
    "RmsNormResult",
    "add_rms_norm",
    "decode_attention",
    "explain",
    "fused_rms_norm",
    "get_num_threads",
    "include_dir",
    "library_path",
    "merge_attention",
    "residual_gate_add",
    "rms_norm",
    "set_num_threads",
    "timestep_embedding",
]

# A saved PyTorch program needs torch.ops.tvm_kernels before any tensor has come this way.
if _sys.modules.get("torch") is not None:
    from ._frameworks import torch_ops as _torch_ops  # noqa: F401
