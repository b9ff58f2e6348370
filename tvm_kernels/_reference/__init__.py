"""Every operator in float64 NumPy, sharing no code with the kernels.

Each is an attribute of this package. It takes its operator's arguments as NumPy arrays, and returns
an `Expected` for each result.
"""

import importlib
import pkgutil

from .expected import Expected, check
from .sample import REFERENCES, SAMPLES, Model

__all__ = ["REFERENCES", "SAMPLES", "Expected", "Model", "check"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
globals().update(REFERENCES)
