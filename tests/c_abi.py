"""Calls an exported function as a C host does: with raw structs, through ctypes."""

import ctypes
import dataclasses

import tvm_kernels as tk

NONE, INT, BOOL, FLOAT, TENSOR, TEXT = 0, 1, 2, 3, 7, 8  # tvm-ffi's type indices.
Int64s = ctypes.POINTER(ctypes.c_int64)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", Int64s), ("strides", Int64s), ("byte_offset", ctypes.c_uint64)),
    )


class Payload(ctypes.Union):
    _fields_ = (
        ("integer", ctypes.c_int64),
        ("real", ctypes.c_double),
        ("text", ctypes.c_char_p),
        ("tensor", ctypes.POINTER(DLTensor)),
    )


class AnyValue(ctypes.Structure):
    _fields_ = (("type_index", ctypes.c_int32), ("padding", ctypes.c_uint32), ("payload", Payload))


class Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


class Error(ctypes.Structure):
    _fields_ = (("header", ctypes.c_byte * 24), ("kind", Bytes), ("message", Bytes))


@dataclasses.dataclass(frozen=True)
class Descriptor:
    data: int
    device_type: int
    code: int
    bits: int
    shape: tuple | None
    ndim: int
    device_id: int = 0
    lanes: int = 1
    strides: tuple | None = None
    byte_offset: int = 0


def encode(value):
    if isinstance(value, Descriptor):
        fields = {
            k: (ctypes.c_int64 * len(v))(*v) if isinstance(v, tuple) else v
            for k, v in vars(value).items()
        }
        return AnyValue(TENSOR, 0, Payload(tensor=ctypes.pointer(DLTensor(**fields))))
    if isinstance(value, str):
        return AnyValue(TEXT, 0, Payload(text=value.encode()))
    if isinstance(value, float):
        return AnyValue(FLOAT, 0, Payload(real=value))
    return AnyValue(
        {type(None): NONE, bool: BOOL, int: INT}[type(value)], 0, Payload(integer=value or 0)
    )


def call_raw(name, arguments):
    """None, or the error's (kind, message)."""
    library, encoded = ctypes.CDLL(tk.library_path()), [encode(value) for value in arguments]
    array, result, error = (AnyValue * len(encoded))(*encoded), AnyValue(), ctypes.POINTER(Error)()
    if getattr(library, f"__tvm_ffi_{name}")(None, array, len(encoded), ctypes.byref(result)) == 0:
        return None
    library.TVMFFIErrorMoveFromRaised(ctypes.byref(error))
    texts = [
        ctypes.string_at(text.data, text.size).decode()
        for text in (error[0].kind, error[0].message)
    ]
    library.TVMFFIObjectDecRef(error)
    return tuple(texts)
