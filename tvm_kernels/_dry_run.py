"""The library's checks of a call, before any result is allocated."""

from collections.abc import Callable, Sequence
from typing import Any

from ._arguments import Layout, Unwanted
from ._dtypes import RESULT_DTYPES
from ._library import exported
from ._operator import Operator

#: A result of this many elements is allocated only after a dry run, so that a call past a limit is
#: refused at once. Its kernel takes longer than the dry run does.
LARGE_RESULT = 2**24

#: The same in bytes of scratch memory, of which even the smallest call may ask for tens of MB.
LARGE_SCRATCH = 2**30


def placeholder(shape: Sequence[int], dtype: str, device: Any = None) -> Any:
    """A contiguous tvm-ffi tensor with no data, on the CPU by default."""
    import tvm_ffi

    device = tvm_ffi.device("cpu") if device is None else device
    return exported("_placeholder")(tuple(shape), tvm_ffi.dtype(dtype), device)


def dry_run(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> str:
    """Runs every check and no kernel, and says what would run. Arrays are tvm-ffi tensors."""
    first, arguments = inputs[0], inputs + attributes

    def stand_in(rule: Callable[[tuple], Layout]) -> Any:
        shape, dtype = rule(arguments)
        dtype = dtype if dtype in RESULT_DTYPES else first.dtype
        return placeholder(first.shape if shape is None else shape, dtype, first.device)

    outputs = [
        None if out is Unwanted else stand_in(rule) if out is None else out
        for out, rule in zip(outs, op.rules, strict=True)
    ]
    if op.scratch:
        outputs.append(stand_in(op.scratch))
    return str(op.checker(*inputs, *outputs, *attributes))
