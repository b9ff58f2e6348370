"""Fused inference kernels for CUDA and the CPU, on PyTorch, JAX, CuPy and NumPy arrays."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType

from ._explain import explain
from ._library import cmake_dir, get_num_threads, include_dir, library_path, set_num_threads
from ._ops.attention import decode_attention, merge_attention
from ._ops.gated_activation import gated_activation
from ._ops.layer_norm import gate_add_norm_modulate, layer_norm, norm_modulate
from ._ops.residual_gate_add import residual_gate_add
from ._ops.rms_norm import RmsNormResult, add_rms_norm, fused_rms_norm, rms_norm
from ._ops.rope import append_kv, rope, rope_append_kv
from ._ops.timestep_embedding import timestep_embedding
from ._user.kernel import Kernel, compile_kernel
from ._user.nvrtc import CompileError

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Kernel",
    "RmsNormResult",
    "add_rms_norm",
    "append_kv",
    "cmake_dir",
    "compile_kernel",
    "decode_attention",
    "explain",
    "fused_rms_norm",
    "gate_add_norm_modulate",
    "gated_activation",
    "get_num_threads",
    "include_dir",
    "layer_norm",
    "library_path",
    "merge_attention",
    "norm_modulate",
    "residual_gate_add",
    "rms_norm",
    "rope",
    "rope_append_kv",
    "set_num_threads",
    "timestep_embedding",
]

# A saved PyTorch program needs torch.ops.tvm_kernels before any tensor has come this way.
if _sys.modules.get("torch") is not None:
    from ._frameworks import torch_ops as _torch_ops  # noqa: F401


def __getattr__(name: str) -> _ModuleType:
    """The modules that import a framework wait for their first use."""
    if name in ("integrations", "nn"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
