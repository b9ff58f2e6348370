"""Runs the library on real PyTorch tensors, which bring their current stream with them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from .._arguments import Array, Layout, Unwanted
from .._dry_run import LARGE_RESULT, dry_run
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


def allocate(rule: Callable[[tuple], Layout], arguments: tuple) -> Any:
    """A contiguous result, on the device of the first argument."""
    first = arguments[0]
    shape, name = rule(arguments)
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
    arguments = views + attributes
    try:
        for array in inputs + outs:
            if isinstance(array, torch.Tensor) and _views_nothing(array):
                _explain_storage(op, inputs + outs)
        _check_if_large(op, views, buffers, attributes)
        outputs = with_allocated(op, views, buffers, attributes)
        scratch = [allocate(op.scratch, arguments)] if op.scratch else []
        if stream is None:
            op.function(*views, *outputs, *scratch, *attributes)
        else:
            with joined_streams(inputs + outs, inputs[0].device.index, stream):
                op.function(*views, *outputs, *scratch, *attributes)
    except (BufferError, RuntimeError):
        _explain_storage(op, inputs + outs)
        raise
    updated = [inputs[i] for i in op.updated]
    if written := [array for array in (*outs, *updated) if isinstance(array, torch.Tensor)]:
        increment_version(written)
    given = zip(outs, outputs, strict=True)
    return [own if out is None or out is Unwanted else out for out, own in given] + updated


def with_allocated(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> list[Array]:
    return [
        None if out is Unwanted else allocate(rule, inputs + attributes) if out is None else out
        for out, rule in zip(outs, op.rules, strict=True)
    ]


def _check_if_large(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> None:
    import tvm_ffi

    def view(array: Any) -> Any:
        return tvm_ffi.from_dlpack(array.detach()) if isinstance(array, torch.Tensor) else array

    rules = [rule for rule, out in zip(op.rules, outs, strict=True) if out is None]
    for rule in [*rules, op.scratch] if op.scratch else rules:
        shape = rule(inputs + attributes)[0]
        if (inputs[0].numel() if shape is None else math.prod(shape)) >= LARGE_RESULT:
            dry_run(op, tuple(map(view, inputs)), tuple(map(view, outs)), attributes)
            return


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
