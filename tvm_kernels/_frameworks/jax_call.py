"""One operator call as an XLA custom call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .._arguments import Layout
from .._dtypes import numpy_dtype
from .._operator import Operator
from .jax_targets import encoded, target


@dataclass(frozen=True)
class Call:
    """All that is static in a call. Its operands are the inputs that are present, and its results
    the wanted outputs followed by the updated inputs."""

    op: Operator
    present: tuple[bool, ...]
    wanted: tuple[bool, ...]
    attributes: tuple

    @property
    def operand_names(self) -> list[str]:
        return [name for name, here in zip(self.op.inputs, self.present, strict=True) if here]

    @property
    def output_names(self) -> list[str]:
        return [name for name, here in zip(self.op.outputs, self.wanted, strict=True) if here]

    def _inputs(self, operands: Sequence[Any]) -> tuple:
        remaining = iter(operands)
        return tuple(next(remaining) if here else None for here in self.present)

    def row_axes(self, operands: Sequence[Any]) -> Mapping[str, int] | None:
        return self.op.row_axes(self._inputs(operands), self.attributes)

    def __call__(self, *operands: Any) -> list[Any]:
        op, inputs = self.op, self._inputs(operands)

        def struct(layout: Layout) -> Any:
            shape, dtype = layout
            return jax.ShapeDtypeStruct(
                inputs[0].shape if shape is None else shape,
                inputs[0].dtype if dtype is None else numpy_dtype(dtype),
            )

        rules = [rule for rule, here in zip(op.rules, self.wanted, strict=True) if here]
        scratch = [op.scratch] if op.scratch else []
        structs = [struct(rule(inputs + self.attributes)) for rule in rules + scratch]
        aliases = {sum(self.present[:i]): len(structs) + n for n, i in enumerate(op.updated)}
        structs += [jax.ShapeDtypeStruct(inputs[i].shape, inputs[i].dtype) for i in op.updated]

        numbers = encoded(
            op, [*self.present, *self.wanted, *[True] * len(scratch)], self.attributes
        )
        name = target(op, op.versions[-1])
        custom_call = jax.ffi.ffi_call(name, structs, input_output_aliases=aliases)
        results = list(custom_call(*operands, **numbers))
        del results[len(rules) : len(rules) + len(scratch)]
        # Under shard_map, a custom call's results would count as alike on all devices.
        varying = tuple({a for x in operands for a in jax.typeof(x).manual_axis_type.varying})
        return [_varying_over(varying, result) for result in results]


def _varying_over(axes: tuple, array: Any) -> Any:
    missing = tuple(a for a in axes if a not in jax.typeof(array).manual_axis_type.varying)
    return jax.lax.pcast(array, missing, to="varying") if missing else array
