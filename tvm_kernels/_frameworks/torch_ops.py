"""`torch.ops.tvm_kernels`, derived from the declarations.

The default overload returns new tensors. The overload `into` takes the outputs after the inputs,
and returns nothing. An operator that updates an input has only that form, as its default.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .._dtypes import dtype_name
from .._operator import OPERATORS, Array, Operator, Unwanted, placeholder
from .torch_launch import allocate, launch

_LIBRARY = torch.library.Library("tvm_kernels", "DEF")
_SCHEMA_TYPES = {float: "float", int: "SymInt", bool: "bool", str: "str"}


def call(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> Sequence[Array]:
    """As an adapter's `run`, through the dispatcher."""
    overloads = getattr(torch.ops.tvm_kernels, op.name)
    if not op.updated and all(out is None or out is Unwanted for out in outs):
        requests = [
            out is None for name, out in zip(op.outputs, outs, strict=True) if name in op.optional
        ]
        returned = overloads.default(*inputs, *attributes, *requests)
        present = iter([returned] if isinstance(returned, torch.Tensor) else returned)
        return [next(present) if out is None else None for out in outs]

    _refuse_gradients(op, inputs + outs)
    results = _with_allocated(op, inputs, outs, attributes)
    (overloads.default if op.updated else overloads.into)(*inputs, *results, *attributes)
    return results + [inputs[i] for i in op.updated]


def _with_allocated(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> list[Array]:
    return [
        None if out is Unwanted else allocate(rule, inputs + attributes) if out is None else out
        for out, rule in zip(outs, op.rules, strict=True)
    ]


def _refuse_gradients(op: Operator, arrays: tuple) -> None:
    if not torch.is_grad_enabled():
        return
    for name, array in zip(op.inputs + op.outputs, arrays, strict=True):
        if isinstance(array, torch.Tensor) and array.requires_grad:
            raise ValueError(
                f"{op.name}: {name} requires grad, and writing in place would drop its gradient. "
                "Use torch.no_grad()"
            )


def _example_value(value: Any) -> Any:
    """What a symbolic number is in the traced example, or None. Reading it adds no guard."""
    return value.node.hint if isinstance(value, (torch.SymInt, torch.SymFloat)) else value


def _check_shapes(op: Operator, inputs: tuple, outs: tuple, attributes: tuple) -> None:
    """The library's checks, on tensors without data. The real call repeats them."""
    views = []
    for name, tensor in zip(op.inputs + op.outputs, inputs + outs, strict=True):
        if isinstance(tensor, torch.Tensor):
            if tensor.device != inputs[0].device and not tensor.is_pinned():
                raise ValueError(
                    f"{op.name}: {name} is on {tensor.device}, expected {inputs[0].device} "
                    f"(the device of {op.inputs[0]})"
                )
            shape = [_example_value(size) for size in tensor.shape]
            if None in shape:  # It depends on data.
                return
            tensor = placeholder(shape, dtype_name(tensor.dtype))
        views.append(tensor)
    values = tuple(_example_value(value) for value in attributes)
    op.explain(tuple(views[: len(inputs)]), tuple(views[len(inputs) :]), values)


def _schema(op: Operator, with_outputs: bool) -> str:
    def optional(name: str) -> str:
        return "?" if name in op.optional else ""

    written = {*(op.inputs[i] for i in op.updated), *op.outputs}
    parameters = [
        f"Tensor{f'(a{i}!)' if name in written else ''}{optional(name)} {name.replace('.', '_')}"
        for i, name in enumerate(op.inputs + op.outputs if with_outputs else op.inputs)
    ]
    # None reaches the library, which reads it as the default.
    parameters += [f"{_SCHEMA_TYPES[kind]}? {name}" for name, kind in op.attributes]
    if with_outputs:
        return f"({', '.join(parameters)}) -> ()"
    requests = [name.split(".")[-1] for name in op.outputs if name in op.optional]
    parameters += [f"bool return_{name}" for name in requests]
    returns = "Tensor[]" if requests else f"({', '.join(['Tensor'] * len(op.outputs))})"
    return f"({', '.join(parameters)}) -> {returns}"


def _define(name: str, schema: str, real: Any, fake: Any) -> None:
    def guarded(function: Any, *args: Any) -> Any:
        # The dispatcher drops tangents on the way here, so their presence cannot be known.
        if forward_ad._current_level >= 0:
            raise RuntimeError(f"{name}: tvm_kernels is forward only, and has no tangent")
        return function(*args)

    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, lambda *args: guarded(real, *args), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"tvm_kernels::{name}", lambda *args: guarded(fake, *args), lib=_LIBRARY
    )


