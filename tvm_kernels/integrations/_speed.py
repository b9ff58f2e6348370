"""Which calls our kernels take from PyTorch's: those on which they are at least as fast.

Norms, rotations, activations and decode attention always are, and quantised weights have no rival.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

# Up to here, reading the weights sets the time. Beyond, cuBLAS and MKL have better tiles.
_FEW_ROWS_ON_CUDA = 64
_FEW_ROWS_ON_CPU = 16

# So many multiplications take Hopper less time than the host needs to call cuBLAS, and our call is
# the cheaper one. Fewer rows than a tile's take as long as a whole tile.
_BRIEF_PRODUCT, _TILE_ROWS = 2**31, 256

# Without AVX-512 there are no 16-bit products, which PyTorch would use and we do not.
_CPU_WIDENS = torch.backends.cpu.get_cpu_capability() == "AVX2"


@torch.compiler.assume_constant_result
def _is_hopper(device: Any) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


def _has_few_rows(x: Any) -> bool:
    """A symbolic count is many, as a guard on it would split the range that is being traced."""
    most = _FEW_ROWS_ON_CUDA if x.is_cuda else _FEW_ROWS_ON_CPU
    return statically_known_true(x.numel() <= most * x.shape[-1])


def has_one_row(x: Any) -> bool:
    return statically_known_true(x.numel() == x.shape[-1])


def _is_for_wgmma(x: Any) -> bool:
    return x.is_cuda and x.dtype != torch.float32 and x.shape[-1] % 8 == 0 and _is_hopper(x.device)


def wins_any_linear(x: Any) -> bool:
    """Whatever the weight."""
    return x.dtype != torch.float32 and (_has_few_rows(x) or (_CPU_WIDENS and x.is_cpu))


def wins_linear(x: Any, weight: Any) -> bool:
    if wins_any_linear(x):
        return True
    if not _is_for_wgmma(x):
        return False
    outputs, inputs = weight.shape
    if outputs % 8 and outputs > 1024:  # As in GPT-2's head. cuBLAS then takes an older kernel.
        return True
    if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
        return False
    return max(x.numel(), _TILE_ROWS * inputs) * outputs <= _BRIEF_PRODUCT


def wins_gated_linear(x: Any) -> bool:
    """Against two products and `gated_activation`."""
    return wins_any_linear(x) or _is_for_wgmma(x)


def wins_gelu_epilogue(x: Any) -> bool:
    """cuBLAS's, against a kernel after the product."""
    return _is_for_wgmma(x)


def wins_experts(x: Any) -> bool:
    if x.is_cuda:
        return _has_few_rows(x) or _is_for_wgmma(x)
    return _CPU_WIDENS or x.dtype == torch.float32 or _has_few_rows(x)


def wins_attention(query: Any, is_usual: bool = True) -> bool:
    """Of many queries, against SDPA. Eager attention, which writes out its logits, always loses.

    At wide heads SDPA is ahead only in the usual call: no groups, no padding, and one head size.
    """
    size = query.shape[-1]
    if query.is_cuda:
        return size <= (128 if is_usual else 256) and _is_for_wgmma(query)
    return (_CPU_WIDENS or query.dtype != torch.bfloat16) and size % 8 == 0 and size <= 512


def suits_cudnn(query: Any, key: Any, mask: Any) -> bool:
    """The exceptions, for `[B, S, H, D]`. With narrow heads, cuDNN is ahead on a mask for each
    query, and where few queries meet many keys."""
    if not query.is_cuda or query.shape[-1] > 64:
        return False
    if mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
        return True
    return statically_known_true(query.shape[1] <= 256) and statically_known_true(
        key.shape[1] >= 1024
    )
