"""How calls behave under differentiation and `jax.vmap`, and on sharded arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .jax_call import Call


def forward_only(name: str, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def refuse(*_: Any) -> NoReturn:
        raise ValueError(
            f"{name}: tvm_kernels is forward only, so this call cannot be differentiated. If no "
            "gradient should flow through it, pass its inputs through jax.lax.stop_gradient"
        )

    guarded = jax.custom_jvp(lambda *operands: function(*operands))
    guarded.defjvp(refuse)
    return guarded


def batchable(call: Call) -> Callable[..., list[Any]]:
    """A batch of rows is still one call. Any other batch is a loop of calls."""

    @jax.custom_batching.custom_vmap
    def function(*operands: Any) -> list[Any]:
        row_axes = call.row_axes(operands)
        if row_axes is None or jax.device_count() == 1:
            return call(*operands)
        return _sharded(call, row_axes, operands)

    @function.def_vmap
    def rule(size: int, is_batched: Sequence[bool], *operands: Any) -> tuple[list, list[bool]]:
        items = [
            jax.ShapeDtypeStruct(x.shape[batched:], x.dtype)
            for x, batched in zip(operands, is_batched, strict=True)
        ]
        row_axes, names = call.row_axes(items), call.operand_names
        if row_axes is None or any(
            b and n not in row_axes for n, b in zip(names, is_batched, strict=True)
        ):
            results = _loop(function, is_batched, operands)
        else:
            leading, shared = items[0].ndim - row_axes[names[0]], call.op.broadcasting
            results = function(
                *(
                    _with_batch_axis(
                        x, batched, 1 if name in shared else size, leading + row_axes[name]
                    )
                    if name in row_axes
                    else x
                    for name, x, batched in zip(names, operands, is_batched, strict=True)
                )
            )
        return results, [True] * len(results)

    return function


def _with_batch_axis(array: Any, is_batched: bool, size: int, full_rank: int) -> Any:
    if is_batched:
        return jnp.expand_dims(array, range(1, full_rank + 2 - array.ndim))
    return jnp.broadcast_to(array, (size, *array.shape)) if array.ndim == full_rank else array


def _loop(function: Callable[..., list], is_batched: Sequence[bool], operands: Sequence) -> list:
    def step(items: list) -> list:
        remaining = iter(items)
        return function(
            *(next(remaining) if b else x for x, b in zip(operands, is_batched, strict=True))
        )

    return jax.lax.map(step, [x for x, b in zip(operands, is_batched, strict=True) if b])


def _sharded(call: Call, row_axes: Mapping[str, int], operands: Sequence[Any]) -> list[Any]:
    """Splits every array as the first one's leading axes are split."""
    names = call.operand_names + call.output_names
    shapes = [x.shape for x in operands]
    whole = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    shapes += [x.shape for x in jax.eval_shape(call, *whole)]
    leading = len(shapes[0]) - row_axes[names[0]]

    def followed_axes(name: str, shape: Sequence[int]) -> list[int | None]:
        """For each axis of an array, the first array's axis that it is split like."""
        own = len(shape) - row_axes[name] if name in row_axes else 0
        return [
            axis + leading - own if axis < own and shape[axis] != 1 else None
            for axis in range(len(shape))
        ]

    follows = [followed_axes(name, shape) for name, shape in zip(names, shapes, strict=True)]
    count = len(operands)

    def specs(first: PartitionSpec) -> list[PartitionSpec]:
        split = (*first, *[None] * leading)
        return [PartitionSpec(*(None if a is None else split[a] for a in axes)) for axes in follows]

    # With explicit mesh axes, the split is part of an array's type.
    sharding = jax.typeof(operands[0]).sharding
    if sharding.mesh.explicit_axes:
        split = specs(sharding.spec)
        placed = [
            jax.reshard(x, NamedSharding(sharding.mesh, spec))
            for x, spec in zip(operands, split[:count], strict=True)
        ]
        # Under a `vmap` over a split axis, the mesh may have no axis left to map over.
        if not any(axis for spec in split for axis in spec):
            return call(*placed)
        return jax.shard_map(
            call,
            mesh=sharding.mesh,
            in_specs=tuple(split[:count]),
            out_specs=split[count:],
            check_vma=False,
        )(*placed)
    # Under shard_map, JAX does not tell a partitioner how the remaining axes are used.
    if sharding.mesh.manual_axes or jax.sharding.get_abstract_mesh().manual_axes:
        return call(*operands)

    # Otherwise the compiler chooses it.
    def partition(mesh: Any, arguments: Sequence[Any], results: Any) -> tuple:
        given = arguments[0].sharding
        if not isinstance(given, NamedSharding):  # Nothing in the program names a mesh axis.
            given = NamedSharding(Mesh(list(given.device_set), "all"), PartitionSpec())
        split = [NamedSharding(given.mesh, spec) for spec in specs(given.spec)]
        return mesh, call, split[count:], tuple(split[:count])

    factors = [
        [f"own{i}_{axis}" if a is None else f"row{a}" for axis, a in enumerate(axes)]
        for i, axes in enumerate(follows)
    ]
    texts = [" ".join(axes) for axes in factors]
    function = custom_partitioning(lambda *arrays: call(*arrays))
    function.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=f"{', '.join(texts[:count])} -> {', '.join(texts[count:])}",
        need_replication_factors=tuple(f for axes in factors for f in axes if f.startswith("own")),
    )
    return function(*operands)
