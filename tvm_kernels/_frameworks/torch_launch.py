"""Runs the library on real PyTorch tensors, which bring their current stream with them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from .._arguments import Array, Layout, Unwanted
from .._dry_run import LARGE_RESULT, LARGE_SCRATCH, dry_run
from .._dtypes import RESULT_DTYPES
from .._operator import Operator
from . import Refused
from . import export as export_any
from .guests import joined_streams
from .torch_private import increment_version

DTYPES = {name: getattr(torch, name) for name in RESULT_DTYPES}

NEGATED = "is a lazily negated view; call resolve_neg() on it"


def current_stream(tensor: Any) -> int | None:
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None


def export(tensor: Any, written: bool, stream: int | None = None) -> Any:
    """For a tensor beside another framework's arrays, where autograd cannot follow."""
    import tvm_ffi

    if (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(
        tensor
    ).tangent is not None:
        raise Refused(ValueError, "requires grad, which a result of another framework would drop")
    _check_storage(tensor)
    if tensor.is_neg():
        raise Refused(ValueError, NEGATED)
    if written:
        increment_version((tensor,))
    return tvm_ffi.from_dlpack(tensor.detach())


def _check_storage(tensor: Any) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Refused(TypeError, "is sparse, nested or quantised, expected a plain dense tensor")
    if tensor.device.type not in ("cpu", "cuda"):
        raise Refused(ValueError, f"is on {tensor.device}, expected the CPU or CUDA")
    if _views_nothing(tensor):
        raise Refused(ValueError, "has a null data pointer")


def _views_nothing(tensor: Any) -> bool:
    """Whether its storage was freed, and its offset hides that from the library."""
    offset = tensor.storage_offset()
    return offset > 0 and tensor.data_ptr() == offset * tensor.element_size()


def _allocate(first: Any, layout: Layout) -> Any:
    """A contiguous result, on the device of `first`."""
    shape, name = layout
    dtype = DTYPES.get(name) if type(name) is str else None
    if shape is not None:
        return first.new_empty(shape, dtype=dtype)
    if dtype is None and first.is_contiguous():
        return torch.empty_like(first)  # Each keyword costs a tenth of the whole call.
    return torch.empty_like(first, dtype=dtype, memory_format=torch.contiguous_format)


def launch(
    op: Operator, inputs: tuple, outs: tuple, attributes: tuple, has_foreign: bool = False
) -> list[Array]:
    stream = current_stream(inputs[0]) if has_foreign else None
    views = _export_foreign(op, op.inputs, inputs, op.updated, stream) if has_foreign else inputs
    buffers = _export_foreign(op, op.outputs, outs, None, stream) if has_foreign else outs
    first, arguments = inputs[0], views + attributes

    def allocate(rule: Callable[[tuple], Layout], large: int = LARGE_RESULT) -> Any:
        layout = rule(arguments)
        if (first.numel() if layout[0] is None else math.prod(layout[0])) >= large:
            dry_run(op, _as_views(views), _as_views(buffers), attributes)
        return _allocate(first, layout)

    results, outputs, written = [], [], []
    try:
        for array in inputs + outs:
            if isinstance(array, torch.Tensor) and _views_nothing(array):
                _explain_storage(op, inputs + outs)
        for i, out in enumerate(outs):
            if out is None:
                out = buffer = allocate(op.rules[i])
            elif out is Unwanted:
                out = buffer = None
            else:
                buffer = buffers[i]
                written.append(out)
            results.append(out)
            outputs.append(buffer)
        if op.scratch:
            outputs.append(allocate(op.scratch, LARGE_SCRATCH))
        if stream is None:
            op.function(*views, *outputs, *attributes)
        else:
            with joined_streams(inputs + outs, first.device.index, stream):
                op.function(*views, *outputs, *attributes)
    except (BufferError, RuntimeError):
        _explain_storage(op, inputs + outs)
        raise
    for i in op.updated:
        results.append(inputs[i])
        written.append(inputs[i])
    if has_foreign:
        written = [array for array in written if isinstance(array, torch.Tensor)]
    if written:
        increment_version(written)
    return results


def with_allocated(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> list[Array]:
    first, arguments = inputs[0], inputs + attributes
    return [
        None if out is Unwanted else _allocate(first, rule(arguments)) if out is None else out
        for out, rule in zip(outs, op.rules, strict=True)
    ]


def _as_views(arrays: tuple) -> tuple:
    import tvm_ffi

    return tuple(
        tvm_ffi.from_dlpack(x.detach()) if isinstance(x, torch.Tensor) else x for x in arrays
    )


def _export_foreign(
    op: Operator, names: tuple, arrays: tuple, written: tuple | None, stream: int | None
) -> tuple:
    """`written` holds positions, and None means all."""
    return tuple(
        array
        if array is None or array is Unwanted or isinstance(array, torch.Tensor)
        else export_any(op, name, array, written is None or i in written, stream)
        for i, (name, array) in enumerate(zip(names, arrays, strict=True))
    )


def _explain_storage(op: Operator, arrays: tuple) -> None:
    """Raises for the first tensor that has no plain memory."""
    for name, array in zip(op.inputs + op.outputs, arrays, strict=True):
        if isinstance(array, torch.Tensor):
            try:
                _check_storage(array)
            except Refused as refusal:
                raise refusal.args[0](f"{op.name}: {name} {refusal.args[1]}") from None
