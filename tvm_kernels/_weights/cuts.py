"""Parts of a quantised weight. Its codes are `[..., N, bytes]`, and its scales and zeros
`[..., groups, N]`, padded in N."""

import math
import operator
from typing import Any

from .._ops.weight import BLOCK, FOUR_BITS, PADDING, ceil_div
from . import arrays

_CHUNK = 32  # The inputs whose four-bit codes are mixed.


def cut(parts: tuple, index: Any) -> tuple:
    arrays.check_array("QuantizedWeight", "what it was made from", parts[0])
    *experts, outputs, inputs = _per_axis(index, len(parts[0].shape))
    for key in experts:
        parts = _cut_experts(parts, key)
    for key, name in ((outputs, "outputs"), (inputs, "inputs")):
        if not isinstance(key, slice):
            raise TypeError(
                f"QuantizedWeight: the index of its {name} is {key!r}, expected a slice"
            )
    return _cut_inputs(_cut_outputs(parts, outputs), inputs)


def _per_axis(index: Any, rank: int) -> list:
    keys = list(index) if isinstance(index, tuple) else [index]
    gaps = [i for i, key in enumerate(keys) if key is Ellipsis]
    given = len(keys) - len(gaps)
    if len(gaps) > 1 or given > rank:
        raise IndexError(f"QuantizedWeight: the index is {index!r}, expected one of {rank} axes")
    for key in keys:
        if isinstance(key, slice):
            _check_slice(key)
    at = gaps[0] if gaps else len(keys)
    return [*keys[:at], *[slice(None)] * (rank - given), *keys[at + 1 :]]


def _check_slice(key: slice) -> None:
    try:
        range(1)[key]  # PyTorch 2.11 cannot compile `key.indices`.
    except (TypeError, ValueError) as error:
        raise type(error)(f"QuantizedWeight: an index is {key!r}: {error}") from None


def _along(array: Any, kept: range, axis: int) -> Any:
    """A view, unless the step is negative, which PyTorch does not have."""
    if kept.step < 0:
        return arrays.take(array, list(kept), axis)
    key = slice(kept.start, max(kept.stop, kept.start), kept.step)
    return array[(..., key, *[slice(None)] * (-1 - axis))]


def _cut_experts(parts: tuple, key: Any) -> tuple:
    experts = range(parts[0].shape[0])
    if isinstance(key, slice):
        own = [a if a is None else _along(a, experts[key], -len(a.shape)) for a in parts[:4]]
    elif not hasattr(key, "__index__") or getattr(key, "ndim", 0) > 0:
        raise TypeError(
            f"QuantizedWeight: the index of its experts is {key!r}, expected an integer or a slice"
        )
    elif -len(experts) <= (expert := operator.index(key)) < len(experts):
        own = [a if a is None else a[expert] for a in parts[:4]]
    else:
        raise IndexError(f"QuantizedWeight: it has {len(experts)} experts, and no expert {expert}")
    return (*own, *parts[4:])


def _cut_outputs(parts: tuple, key: slice) -> tuple:
    codes, scales, zeros = parts[:3]
    outputs, width = codes.shape[-2], scales.shape[-1]
    kept = range(outputs)[key]
    if kept == range(outputs):
        return parts
    per_scale, padded = BLOCK if width < outputs else 1, ceil_div(len(kept), PADDING) * PADDING

    def columns(array: Any) -> Any:
        # Blocks stay only if both ends fall on one, so that the halves of a weight come out alike.
        if kept.step == 1 and per_scale == BLOCK and kept.start % BLOCK == len(kept) % BLOCK == 0:
            return _along(array, range(kept.start // BLOCK, kept.stop // BLOCK), -1)
        if kept.step == per_scale == 1 and kept.start % PADDING == 0:
            return _along(array, range(kept.start, kept.start + padded), -1)
        return arrays.take(array, [n // per_scale for n in kept] + [0] * (padded - len(kept)), -1)

    zeros = None if zeros is None else columns(zeros)
    return (_along(codes, kept, -2), columns(scales), zeros, *parts[3:])


def _input_unit(format: str, group_size: int) -> int:
    """A cut of inputs starts at a multiple of this."""
    return BLOCK if format == "float8_e4m3fn" and group_size == BLOCK else _CHUNK


def check_input_parts(parts: tuple, size: int, context: str) -> None:
    """That parts of `size` inputs can be cut. The first always can, so without this one rank would
    go on to wait for the others, which have raised."""
    format, group_size, inputs = parts[4:]
    if size % (unit := _input_unit(format, group_size)):
        raise ValueError(
            f"{context}: its {inputs} inputs make parts of {size}, expected a multiple of {unit}"
        )


def _cut_inputs(parts: tuple, key: slice) -> tuple:
    codes, scales, zeros, order, format, group_size, inputs = parts
    kept = range(inputs)[key]
    if kept == range(inputs):
        return parts
    if order is not None:
        raise ValueError("QuantizedWeight: one with an activation order cannot be cut by inputs")
    unit = _input_unit(format, group_size)
    if kept.step != 1 or kept.start % unit:
        raise ValueError(
            f"QuantizedWeight: the index of its inputs is {key!r}, expected a step of 1 from a "
            f"multiple of {unit}"
        )
    per_byte = 2 if format in FOUR_BITS else 1
    first, count = kept.start // per_byte, ceil_div(len(kept), PADDING * per_byte) * PADDING
    codes = _along(codes, range(first, first + count), -1)
    if group_size == -1:
        return codes, scales, zeros, None, format, -1, len(kept)
    # A cut within a group needs smaller ones.
    size = math.gcd(group_size, kept.start)
    groups = [k // group_size for k in kept[::size]]
    scales, zeros = (a if a is None else arrays.take(a, groups, -2) for a in (scales, zeros))
    return codes, scales, zeros, None, format, size, len(kept)


def partition_specs(parts: tuple, spec: Any) -> list:
    """One for each array. shard_map then refuses parts that are not whole groups or blocks."""
    from jax.sharding import PartitionSpec

    codes, scales, zeros, order, format, group_size, inputs = parts
    rank, context = len(codes.shape), "QuantizedWeight.partition_specs"
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"{context}: spec is {spec!r}, expected a PartitionSpec")
    if len(spec) > rank:
        raise ValueError(f"{context}: spec is {spec}, expected at most {rank} axes")
    *experts, by_output, by_input = [spec[i] if i < len(spec) else None for i in range(rank)]
    output_unit = BLOCK if scales.shape[-1] < codes.shape[-2] else PADDING
    input_unit = max(group_size, _CHUNK if format in FOUR_BITS else PADDING)
    for axis, size, unit, name in (
        (by_output, codes.shape[-2], output_unit, "outputs"),
        (by_input, inputs, input_unit, "inputs"),
    ):
        if axis is not None and size % unit:
            raise ValueError(f"{context}: it has {size} {name}, expected a multiple of {unit}")
    if by_input is not None and order is not None:
        raise ValueError(f"{context}: a weight with an activation order cannot be cut by inputs")
    of_groups = PartitionSpec(*experts, None if group_size == -1 else by_input, by_output)
    return [
        PartitionSpec(*experts, by_output, by_input),
        of_groups,
        None if zeros is None else of_groups,
        None if order is None else PartitionSpec(*experts),
    ]
