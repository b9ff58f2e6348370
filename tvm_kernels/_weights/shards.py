"""Quantised weights that are cut over the ranks of a PyTorch mesh.

Each rank has a whole weight of its own part. Its codes are wrapped in a DTensor, which carries the
placements and the shape of all values, and is never redistributed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._frameworks.torch_shards import from_parts
from . import cuts
from .weight import QuantizedWeight, quantize_weight


def like(local: torch.Tensor, other: DTensor) -> DTensor:
    return from_parts(local, other.device_mesh, other.placements, other.shape)


def _checked(context: str, placements: Sequence[Any], rank: int) -> list:
    if not all(
        type(p) is Replicate or (type(p) is Shard and -rank <= p.dim < rank) for p in placements
    ):
        raise ValueError(
            f"{context}: the placements are {placements}, expected Replicate, or Shard of one of "
            f"{rank} axes"
        )
    return [Shard(p.dim % rank) if type(p) is Shard else p for p in placements]


def quantize(weight: DTensor, format: Any, group_size: int | None) -> QuantizedWeight:
    _checked("quantize_weight", weight.placements, weight.ndim)
    codes, *rest = quantize_weight(weight.to_local(), format, group_size=group_size)._parts
    return QuantizedWeight._of(like(codes, weight), *rest)


def distribute(weight: QuantizedWeight, mesh: Any, placements: Sequence[Any]) -> QuantizedWeight:
    context, shape = "QuantizedWeight.distribute", weight.shape
    if not isinstance(weight._parts[0], torch.Tensor):
        raise TypeError(f"{context}: it holds no tensors of PyTorch")
    if len(placements) != mesh.ndim:
        raise ValueError(f"{context}: there are {len(placements)} placements, expected {mesh.ndim}")
    placements, own = _checked(context, placements, len(shape)), weight[...]
    for axis, placement in enumerate(placements):
        if type(placement) is Shard:
            size = -(-own.shape[placement.dim] // mesh.size(axis))  # As `torch.chunk` cuts.
            if placement.dim == len(shape) - 1 and size < own.shape[-1]:
                cuts.check_input_parts(own._parts, size, context)
            first = size * mesh.get_local_rank(axis)
            own = own[(*[slice(None)] * placement.dim, slice(first, first + size))]
    # A view would keep the whole alive.
    codes, *rest = own._map(torch.clone)._parts
    return QuantizedWeight._of(from_parts(codes, mesh, placements, shape), *rest)
