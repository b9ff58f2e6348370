"""`load_weight`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._arguments import Array
from .._dtypes import dtype_name
from .._ops.weight import ceil_div, pack_weight
from . import arrays
from .checkpoints import Layer, Tensors, reader_for
from .weight import QuantizedWeight

_GROUP_SIZES = (128, 64, 32)


def load_weight(
    tensors: Mapping[str, Array] | Sequence[Mapping[str, Array]],
    quantization_config: Mapping[str, Any],
) -> QuantizedWeight:
    """A layer of a quantised checkpoint, with exactly the file's values, on the tensors' device.

    It reads fp8, compressed-tensors, AWQ, GPTQ and gpt-oss's MXFP4. The result shares no memory
    with the tensors.

    Args:
        tensors: One layer's, by the last part of their names, such as "qweight". Others are
            ignored. For experts, a list of such dicts, or tensors with a leading axis.
        quantization_config: That entry of config.json.
    """
    if not isinstance(quantization_config, Mapping):
        raise _not_a_dict("quantization_config", quantization_config)
    read = reader_for(quantization_config)
    if isinstance(tensors, Mapping):
        return _packed(read(Tensors(tensors, ""), quantization_config))
    if not isinstance(tensors, (list, tuple)):
        raise _not_a_dict("tensors", tensors)
    if not tensors:
        raise ValueError("load_weight: tensors is an empty list, expected a dict for each expert")
    layers = []
    for number, expert in enumerate(tensors):
        if not isinstance(expert, Mapping):
            raise _not_a_dict(f"tensors[{number}]", expert)
        layers.append(read(Tensors(expert, f" of expert {number}"), quantization_config))
    return _packed(_stacked(layers))


def _not_a_dict(name: str, value: object) -> TypeError:
    return TypeError(f"load_weight: {name} is of type {type(value).__name__}, expected a dict")


def _describe(layer: Layer) -> str:
    shape = [*layer.codes.shape[:-2], layer.outputs, layer.inputs]
    return (
        f"{layer.format} {shape} with {dtype_name(layer.scales.dtype)} scales "
        f"{list(layer.scales.shape)}, of {arrays.framework(layer.codes)} on {layer.codes.device}"
    )


def _stacked(layers: list[Layer]) -> Layer:
    import numpy

    first = layers[0]
    if len(first.codes.shape) != 2:
        raise ValueError(f"load_weight: expert 0 is {_describe(first)}, expected one matrix")
    for number, layer in enumerate(layers):
        if _describe(layer) != _describe(first):
            raise ValueError(
                f"load_weight: expert {number} is {_describe(layer)}, expected "
                f"{_describe(first)} (as expert 0)"
            )
    zeros, group_of = next((e.zeros for e in layers if e.zeros is not None), None), None
    if zeros is not None:
        word = 0x77777777 if first.packing == "gptq" else 0x88888888 - 2**32
        symmetric = arrays.beside(zeros, numpy.full(tuple(zeros.shape), word))
        zeros = arrays.stack([symmetric if e.zeros is None else e.zeros for e in layers])
    if any(e.group_of is not None for e in layers):
        in_order = numpy.arange(first.inputs) // first.group_size
        group_of = numpy.stack([in_order if e.group_of is None else e.group_of for e in layers])
    codes, scales = (
        arrays.stack([e.codes for e in layers]),
        arrays.stack([e.scales for e in layers]),
    )
    return dataclasses.replace(first, codes=codes, scales=scales, zeros=zeros, group_of=group_of)


def _packed(layer: Layer) -> QuantizedWeight:
    size, order, groups = _regrouped(layer)
    order, groups = (a if a is None else arrays.beside(layer.codes, a) for a in (order, groups))
    sizes: dict[str, Any] = {"group_size": size, "outputs": layer.outputs, "inputs": layer.inputs}
    given = (layer.codes, layer.scales, layer.zeros, order, groups)
    tuned = pack_weight(*given, format=layer.format, packing=layer.packing, **sizes)
    return QuantizedWeight._of(*tuned, order, layer.format, size, layer.inputs)


def _regrouped(layer: Layer) -> tuple[int, Any, Any]:
    """A group size that the kernels have, and the `order` and `groups` that lead to it."""
    import numpy

    size, inputs, group_of = layer.group_size, layer.inputs, layer.group_of
    experts = tuple(layer.codes.shape[:-2])
    if group_of is None and size in (-1, *_GROUP_SIZES):
        return size, None, None
    if size >= inputs or 0 in experts:
        return -1, None, numpy.zeros((*experts, 1))
    if group_of is None and size % _GROUP_SIZES[-1] == 0:
        own = math.gcd(size, _GROUP_SIZES[0])
        return own, None, numpy.tile(numpy.arange(0, inputs, own) // size, (*experts, 1))
    if group_of is None:
        group_of = numpy.tile(numpy.arange(inputs) // size, (*experts, 1))

    # The inputs are sorted by group, and each group is padded to whole ones of ours.
    rows = group_of.reshape(-1, inputs)
    counts = numpy.array([numpy.bincount(row, minlength=ceil_div(inputs, size)) for row in rows])

    def bytes_with(own: int) -> int:
        return ceil_div(counts, own).sum() * (own // 2 + 3)

    own = min(_GROUP_SIZES, key=bytes_with)
    spans = ceil_div(counts, own)
    order = numpy.full((len(rows), own * spans.sum(-1).max()), -1)
    groups = numpy.zeros((len(rows), order.shape[-1] // own))
    for expert, (row, count, span) in enumerate(zip(rows, counts, spans, strict=True)):
        padding = own * span - count
        places = numpy.arange(inputs) + (padding.cumsum() - padding).repeat(count)
        order[expert, places] = row.argsort(kind="stable")
        groups[expert, : span.sum()] = numpy.arange(len(span)).repeat(span)
    columns = numpy.nonzero(order >= 0)[1].max() + 1
    return own, order[:, :columns].reshape(*experts, -1), groups.reshape(*experts, -1)
