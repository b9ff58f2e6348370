"""CuPy, on its current stream. It has no float8, so uint8 arrays hold those bits."""

from collections.abc import Sequence
from typing import Any

import cupy
import tvm_ffi

from .._dtypes import numpy_dtype
from .._library import exported
from .._operator import Operator
from . import Refused
from .dlpack import DLPackAdapter

_NO_SYNCHRONISATION = -1
_call_on_stream = exported("_stream_caller")()


class CuPyAdapter(DLPackAdapter):
    def export(self, array: Any, written: bool) -> Any:
        try:
            tensor = tvm_ffi.from_dlpack(array.__dlpack__(stream=_NO_SYNCHRONISATION))
        except BufferError as error:
            raise Refused(TypeError, f"has dtype {array.dtype}, expected numbers") from error
        if array.flags.c_contiguous and array.size:
            return tensor
        if any(stride % array.itemsize for stride in array.strides):
            text = f"has strides of {array.strides} bytes, expected whole elements"
            raise Refused(ValueError, text)
        return exported("_reinterpret")(tensor, tensor.dtype) if min(array.strides) < 0 else tensor

    def empty(self, like: Any, view: Any, shape: Sequence[int], dtype: str | None) -> Any:
        if dtype is None:
            stored = like.dtype
        else:
            stored = numpy_dtype("uint8" if dtype.startswith("float8") else dtype)
        if like.data.device_id == cupy.cuda.runtime.getDevice():
            return cupy.ndarray(shape, stored)
        with like.device:
            return cupy.ndarray(shape, stored)

    def launch(self, op: Operator, first: Any, arguments: tuple) -> None:
        device_id = first.data.device_id
        stream = cupy.cuda.get_current_stream(device_id).ptr
        _call_on_stream(op.function, device_id, stream, *arguments)


ADAPTER = CuPyAdapter()
