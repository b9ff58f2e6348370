"""Reversible changes to the modules of one model."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

ACTIVATIONS = (torch.float16, torch.bfloat16, torch.float32)


class Patch:
    """What `patch` changed. As a context manager, it undoes that at the end."""

    def __init__(self) -> None:
        #: How many modules of each kind now run on this library.
        self.replaced: dict[str, int] = {}
        self._undo_steps: list[Callable[[], None]] = []
        self._is_active = True

    def undo(self) -> None:
        """Restores the model. A second call does nothing."""
        self._is_active = False
        while self._undo_steps:
            self._undo_steps.pop()()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch(replaced={self.replaced})"

    def _count(self, kind: str) -> None:
        self.replaced[kind] = self.replaced.get(kind, 0) + 1

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._undo_steps.append(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def _replace_forward(
        self, kind: str, module: Any, fast: Callable[..., Any], fused: Iterable[str] = ()
    ) -> None:
        """`fast(module, ...)` may return NotImplemented, before any effect, to get the original.

        It does the work of the children that `fused` names, so it runs only while they are plain.
        A module whose forward is already another's (an offloading hook, an earlier patch) is left
        alone. One that is wrapped later cannot be unwrapped, so `undo` also switches `fast` off.
        """
        if not _has_own_forward(module):
            return
        original = type(module).forward
        children = {name: type(getattr(module, name)) for name in fused}

        def forward(own: Any, *args: Any, **kwargs: Any) -> Any:
            is_fast = self._is_active and _are_plain(own, children)
            result = fast(own, *args, **kwargs) if is_fast else NotImplemented
            return original(own, *args, **kwargs) if result is NotImplemented else result

        def restore() -> None:
            if vars(module).get("forward") is bound:
                del module.forward

        vars(functools.update_wrapper(forward, original))["patch"] = self
        module.forward = bound = types.MethodType(forward, module)
        self._undo_steps.append(restore)
        self._count(kind)


def _has_own_forward(module: Any) -> bool:
    """That of its class; or in a copy, what is left of a patch that was undone."""
    function = getattr(module.forward, "__func__", None)
    patch = getattr(function, "patch", None)
    return function is type(module).forward or (isinstance(patch, Patch) and not patch._is_active)


def _are_plain(module: Any, children: dict[str, Any]) -> bool:
    for name, kind in children.items():
        child = getattr(module, name)
        if type(child) is not kind or "forward" in child.__dict__:
            return False
        if child._forward_hooks or child._forward_pre_hooks:
            return False
    return True


def modules_of(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"patch: model is of type {type(model).__name__}, expected a torch.nn.Module"
        )
    return list(model.modules())


def class_in(package: str, module: Any) -> str | None:
    """The name of a module's exact class, if that is one of `package`'s own."""
    return type(module).__name__ if type(module).__module__.startswith(f"{package}.") else None


def serves(x: Any, *alike: Any) -> bool:
    """Whether the operators take `x`, and each of `alike` is None or of its dtype and device."""
    return (
        x.dtype in ACTIVATIONS
        and x.device.type in ("cpu", "cuda")
        and all(
            other is None or (other.dtype == x.dtype and other.device == x.device)
            for other in alike
        )
    )
