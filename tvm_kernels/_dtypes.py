"""Dtypes by name, which is how they travel between the frameworks and the library."""

import functools
from typing import Any

#: What a result can have. A rule gives any other name only for an option that the library refuses.
RESULT_DTYPES = (
    *("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    *("int8", "uint8", "int16", "int32", "int64", "bool"),
)


def dtype_name(dtype: Any) -> Any:
    """The name of a dtype of any framework. Anything else is left for the library to refuse."""
    if dtype is None or type(dtype) is str:
        return dtype
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return _numpy_name(dtype)
    except (TypeError, ValueError):
        return dtype


def same_dtype(a: Any, b: Any) -> bool:
    """Whether two arrays, which may be of different frameworks, have one dtype."""
    return a.dtype is b.dtype or dtype_name(a.dtype) == dtype_name(b.dtype)


@functools.cache
def _numpy_name(dtype: Any) -> str:
    import numpy

    return numpy.dtype(dtype).name


@functools.cache
def numpy_dtype(name: str) -> Any:
    import ml_dtypes
    import numpy

    return numpy.dtype(getattr(ml_dtypes, name, name))
