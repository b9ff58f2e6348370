"""What a result should be, and the one statement of how far from it a result may lie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from .._dtypes import numpy_dtype

#: The relative error of a short chain of float32 operations: 16 roundings.
FLOAT32_ERROR = 2.0**-20

#: A float32 error can tip an intermediate rounding to the other side. That happens to about one
#: element in a thousand, so this share of elements is ample, and a wrong rounding rule exceeds it.
_TIPPED_SHARE = 0.01

LARGEST_QUANTIZED = {"int8": 127.0, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


def wide(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64)


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """A float32 result, rounded to `dtype`."""
    return wide(np.asarray(values).astype(np.float32).astype(numpy_dtype(dtype)))


def wider(a: str, b: str) -> str:
    return a if a == b else "float32"


def step(values: np.ndarray, dtype: str) -> np.ndarray:
    """The distance between neighbouring numbers of `dtype`, at each of `values`."""
    if dtype == "int8":
        return np.ones_like(values)
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    size = np.maximum(np.nan_to_num(np.abs(values)), float(limits.smallest_normal))
    return 2.0 ** np.floor(np.log2(size)) * float(limits.eps)


@dataclass(frozen=True)
class Expected:
    """A result lies within half a step of `value`, plus what float32 arithmetic explains."""

    #: Before the last rounding and saturation.
    value: np.ndarray
    dtype: str
    #: The error that may come before the last rounding. By default, float32's on `value`.
    slack: Any = None
    #: What a tipped intermediate rounding can add, in a few elements.
    tipped: Any = 0.0
    #: The position of the result that holds this one's scales, by which `value` is yet to be divided.
    scales: int | None = None

    def divided_by(self, scale: Any) -> "Expected":
        slack = None if self.slack is None else self.slack / scale
        return replace(self, value=self.value / scale, slack=slack, tipped=self.tipped / scale)

    def check(self, actual: np.ndarray) -> None:
        """Raises AssertionError if `actual` is not this result."""
        if actual.dtype == np.uint8 and self.dtype.startswith("float8"):
            actual = actual.view(numpy_dtype(self.dtype))
        found, wanted = (actual.dtype.name, actual.shape), (self.dtype, np.shape(self.value))
        if found != wanted:
            raise AssertionError(f"got {found}, expected {wanted}")
        got, value = wide(actual), self.value
        if self.dtype in LARGEST_QUANTIZED:
            value = np.clip(value, -LARGEST_QUANTIZED[self.dtype], LARGEST_QUANTIZED[self.dtype])
        if self.dtype == "int8":
            value = np.nan_to_num(value)
        slack = FLOAT32_ERROR * np.abs(value) if self.slack is None else self.slack
        alike = (np.isnan(got) & np.isnan(value)) | (got == value)
        if self.dtype not in LARGEST_QUANTIZED:
            alike |= np.isinf(got) & (got == rounded(value, self.dtype))

        def beyond(error: Any) -> np.ndarray:
            allowed = error + step(np.abs(value) + error, self.dtype) / 2
            return ~(alike | (np.isfinite(value) & (np.abs(got - value) <= allowed)))

        wrong, tipped = beyond(slack + self.tipped), beyond(slack)
        if not wrong.any():
            if tipped.sum() <= max(4, _TIPPED_SHARE * tipped.size):
                return
            wrong = tipped
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} {self.dtype} elements are wrong; "
            f"at {at} got {got[at]}, expected {np.asarray(value)[at]}"
        )


def check(actual: Any, expected: Expected | Sequence[Expected | None]) -> None:
    """Checks an operator's result, or its tuple of results, as NumPy arrays."""
    if isinstance(expected, Expected):
        actual, expected = (actual,), (expected,)
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got is None or wanted is None:
            if got is not wanted:
                raise AssertionError(f"result {position} is {got}, expected {wanted}")
            continue
        with np.errstate(all="ignore"):
            if wanted.scales is not None:
                scales = wide(actual[wanted.scales])
                group = wanted.value.shape[-1] // max(scales.shape[-1], 1)
                wanted = wanted.divided_by(np.repeat(scales, group, axis=-1))
            try:
                wanted.check(got)
            except AssertionError as error:
                raise AssertionError(f"result {position}: {error}") from None