def _register_functional(op: Operator) -> None:
    count, end = len(op.inputs), len(op.inputs) + len(op.attributes)
    returns_list = any(name in op.optional for name in op.outputs)

    def split(args: tuple) -> tuple[tuple, tuple, tuple]:
        requests = iter(args[end:])
        outs = [None if n not in op.optional or next(requests) else Unwanted for n in op.outputs]
        return args[:count], tuple(outs), args[count:end]

    def pack(results: list[Array]) -> Any:
        if returns_list:
            return [result for result in results if result is not None]
        return tuple(results) if len(results) > 1 else results[0]

    def real(*args: Any) -> Any:
        return pack(launch(op, *split(args)))

    def fake(*args: Any) -> Any:
        _check_shapes(op, *split(args))
        return pack(_with_allocated(op, *split(args)))

    def remember(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]

    # Compilers trace the backward pass along with the forward one, so it must raise only when run.
    def backward(ctx: Any, *grads: Any) -> tuple:
        grad = next(g for g in (grads[0] if returns_list else grads) if g is not None)
        return tuple(
            torch.ops.tvm_kernels._no_gradient(grad, *layout, op.name) if is_needed else None
            for layout, is_needed in zip(ctx.layouts, ctx.needs_input_grad, strict=True)
        )

    _define(op.name, _schema(op, with_outputs=False), real, fake)
    torch.library.register_autograd(
        f"tvm_kernels::{op.name}", backward, setup_context=remember, lib=_LIBRARY
    )


@functools.cache
def _give_inductor_storage_offsets() -> None:
    """Inductor rebuilds a written view from its base, but has no lowering for a symbolic offset,
    and takes it as 0: a write to `kv[:, 1]` would land on `kv[:, 0]`."""
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    @register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
    def storage_offset(_: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset


def _register_mutating(op: Operator) -> None:
    count, end = len(op.inputs), len(op.inputs) + len(op.outputs)

    def split(args: tuple) -> tuple[tuple, tuple, tuple]:
        _refuse_gradients(op, args[:end])
        outs = tuple(Unwanted if out is None else out for out in args[count:end])
        return args[:count], outs, args[end:]

    def real(*args: Any) -> None:
        launch(op, *split(args))

    def fake(*args: Any) -> None:
        _check_shapes(op, *split(args))
        if any(x is not None and isinstance(x.storage_offset(), torch.SymInt) for x in args[:end]):
            _give_inductor_storage_offsets()

    name = op.name if op.updated else f"{op.name}.into"
    _define(name, _schema(op, with_outputs=True), real, fake)


def register(op: Operator) -> None:
    if not op.updated:
        _register_functional(op)
    _register_mutating(op)


def _no_gradient(grad: Any, shape: Sequence[int], dtype: Any, name: str) -> Any:
    raise RuntimeError(f"{name}: tvm_kernels is forward only, and has no gradient")


_define(
    "_no_gradient",
    "(Tensor grad, SymInt[] shape, ScalarType dtype, str name) -> Tensor",
    _no_gradient,
    lambda grad, shape, dtype, name: grad.new_empty(shape, dtype=dtype),
)
for _op in OPERATORS.values():
    register(_op)
