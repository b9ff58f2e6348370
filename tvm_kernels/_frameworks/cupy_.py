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

#: The scratch memory that graphs write to, by capture and stream. CuPy's pool knows no graphs, and
#: would hand it out again.
_held_for_graphs: dict[int, dict[int, list[Any]]] = {}


class CuPyAdapter(DLPackAdapter):
    knows_shape = True

    def current_stream(self, array: Any) -> int:
        return cupy.cuda.get_current_stream(array.data.device_id).ptr

    def export(self, array: Any, written: bool, stream: int | None = None) -> Any:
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

    def scratch(self, like: Any, view: Any, stream: Any, size: int) -> Any:
        if _held_for_graphs:
            for capture in exported("_take_dead_captures")():
                _held_for_graphs.pop(capture, None)
        capture = stream and exported("_watch_capture")(like.data.device_id, stream)
        if not capture:
            return super().scratch(like, view, stream, size)
        # The calls on one stream run in turn, so they can share it.
        held = _held_for_graphs.setdefault(capture, {}).setdefault(stream, [])
        if not held or held[-1].shape[0] < size:
            held.append(super().scratch(like, view, stream, size))
        return held[-1]

    def launch(self, op: Operator, first: Any, stream: int | None, arguments: tuple) -> None:
        _call_on_stream(op.function, first.data.device_id, stream, *arguments)


ADAPTER = CuPyAdapter()
