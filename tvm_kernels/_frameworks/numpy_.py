"""NumPy, with bfloat16 and float8 from ml_dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy
import tvm_ffi

from .._dtypes import numpy_dtype
from .._library import exported
from . import Refused
from .dlpack import DLPackAdapter

# NumPy cannot export these, so they go as integers of their size.
_DISGUISED = {
    numpy_dtype(name).type: (numpy.dtype(f"u{numpy_dtype(name).itemsize}"), tvm_ffi.dtype(name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
}


class NumPyAdapter(DLPackAdapter):
    knows_shape = True

    def current_stream(self, array: Any) -> None:
        return None

    def export(self, array: Any, written: bool, stream: int | None = None) -> Any:
        if written and not array.flags.writeable:
            raise Refused.read_only()
        if isinstance(array, numpy.generic):
            array = numpy.asarray(array)
        disguise = _DISGUISED.get(array.dtype.type)
        try:
            if disguise is None or not array.dtype.isnative:
                return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))
            capsule = array.view(disguise[0]).__dlpack__(max_version=(1, 0))
            return exported("_reinterpret")(tvm_ffi.from_dlpack(capsule), disguise[1])
        except BufferError as error:
            if array.itemsize and any(stride % array.itemsize for stride in array.strides):
                text = f"has strides of {array.strides} bytes, expected whole elements"
                raise Refused(ValueError, text) from error
            expected = (
                "one that DLPack has" if array.dtype.isnative else "this machine's byte order"
            )
            raise Refused(TypeError, f"has dtype {array.dtype}, expected {expected}") from error

    def empty(self, like: Any, view: Any, shape: Sequence[int], dtype: str | None) -> Any:
        return numpy.empty(shape, like.dtype if dtype is None else numpy_dtype(dtype))


ADAPTER = NumPyAdapter()
