"""Any producer of DLPack, and the base of the adapters that differ from it in small ways."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi

from .._arguments import Array, Layout, Unwanted
from .._dry_run import LARGE_RESULT, LARGE_SCRATCH, dry_run
from .._dtypes import RESULT_DTYPES
from .._library import exported
from .._operator import Operator
from . import Refused, export
from .guests import joined_streams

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


def _stream_to_tell(array: Array, own: int, calls: int | None) -> int:
    """That of the call, unless it is being captured: a graph cannot wait for work outside it."""
    if calls is None or calls == own:
        return own
    return own if exported("_is_capturing")(int(array.__dlpack_device__()[1]), calls) else calls


def _planned(
    op: Operator, rule: Callable[[tuple], Layout], own_shape: tuple, arguments: tuple, outs: tuple
) -> tuple[Sequence[int], str | None]:
    """What to allocate. The arrays among `arguments` have been exported."""
    shape, dtype = rule(arguments)
    shape = own_shape if shape is None else shape
    if math.prod(shape) >= (LARGE_SCRATCH if rule is op.scratch else LARGE_RESULT):
        buffers = [
            out if out is None or out is Unwanted else export(op, name, out, True)
            for name, out in zip(op.outputs, outs, strict=True)
        ]
        dry_run(op, arguments[: len(op.inputs)], tuple(buffers), arguments[len(op.inputs) :])
    return shape, dtype if dtype in RESULT_DTYPES else None


class DLPackAdapter:
    #: Whether its arrays have a `shape`, which is quicker to read than their export's.
    knows_shape = False

    def current_stream(self, array: Array) -> int | None:
        device_type, device_id = array.__dlpack_device__()
        if device_type not in _ON_GPU:
            return None
        return int(tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", device_id)))

    def export(self, array: Array, written: bool, stream: int | None = None) -> Any:
        if isinstance(array, tvm_ffi.Tensor):
            return array
        try:
            own, options = self.current_stream(array), {}
            if own is not None:
                options["stream"] = _stream_to_tell(array, own, stream) or _LEGACY_DEFAULT_STREAM
            try:
                capsule = array.__dlpack__(max_version=(1, 0), **options)
            except TypeError:  # A producer from before DLPack 1.0.
                capsule = array.__dlpack__(**options)
        except BufferError as error:
            raise Refused(TypeError, f"cannot be passed through DLPack: {error}") from error
        if written and _flags(capsule) & (_READ_ONLY | _COPIED):
            raise Refused.read_only()
        return tvm_ffi.from_dlpack(capsule)

    def empty(self, like: Array, view: Any, shape: Sequence[int], dtype: str | None) -> Array:
        """A result on the device of `like`, whose export is `view`. No dtype means its own."""
        return exported("_empty")(shape, tvm_ffi.dtype(dtype or view.dtype), view.device)

    def scratch(self, like: Array, view: Any, stream: int | None, size: int) -> Any:
        """As `empty`, but exported."""
        return self.export(self.empty(like, view, (size,), "uint8"), False)

    def launch(self, op: Operator, first: Array, stream: int | None, arguments: tuple) -> None:
        op.function(*arguments)

    def run(self, op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> list[Array]:
        first = inputs[0]
        stream, own_type, has_guests = self.current_stream(first), type(first), False
        views: list[Any] = []
        for i, array in enumerate(inputs):
            if array is not None:
                has_guests = has_guests or type(array) is not own_type
                array = export(op, op.inputs[i], array, i in op.updated, stream)
            views.append(array)
        arguments, results = (*views, *attributes), []
        shape = first.shape if self.knows_shape else views[0].shape
        for i, out in enumerate(outs):
            if out is None:
                out = self.empty(
                    first, views[0], *_planned(op, op.rules[i], shape, arguments, outs)
                )
                views.append(self.export(out, False))
            elif out is Unwanted:
                views.append(out := None)
            else:
                has_guests = has_guests or type(out) is not own_type
                views.append(export(op, op.outputs[i], out, True, stream))
            results.append(out)
        if op.scratch:
            (size,), _ = _planned(op, op.scratch, shape, arguments, outs)
            views.append(self.scratch(first, views[0], stream, size))
        if has_guests and stream is not None:
            with joined_streams(inputs + outs, views[0].device.index, stream):
                self.launch(op, first, stream, (*views, *attributes))
        else:
            self.launch(op, first, stream, (*views, *attributes))
        for i in op.updated:
            results.append(inputs[i])
        return results


ADAPTER = DLPackAdapter()
