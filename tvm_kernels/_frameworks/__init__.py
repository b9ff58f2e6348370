"""One adapter per framework, imported when its first array arrives.

An adapter has `run(op, inputs, outs, attributes)`, which returns one entry per output and then the
updated inputs, and `export(array, written, stream)`, which gives an array to tvm-ffi for a call on
that stream. It may have `current_stream(array)`, which is None off the GPU, and
`shortcut(op, first)`, a faster `run` for one operator outside a compiler.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._arguments import Array
from .._operator import Operator, Runner

FRAMEWORKS: dict[type, Any] = {}

_PLAIN_SCALARS = (bool, int, float, str, type(None))


class Refused(Exception):
    """An array cannot be passed. Holds the kind of error, and what follows the argument's name."""

    @classmethod
    def read_only(cls) -> "Refused":
        return cls(ValueError, "is read-only, expected a writable array")


def _is_array_of(module: str, class_name: str, array: object) -> bool:
    framework = sys.modules.get(module)
    return framework is not None and isinstance(array, getattr(framework, class_name))


def _find_adapter(op: Operator, name: str, array: object) -> Any:
    adapter: Any
    if _is_array_of("torch", "Tensor", array):
        _ask_torch_about_tracing()
        from . import torch_ as adapter
    elif _is_array_of("numpy", "ndarray", array) or _is_array_of("numpy", "generic", array):
        from .numpy_ import ADAPTER as adapter
    elif _is_array_of("jax", "Array", array):
        from . import jax_ as adapter
    elif _is_array_of("cupy", "ndarray", array):
        from .cupy_ import ADAPTER as adapter
    elif hasattr(array, "__dlpack__"):
        from .dlpack import ADAPTER as adapter
    else:
        raise op.not_an_array(name, array)
    return adapter


def framework_of(op: Operator, name: str, array: object) -> Any:
    if type(array) not in FRAMEWORKS:
        FRAMEWORKS[type(array)] = _find_adapter(op, name, array)
    return FRAMEWORKS[type(array)]


def _is_traced(first: Array) -> bool:
    # torch.compile traces this, and must read no table that grows: not ours, nor `sys.modules`.
    if not hasattr(first, "__torch_function__"):
        return False
    try:
        import torch
    except ImportError:
        return False
    return torch.compiler.is_dynamo_compiling()


def _may_be_traced() -> bool:
    return True


def _ask_torch_about_tracing() -> None:
    """Spares eager calls `_is_traced`, unless torch.compile has been here and would start over."""
    global _may_be_traced
    if sys.modules.get("torch") is not None and f"{__name__}.torch_" not in sys.modules:
        _may_be_traced = sys.modules["torch"].compiler.is_dynamo_compiling


_ask_torch_about_tracing()


def run(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> Sequence[Array]:
    """Calls `op` in the way of its first array's framework."""
    first = inputs[0]
    if _may_be_traced() and _is_traced(first):
        from . import torch_

        return torch_.run(op, inputs, outs, attributes)
    runner = op.runners.get(type(first)) or _add_runner(op, first)
    try:
        return runner(inputs, outs, attributes)
    except TypeError:
        # Nothing was written. tvm-ffi knows fewer scalar types than we accept, and names the rest
        # by its own classes. They are converted or refused here, at no cost to good calls.
        if all(type(value) in _PLAIN_SCALARS for value in attributes):
            raise
    except OverflowError:  # The same, from an older tvm-ffi, for an integer of more than 64 bits.
        pass
    return runner(inputs, outs, op.plain_attributes(attributes))


def _add_runner(op: Operator, first: Array) -> Runner:
    adapter = framework_of(op, op.inputs[0], first)
    has_shortcut = hasattr(adapter, "shortcut")
    runner = adapter.shortcut(op, first) if has_shortcut else partial(adapter.run, op)
    return op.runners.setdefault(type(first), runner)


def export(op: Operator, name: str, array: Array, written: bool, stream: int | None = None) -> Any:
    """An array of any framework as a tvm-ffi tensor over the same memory."""
    adapter = FRAMEWORKS.get(type(array)) or framework_of(op, name, array)
    try:
        return adapter.export(array, written, stream)
    except Refused as refusal:
        kind, text = refusal.args
        raise kind(f"{op.name}: {name} {text}") from refusal.__cause__
