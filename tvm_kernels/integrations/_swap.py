"""Gives one module another forward, by making it an instance of a subclass of its class.

A method bound to the instance would be a reference cycle, and every shallow copy, such as a replica
of DataParallel, would run with the original's weights.
"""

import copy
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

from ._guards import are_plain

_SLOT = "_tvm_kernels"


@dataclasses.dataclass(eq=False)
class Replacement:
    """`fast(module, ...)` may return NotImplemented, before any effect, to get `original`.

    It does the work of the `fused` children, so it runs only while they are plain.
    """

    fast: Callable[..., Any]
    original: Callable[..., Any]
    fused: dict[str, type]
    is_active: bool = True
    #: The class that it gave the module. torch.compile cannot always trace `host_class`.
    subclass: type | None = None

    def __deepcopy__(self, memo: dict) -> "Replacement":
        """Copies share it, so that one `undo` switches them all off."""
        return self


class _Swapped:
    """A copy keeps the subclass. A pickle has the host's class, and loads without this library."""

    def __copy__(self: Any) -> Any:
        twin = object.__new__(type(self))
        twin.__setstate__(self._host_class.__getstate__(self))
        return twin

    def __deepcopy__(self: Any, memo: dict) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._host_class.__getstate__(self), memo))
        return twin

    def __reduce_ex__(self: Any, protocol: object) -> tuple:
        state = {name: value for name, value in self.__getstate__().items() if name != _SLOT}
        return object.__new__, (self._host_class,), state


@functools.cache
def subclass_of(host: Any) -> type:
    """It has the same name, by which the hosts choose modules to shard, compile and convert."""

    @functools.wraps(host.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # After `undo`, a wrapper may still hold this function.
        ours = getattr(self, _SLOT, None)
        if (
            ours is not None
            and ours.is_active
            and ours.original is host.forward
            and (not ours.fused or are_plain(self, ours.fused))
        ):
            result = ours.fast(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return host.forward(self, *args, **kwargs)

    names = {name: getattr(host, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"forward": forward, "_host_class": host, _SLOT: None}
    return type(host)(host.__name__, (_Swapped, host), names | members)


def host_class(module: Any) -> Any:
    """The class that `module` has without a patch."""
    return vars(type(module)).get("_host_class", type(module))


def is_replaced(module: Any) -> bool:
    return _SLOT in vars(module) and vars(module)[_SLOT].is_active


def fast_of(module: Any) -> Any:
    """What the forward of `module`'s class would now start with, or None."""
    ours = getattr(module, _SLOT, None)
    if ours is None or type(module) is not ours.subclass or not ours.is_active:
        return None
    is_current = ours.original is ours.subclass._host_class.forward
    return ours.fast if is_current and (not ours.fused or are_plain(module, ours.fused)) else None


def _is_own(module: Any, forward: Any) -> bool:
    if getattr(forward, "__self__", None) is not module:
        return False
    function, host = getattr(forward, "__func__", None), host_class(module)
    return function is host.forward or function is vars(subclass_of(host))["forward"]


def is_wrapped(module: Any) -> bool:
    """Whether its forward is another's. A removed hook leaves the module's own in its place."""
    return not _is_own(module, module.forward)


def is_dispatched(module: Any) -> bool:
    """Whether accelerate has wrapped its own forward, as for a `device_map`."""
    return _is_own(module, vars(module).get("_old_forward"))


def install(module: Any, replacement: Replacement) -> None:
    subclass: Any = subclass_of(host_class(module))
    if is_dispatched(module):
        module._old_forward = types.MethodType(subclass.forward, module)
    if not is_wrapped(module):
        vars(module).pop("forward", None)
    vars(module)[_SLOT] = replacement
    module.__class__ = replacement.subclass = subclass


def remove(module: Any) -> None:
    """A class that was derived from ours since, as by FSDP, stays, and runs the host's forward."""
    vars(module).pop(_SLOT, None)
    if not is_wrapped(module):
        vars(module).pop("forward", None)
    module.__class__ = host_class(module)
