"""Any producer of DLPack, and the base of the adapters that differ from it in small ways."""

import ctypes
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from .._dtypes import RESULT_DTYPES
from .._library import exported
from .._operator import Array, Layout, Operator, Unwanted
from . import Refused, export

_ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged.
_LEGACY_DEFAULT_STREAM = 1  # What the protocol calls stream 0.


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


_READ_ONLY, _COPIED = 1, 2
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _flags(capsule: object) -> int:
    if not _is_capsule(capsule, b"dltensor_versioned"):
        return 0
    return _VersionedTensor.from_address(_open_capsule(capsule, b"dltensor_versioned")).flags


class DLPackAdapter:
    def export(self, array: Array, written: bool) -> Any:
        if isinstance(array, tvm_ffi.Tensor):
            return array
        try:
            device_type, device_id = array.__dlpack_device__()
            stream = {}
            if device_type in _ON_GPU:
                current = tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", device_id))
                stream["stream"] = current or _LEGACY_DEFAULT_STREAM
            try:
                capsule = array.__dlpack__(max_version=(1, 0), **stream)
            except TypeError:  # A producer from before DLPack 1.0.
                capsule = array.__dlpack__(**stream)
        except BufferError as error:
            raise Refused(TypeError, f"cannot be passed through DLPack: {error}") from error
        if written and _flags(capsule) & (_READ_ONLY | _COPIED):
            raise Refused.read_only()
        return tvm_ffi.from_dlpack(capsule)

    def empty(self, like: Array, view: Any, shape: Sequence[int], dtype: str | None) -> Array:
        """A result on the device of `like`, whose export is `view`. No dtype means its own."""
        return exported("_empty")(shape, tvm_ffi.dtype(dtype or view.dtype), view.device)

    def launch(self, op: Operator, first: Array, arguments: tuple) -> None:
        op.function(*arguments)

    def run(self, op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> list[Array]:
        first = inputs[0]
        views: list[Any] = [
            None if array is None else export(op, op.inputs[i], array, i in op.updated)
            for i, array in enumerate(inputs)
        ]
        arguments, results = (*views, *attributes), []
        for i, out in enumerate(outs):
            if out is None:
                out = self._allocate(first, views[0], op.rules[i](arguments))
                views.append(self.export(out, False))
            elif out is Unwanted:
                views.append(out := None)
            else:
                views.append(export(op, op.outputs[i], out, True))
            results.append(out)
        if op.scratch:
            views.append(self.export(self._allocate(first, views[0], op.scratch(arguments)), False))
        self.launch(op, first, (*views, *attributes))
        for i in op.updated:
            results.append(inputs[i])
        return results

    def _allocate(self, like: Array, view: Any, layout: Layout) -> Array:
        shape, dtype = layout
        shape = view.shape if shape is None else shape
        return self.empty(like, view, shape, dtype if dtype in RESULT_DTYPES else None)


ADAPTER = DLPackAdapter()
