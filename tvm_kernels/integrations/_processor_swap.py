"""Gives one attention module a processor whose class derives from that of its own.

So diffusers still finds the class name, the parameters and the settings that it looks for.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._frameworks.torch_private import find
from ._glue import is_plain
from ._swap import _SLOT, Replacement, host_class

_DISPATCH = "diffusers.models.attention_dispatch"


def _settings(processor: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(processor).items() if name != _SLOT}


class _Swapped:
    """A copy keeps the subclass. A pickle has the host's class, and loads without this library."""

    def __deepcopy__(self, memo: dict) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple:
        return object.__new__, (host_class(self),), _settings(self)


def _backends() -> Any:
    return find(_DISPATCH, "_AttentionBackendRegistry")


def can_see_choices() -> bool:
    """diffusers has no public way to read what `attention_backend` has set."""
    return hasattr(_backends(), "_active_backend")


def other_choice(processor: Any) -> str | None:
    """What the user has chosen that only diffusers' own processor can do, if anything."""
    if getattr(processor, "_parallel_config", None) is not None:
        return "it runs with context parallelism"
    if getattr(processor, "_attention_backend", None) is not None:
        return "it has been given an attention backend"
    return None


@functools.cache
def _subclass_of(host: Any) -> type:
    backends, native = _backends(), find(_DISPATCH, "AttentionBackendName").NATIVE

    @functools.wraps(host.__call__)
    def call(self: Any, attn: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        # diffusers' loaders make new instances of a processor's class, which have no replacement.
        ours = getattr(self, _SLOT)
        is_active = ours is not None and ours.is_active and ours.original is host.__call__
        is_default = other_choice(self) is None and backends._active_backend is native
        if is_active and is_default and is_plain(hidden_states):
            result = ours.fast(attn, hidden_states, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return host.__call__(self, attn, hidden_states, *args, **kwargs)

    names = {name: getattr(host, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"__call__": call, "_host_class": host, _SLOT: None}
    return type(host.__name__, (_Swapped, host), names | members)


def install(attn: Any, fast: Callable[..., Any]) -> Callable[[], None]:
    """Returns what undoes it. That keeps the settings made since, and any later processor."""
    original, host, module = attn.processor, host_class(attn.processor), weakref.ref(attn)
    ours: Any = object.__new__(_subclass_of(host))
    replacement = Replacement(fast, host.__call__, {})
    vars(ours).update(_settings(original), **{_SLOT: replacement})
    attn.set_processor(ours)

    def undo() -> None:
        replacement.is_active = False
        if (attn := module()) is not None and attn.processor is ours:
            vars(original).update(_settings(ours))
            attn.set_processor(original)

    return undo
