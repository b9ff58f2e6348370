"""What no released operator has yet: integer results, and arguments that a later release added.
A Python function stands in for the library's, and takes its arguments in C's order."""

import itertools
from typing import Annotated

import numpy as np
import pytest
import tvm_ffi
from harness import fetch, normal

from tvm_kernels._arguments import Array
from tvm_kernels._declare import operator
from tvm_kernels._declare.annotations import Elements, In, Result, Rounding, Since
from tvm_kernels._library import exported
from tvm_kernels._operator import OPERATORS

NUMBERS = itertools.count()


def read(tensor):
    array = np.empty(tuple(tensor.shape), np.float32)
    exported("_copy")(tvm_ffi.from_dlpack(array), tensor)
    return array


def floor(x, out, scale, rounding, offset=None, least=None):
    assert rounding == "stepwise"
    values = np.floor(read(x) * scale + (0 if offset is None else read(offset)))
    exported("_copy")(out, tvm_ffi.from_dlpack(values.clip(least, None).astype(np.int32)))


@pytest.fixture
def declared(get_host):
    """The function that users call, and its operator."""

    def function(
        x: Elements,
        *,
        least: Annotated[int | None, Since(3)] = None,
        scale: float = 1.0,
        offset: Annotated[In | None, Since(2)] = None,
        rounding: Rounding = "stepwise",
        out: Array | None = None,
    ) -> Array:
        """`floor(x * scale + offset)`, as int32."""

    function.__name__ = f"floor_{next(NUMBERS)}"
    function = operator(since=1, results=[Result(rule=lambda: (None, "int32"))])(function)
    op = OPERATORS.pop(function.__name__)
    op._functions = tuple(map(tvm_ffi.convert, (floor, lambda *_: "")))
    get_host("torch-cpu")
    from tvm_kernels._frameworks import torch_ops

    torch_ops.register(op)
    return function, op


@pytest.fixture
def arrays(rng):
    return normal(rng, (2, 3, 8), "float32", 9)


@pytest.mark.parametrize("framework", ["numpy-cpu", "dlpack-cpu"])
def test_added_arguments_come_last_in_c(declared, get_host, framework, arrays):
    (function, op), host, (x, offset) = declared, get_host(framework), arrays
    assert [a.name for a in op.arguments] == ["x", "out", "scale", "rounding", "offset", "least"]
    y = fetch(host, function(host.put(x), scale=2.0, offset=host.put(offset), least=-3))
    np.testing.assert_array_equal(y, np.floor(2 * x + offset).clip(-3).astype("i"), strict=True)


def test_an_earlier_pytorch_program_still_runs(declared, get_host, arrays):
    (function, op), torch = declared, get_host("torch-cpu").torch
    x, offset = map(torch.from_numpy, arrays)
    overloads = getattr(torch.ops.tvm_kernels, op.name)
    assert str(overloads.into._schema).endswith(
        "(Tensor x, Tensor(a1!) out, float? scale, str? rounding, Tensor? offset=None, "
        "SymInt? least=None) -> ()"
    )
    assert torch.equal(overloads(x, 2.0, "stepwise"), (2 * x).floor().int())
    expected = (x + offset).floor().clip(-3).int()
    for call in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        for out in (None, torch.zeros_like(expected)):
            y = call(x, offset=offset, least=-3, out=out)
            assert y.dtype == torch.int32 and torch.equal(y, expected)


def test_an_earlier_jax_program_still_runs(declared, get_host, arrays):
    (function, op), host, (x, offset) = declared, get_host("jax-cpu"), arrays
    from tvm_kernels._frameworks.jax_targets import target

    y = function(host.put(x), offset=host.put(offset), least=-3)
    np.testing.assert_array_equal(y, np.floor(x + offset).clip(-3).astype("i"), strict=True)
    call = host.jax.ffi.ffi_call(target(op, 1), host.jax.ShapeDtypeStruct(x.shape, "int32"))
    y = call(host.put(x), present=np.int64(0b1111), a0=np.float64(2), a1=np.int64(1))
    np.testing.assert_array_equal(y, np.floor(2 * x))


def test_a_parameter_of_no_known_kind_is_named():
    def function(x: In, mode: str = "fast", *, out: Array | None = None) -> Array:
        """Its text has no choices."""

    with pytest.raises(TypeError, match="function: mode is no input and no option"):
        operator(since=1)(function)
