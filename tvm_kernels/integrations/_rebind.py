"""Runs a host's own forward with other functions behind some of its global names.

transformers has no hook for one model's rotation, and chooses attention and masks by a
configuration that other models may share.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

from ._guards import class_in, is_from_a_host


def uses(function: Any, name: str) -> bool:
    return name in inspect.unwrap(function).__code__.co_names


def family_of(forward: Any) -> Any:
    """The modelling file."""
    return inspect.getmodule(inspect.unwrap(forward))


def with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy of `function`, decorators included, that sees other values for some global names."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(
            types.CellType(with_globals(inner, names)) if cell.cell_contents is inner else cell
            for cell in cells
        )
    else:
        # With its module's name, torch.compile would look the names up in that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | names
    changed = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, cells
    )
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed


def own_function(family: Any, name: str) -> Any:
    """A global of a modelling file, or None if other code has put its own there."""
    function = getattr(family, name)
    # With the `kernels` package installed, transformers wraps some functions in modules.
    is_wrapped = class_in("transformers", function) or class_in("kernels", function)
    return function if is_wrapped or is_from_a_host(function) else None


def in_front_of(family: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `ours(original, ...)`, for as long as `name` is transformers' own function."""
    original = own_function(family, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        current = getattr(family, name)
        return ours(current, *args, **kwargs) if current is original else current(*args, **kwargs)

    return call
