"""PyTorch modules."""

import torch

from . import rms_norm

__all__ = ["RMSNorm"]


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`'s constructor and state, on `tvm_kernels.rms_norm`. Forward only."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        axes = len(self.normalized_shape)
        if x.shape[-axes:] != self.normalized_shape:
            raise ValueError(
                f"RMSNorm: x has shape {list(x.shape)}, "
                f"expected one that ends in {list(self.normalized_shape)}"
            )
        # PyTorch's default is that of the dtype in which it computes.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        weight = self.weight
        if weight is not None and weight.dtype != x.dtype:
            weight = weight.float()
        if axes == 1:
            return rms_norm(x, weight, eps)
        weight = None if weight is None else weight.flatten()
        return rms_norm(x.flatten(-axes), weight, eps).view(x.shape)
