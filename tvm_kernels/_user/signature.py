"""A kernel's parameter types, from the compiler: each becomes a number in the name of a symbol."""

import re
from typing import NamedTuple

_SCALARS = {
    "bool": ["bool"],
    "float32": ["float"],
    "float64": ["double"],
    "int8": ["signed char", "char"],
    "int16": ["short"],
    "int32": ["int"],
    "int64": ["long", "long long"],
    **{f"uint{bits}": [f"unsigned {t}"] for bits, t in ((8, "char"), (16, "short"), (32, "int"))},
    "uint64": ["unsigned long", "unsigned long long"],
}
_ELEMENTS = {
    **_SCALARS,
    "float16": ["__half"],
    "bfloat16": ["__nv_bfloat16"],
    "float8_e4m3fn": ["__nv_fp8_e4m3"],
    "float8_e5m2": ["__nv_fp8_e5m2"],
}
_DTYPES = ["any", *_ELEMENTS]

_SPECIALIZATIONS = "\n".join(
    f"template <> constexpr int kDType<{name}> = {_DTYPES.index(dtype)};"
    for dtype, names in _ELEMENTS.items()
    for name in names
)

#: Follows the user's source, so that line numbers stay theirs.
EPILOGUE = f"""
#line 1 "signature"
struct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct __nv_fp8_e5m2;
namespace tvm_kernels_signature {{
template <class T> constexpr int kDType = 0;
{_SPECIALIZATIONS}
template <template <class, int> class Array, class T, int N>
constexpr int kDType<Array<T, N>> = kDType<T>;
template <class T> constexpr int kAlignment = alignof(T);
template <> constexpr int kAlignment<void> = 1;
template <class T> struct Code {{
  static_assert(kDType<T> >= 1 && kDType<T> <= {len(_SCALARS)} && !__is_class(T),
                "a parameter is a pointer, an integer, a bool, a float or a double");
  static constexpr int kValue = kDType<T>;
}};
template <class T> struct Code<const T*> {{
  static constexpr int kValue = kDType<T> + 64 * kAlignment<T>;
}};
template <class T> struct Code<T*> {{ static constexpr int kValue = Code<const T*>::kValue + 32; }};
template <int... kValues> struct Codes {{}};
template <class... Parameters>
__device__ Codes<Code<Parameters>::kValue...> codes(void (*)(Parameters...));
template <class> __global__ void marker() {{}}
}}
"""


class Parameter(NamedTuple):
    name: str
    dtype: str
    #: Of a pointer, and 0 for a scalar.
    alignment: int
    is_written: bool


def expression(kernel: str) -> str:
    return f"tvm_kernels_signature::marker<decltype(tvm_kernels_signature::codes(&{kernel}))>"


def parse(symbol: str) -> list[Parameter]:
    return [
        Parameter(f"argument_{i}", _DTYPES[code % 32], code // 64, bool(code & 32))
        for i, code in enumerate(map(int, re.findall(r"Li(\d+)E", symbol)))
    ]
