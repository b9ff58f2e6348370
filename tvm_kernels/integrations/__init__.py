"""One-line patches for the models of other libraries: see `transformers` and `diffusers`."""

import importlib
from types import ModuleType

__all__ = ["diffusers", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
