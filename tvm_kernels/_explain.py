"""`explain`: what a call would run."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from ._arguments import Unwanted
from ._dry_run import dry_run
from ._frameworks import FRAMEWORKS, export
from ._operator import OPERATORS, Operator


class _Explanation(Exception):
    """Carries the text out of the operator's function, past its handling of results."""


class _Explainer:
    """Stands in for the first array, and for its framework."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @staticmethod
    def run(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> NoReturn:
        inputs = (inputs[0].array, *inputs[1:])
        if inputs[0] is None:
            raise op.not_an_array(op.inputs[0], None)
        views = [_view(op, name, x, False) for name, x in zip(op.inputs, inputs, strict=True)]
        buffers = [_view(op, name, x, True) for name, x in zip(op.outputs, outs, strict=True)]
        raise _Explanation(dry_run(op, tuple(views), tuple(buffers), attributes))


def _view(op: Operator, name: str, array: Any, is_output: bool) -> Any:
    if array is None or array is Unwanted:
        return array
    if hasattr(array, "requires_grad"):  # Nothing runs, so no gradient or version is at stake.
        return export(op, name, array.detach(), written=False)
    return export(op, name, array, written=is_output)


FRAMEWORKS[_Explainer] = _Explainer


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> str:
    """The kernel variant and launch shape that `op(*args, **kwargs)` would use.

    `op` is an operator of this package, or its name. Nothing runs, and bad arguments raise as they
    would in the call. The text is for people, and its wording may change.
    """
    import tvm_kernels

    name = op if isinstance(op, str) else getattr(op, "__name__", None)
    if name not in OPERATORS or not (isinstance(op, str) or op is getattr(tvm_kernels, name)):
        kind = ValueError if isinstance(op, str) else TypeError
        raise kind(f"explain: op is {op!r}, expected one of {', '.join(sorted(OPERATORS))}")
    function = getattr(tvm_kernels, name)
    call = inspect.signature(function).bind(*args, **kwargs)
    try:
        function(_Explainer(call.args[0]), *call.args[1:], **call.kwargs)
    except _Explanation as explanation:
        return str(explanation)
    raise AssertionError(f"{name} did not reach its framework")
