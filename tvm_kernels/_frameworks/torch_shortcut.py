"""The usual eager call, as straight-line code written from an operator's declaration.

It does what `torch_launch.launch` does, without the loops and lists, which cost as much as a
launch. Any call with more than plain tensors goes to the general function. Scratch memory is left
to the library, which borrows it from PyTorch's allocator only when a kernel needs it.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from .._operator import Array, Operator, Runner, Unwanted
from .torch_launch import DTYPES, explain_storage

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})

_TEMPLATE = """
def shortcut(inputs, outs, attributes):
    [{inputs}], [{outs}], [{attributes}] = inputs, outs, attributes
    tracks = is_grad_enabled()
    if is_watched() or {is_special} or a0.is_meta:
        return general(op, inputs, outs, attributes)
    written = ({updated})
    try:
        {allocations}
        op.function({arguments})
    except MemoryError:  # Nothing was written. PyTorch's own allocation raises its own error.
        return general(op, inputs, outs, attributes)
    except (BufferError, RuntimeError):
        explain_storage(op, inputs + outs)
        raise
    if written:
        increment_version(written)
    return ({results},)
"""


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer has to see every operator."""
    return bool(
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def _is_special(array: str) -> str:
    return f"(type({array}) not in PLAIN or (tracks and {array}.requires_grad) or {array}.is_neg())"


def _allocation(out: str, layout: str) -> Iterator[str]:
    yield f"if {out} is None:"
    yield f"    shape, dtype = {layout}"
    yield "    if shape is None and dtype is None and a0.is_contiguous():"
    yield f"        {out} = empty_like(a0)"
    yield "    else:"
    yield f"        {out} = allocate(a0, shape, dtype)"
    yield f"elif {out} is Unwanted:"
    yield f"    {out} = None"
    yield "else:"
    yield f"    written += ({out},)"


def _allocate(first: Any, shape: Sequence[int] | None, name: Any) -> Any:
    dtype = DTYPES.get(name) if type(name) is str else None
    shape = first.shape if shape is None else shape
    # Sizes are parsed much faster one by one than as a sequence.
    return first.new_empty(*shape or [()], dtype=dtype)


def write_shortcut(op: Operator, general: Callable[..., Sequence[Array]]) -> Runner:
    names = [*op.inputs, *(name for name, _ in op.attributes)]
    variables = [f"a{i}" for i in range(len(names))]
    inputs, attributes = variables[: len(op.inputs)], variables[len(op.inputs) :]
    outs, updated = [f"out{i}" for i in range(len(op.outputs))], [inputs[i] for i in op.updated]
    rules = {f"rule{i}": rule for i, rule in enumerate(op.declared_rules)}
    layouts = [
        f"{name}({', '.join(f'a{names.index(p)}' for p in inspect.signature(rule).parameters)})"
        for name, rule in rules.items()
    ]
    scratch = ["None"] if op.scratch else []
    source = _TEMPLATE.format(
        inputs=", ".join(inputs),
        outs=", ".join(outs),
        attributes=", ".join(attributes),
        is_special=" or ".join(
            [f"({x} is not None and {_is_special(x)})" for x in inputs]
            + [f"({x} is not None and {x} is not Unwanted and {_is_special(x)})" for x in outs]
        ),
        updated="".join(f"{x}, " for x in updated),
        allocations="\n        ".join(
            line for pair in zip(outs, layouts, strict=True) for line in _allocation(*pair)
        ),
        arguments=", ".join(inputs + outs + scratch + attributes),
        results=", ".join(outs + updated),
    )
    scope: dict[str, Any] = {
        **rules,
        "op": op,
        "general": general,
        "is_watched": is_watched,
        "PLAIN": PLAIN,
        "Unwanted": Unwanted,
        "allocate": _allocate,
        "empty_like": torch.empty_like,
        "explain_storage": explain_storage,
        "increment_version": torch._C._increment_version,
        "is_grad_enabled": torch.is_grad_enabled,
    }
    exec(compile(source, f"<shortcut of {op.name}>", "exec"), scope)
    return scope["shortcut"]
