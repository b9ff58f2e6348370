"""Reversible changes to the modules of one model, and the account of them."""

import collections
import re
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from . import _swap
from ._guards import class_in, is_from_a_host

HOOKED = "a hook has replaced its forward"


class Patch:
    """What `patch` changed. As a context manager, it undoes that at the end.

    `print` shows both counts as a table, with the reason for each module that was skipped.
    """

    def __init__(self) -> None:
        #: How many modules of each kind now run on this library.
        self.replaced: dict[str, int] = {}
        #: How many modules of each class looked like work for this library, but were left alone.
        self.skipped: dict[str, int] = {}
        self._reasons: collections.Counter[tuple[str, str]] = collections.Counter()
        # Weak, so that a patch does not keep its model alive.
        self._changes: list[tuple[weakref.ref, _swap.Replacement]] = []
        self._seen: set[int] = set()
        # Like modules share one, which torch.compile then checks once before each call.
        self._replacements: dict[tuple, _swap.Replacement] = {}
        self._forms: list[Any] = []
        # For changes other than to a forward.
        self._undos: list[Callable[[], None]] = []

    def undo(self) -> None:
        """Restores the model. A second call does nothing."""
        while self._undos:
            self._undos.pop()()
        while self._changes:
            reference, replacement = self._changes.pop()
            replacement.is_active = False
            if (module := reference()) is not None:
                _swap.remove(module)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch(replaced={self.replaced}, skipped={self.skipped})"

    def __str__(self) -> str:
        rows = [("replaced", kind, count, "") for kind, count in self.replaced.items()]
        rows = rows or [("replaced", "nothing", 0, "")]
        rows += [("skipped", name, count, why) for (name, why), count in self._reasons.items()]
        width = max(len(name) for _, name, _, _ in rows)
        return "\n".join(
            f"{outcome:8}  {name:{width}}  {count:4}  {why}".rstrip()
            for outcome, name, count, why in rows
        )

    def _count(self, kind: str) -> None:
        self.replaced[kind] = self.replaced.get(kind, 0) + 1

    def _skip(self, module: Any, reason: str) -> None:
        name = type(module).__name__
        self.skipped[name] = self.skipped.get(name, 0) + 1
        self._reasons[name, reason] += 1
        self._seen.add(id(module))

    def _first_like(self, form: Any) -> Any:
        """Of the descriptions of modules, so that equal ones are one object."""
        if form not in self._forms:
            self._forms.append(form)
        return self._forms[self._forms.index(form)]

    def _install(self, module: Any, fast: Callable[..., Any], fused: Iterable[str] = ()) -> None:
        children = {name: getattr(module, name) for name in fused}
        classes = {name: type(child) for name, child in children.items()}
        host = _swap.host_class(module)
        replacement = self._replacements.setdefault(
            (fast, host, *classes.items()), _swap.Replacement(fast, host.forward, classes)
        )
        _swap.install(module, replacement)
        self._changes.append((weakref.ref(module), replacement))
        self._seen.update(map(id, [module, *children.values()]))

    def _replace(
        self, kind: str, module: Any, fast: Callable[..., Any], fused: Iterable[str] = ()
    ) -> bool:
        """Counts `module` as replaced or as skipped. `Replacement` explains `fast` and `fused`."""
        if reason := obstacle(module, fused):
            self._skip(module, reason)
            self._seen.update(id(getattr(module, name)) for name in fused)
            return False
        self._install(module, fast, fused)
        self._count(kind)
        return True

    def _finish(self, model: Any, modules: list[Any], roles: tuple[str, ...]) -> "Patch":
        """`roles` are patterns for the class names of what a user expects to be replaced."""
        for module in modules:
            role = next((role for role in roles if _plays(role, module)), None)
            # A module that only holds another of its role, as BertAttention does, is not counted.
            if role and id(module) not in self._seen and not _holds(role, module):
                self._skip(module, "not a class that this patch knows")
        self._seen.clear()
        if not self.replaced:
            message = f"patch: nothing in {type(model).__name__} was replaced"
            warnings.warn(f"{message}\n{self}" if self.skipped else message, stacklevel=3)
        return self


def obstacle(module: Any, fused: Iterable[str] = (), *, allow_dispatch: bool = False) -> str | None:
    """Why the forward of a module of a known class has to stay, if it does."""
    if _swap.is_replaced(module):
        return "already patched"
    if _swap.is_wrapped(module) and not (allow_dispatch and _swap.is_dispatched(module)):
        return HOOKED
    for part in (module, *(getattr(module, name) for name in fused)):
        is_ours = class_in("tvm_kernels", part) and part is not module
        if not (is_ours or is_from_a_host(_swap.host_class(part).forward)):
            return f"other code has replaced {type(part).__name__}.forward"
    return None


def _plays(role: str, module: Any) -> bool:
    return any(re.search(role, kind.__name__) for kind in type(module).__mro__)


def _holds(role: str, module: Any) -> bool:
    return any(_plays(role, inner) for inner in module.modules() if inner is not module)
