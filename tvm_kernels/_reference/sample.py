"""Each reference comes with a sample call. `demo`, `check` and the tests of what holds for every
operator all take it from here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .._dtypes import numpy_dtype

#: A call's arguments and its keywords.
Sample: TypeAlias = tuple[tuple, dict[str, Any]]

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Model:
    """The sizes to draw a sample for. There are four query heads to each of `heads`."""

    dtype: str
    tokens: int
    heads: int
    head_size: int
    #: The dtype of caches and quantised results, if it is an 8-bit one.
    stored: str | None = None
    #: Whether the sample has every optional input, each of which then changes the result.
    is_complete: bool = False

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.tokens)
        self.width = 4 * self.heads * self.head_size
        self.pages = min(32 * self.tokens, 256)

    def normal(self, *shape: int, dtype: str | None = None) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32).astype(numpy_dtype(dtype or self.dtype))

    def positive(self, *shape: int, dtype: str = "float32") -> np.ndarray:
        return self.rng.uniform(0.5, 2, shape).astype(numpy_dtype(dtype))

    def rows(self) -> np.ndarray:
        return self.normal(self.tokens, self.width)

    def row(self) -> np.ndarray:
        return self.normal(self.width)

    def queries(self) -> np.ndarray:
        return self.normal(self.tokens, 4 * self.heads, self.head_size)

    def positions(self) -> np.ndarray:
        return self.rng.integers(1, 512, self.tokens, np.int32)

    def caches(self) -> np.ndarray:
        """K and V, in pages of 16."""
        return self.normal(2, self.pages, 16, self.heads, self.head_size, dtype=self.stored)

    def cache_scales(self) -> dict[str, Any]:
        return self.optional(k_scale=self.positive(self.heads), v_scale=self.positive(self.heads))

    def optional(self, **inputs: Any) -> dict[str, Any]:
        return inputs if self.is_complete else {}


REFERENCES: dict[str, Callable[..., Any]] = {}

#: Each gives None for a model whose sizes its operator does not take.
SAMPLES: dict[str, Callable[[Model], Sample | None]] = {}


def call(*args: Any, **keywords: Any) -> Sample:
    return args, keywords


def reference(sample: Callable[[Model], Sample | None]) -> Callable[[Function], Function]:
    """Marks the reference of the operator of the same name."""

    def register(function: Function) -> Function:
        REFERENCES[function.__name__], SAMPLES[function.__name__] = function, sample
        return function

    return register
