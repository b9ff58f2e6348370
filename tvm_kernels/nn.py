"""PyTorch modules."""

import torch
import torch.fx

from . import rms_norm

__all__ = ["RMSNorm"]


def _normalize(
    x: torch.Tensor, shape: tuple[int, ...], weight: torch.Tensor | None, eps: float | None
) -> torch.Tensor:
    axes = len(shape)
    if x.shape[-axes:] != shape:
        raise ValueError(
            f"RMSNorm: x has shape {list(x.shape)}, expected one that ends in {list(shape)}"
        )
    if torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    ):
        return torch.nn.functional.rms_norm(x, shape, weight, eps)
    # PyTorch's default is that of the dtype in which it computes.
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    if weight is not None and weight.dtype not in (torch.float16, torch.bfloat16):
        weight = weight.float()
    if axes == 1:
        return rms_norm(x, weight, eps)
    weight = None if weight is None else weight.flatten()
    return rms_norm(x.flatten(-axes), weight, eps).view(x.shape)


# A symbolic trace has no shapes or gradients to branch on, so it records the whole call.
torch.fx.wrap("_normalize")


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`'s constructor and state, on `tvm_kernels.rms_norm`.

    When a gradient is needed, it runs PyTorch's own code.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _normalize(x, self.normalized_shape, self.weight, self.eps)
