"""A saved program needs our operators before any array has come this way. So they are registered
with PyTorch and JAX as soon as both that framework and this package are imported."""

import contextlib
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

# jax-tvm-ffi imports JAX, so when it comes first, it is not ready at the end of JAX's import.
_TRIGGERS = ("torch", "jax", "jax_tvm_ffi")


def _register(trigger: str) -> None:
    # What goes wrong here must not break the user's import. The first call meets it again.
    with contextlib.suppress(Exception):
        if trigger == "torch":
            importlib.import_module(f"{__package__}.torch_ops")
        else:
            importlib.import_module(f"{__package__}.jax_targets").register_all()


class _RegistersAfterImport:
    """A finder that leaves one framework to the other finders, and follows up on its loading."""

    def __init__(self, framework: str) -> None:
        self._framework, self._is_searching = framework, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._framework or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        _register(module.__name__)


def register_with_frameworks() -> None:
    for framework in _TRIGGERS:
        if sys.modules.get(framework) is None:
            sys.meta_path.insert(0, _RegistersAfterImport(framework))
        else:
            _register(framework)
