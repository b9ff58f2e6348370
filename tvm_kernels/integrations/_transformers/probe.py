"""Finds out what a module computes, by running its class's code on small random tensors.

A probe runs on a stand-in, so it calls no hook, and works wherever the real weights are.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .._swap import host_class

_P = ParamSpec("_P")
_T = TypeVar("_T")

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def probe(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Code that fails on a probe's inputs is not what was looked for, which gives None."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        exact = torch.autocast("cpu", enabled=False)
        with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"), exact:
            torch.default_generator.manual_seed(0)
            try:
                return function(*args, **kwargs)
            except Exception:
                return None

    return run


def noise(*shape: int, dtype: Any = torch.float32) -> Any:
    return torch.randn(shape, dtype=torch.float32).to(dtype)


def wide_noise(*shape: int) -> Any:
    """Of sizes from 0.1 to 100, at which a clamp shows."""
    return noise(*shape) * 10 ** (3 * torch.rand(shape, dtype=torch.float32) - 1)


def agree(theirs: Any, ours: Any, tolerance: float = 2e-5) -> bool:
    """Relative to each element, and to the median one where terms have cancelled."""
    if theirs.shape != ours.shape:
        return False
    bound = tolerance * (ours.abs() + ours.abs().median())
    return bool(((theirs - ours).abs() <= bound).all())


def rounding_of(theirs: Any, once: Any, stepwise: Any) -> str:
    return "stepwise" if (theirs != stepwise).sum() < (theirs != once).sum() else "once"


def stand_in(module: Any, /, **members: Any) -> Any:
    """It has the settings of `module`, and `members` in place of all its tensors and children."""
    twin: Any = object.__new__(host_class(module))
    torch.nn.Module.__init__(twin)
    settings = {n: v for n, v in vars(module).items() if n not in _OF_EVERY_MODULE}
    absent = {n: None for n, v in (module._parameters | module._buffers).items() if v is None}
    for name, value in (settings | absent | {"training": False} | members).items():
        (twin._buffers if torch.is_tensor(value) else vars(twin))[name] = value
    return twin


def run(module: Any, /, *args: Any, **members: Any) -> Any:
    return host_class(module).forward(stand_in(module, **members), *args)


def takes_one_input(module: Any) -> bool:
    """A probe says nothing of what a further argument would do."""
    return len(inspect.signature(host_class(module).forward).parameters) == 2


class Recorder:
    """Stands for a child or a function. It gives `result`, and keeps what it was called with."""

    def __init__(self, result: Any) -> None:
        self.result = result
        self.weight: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.args, self.kwargs = args, kwargs
        return self.result.clone() if torch.is_tensor(self.result) else self.result
