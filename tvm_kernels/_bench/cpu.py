"""The cases of the CPU back end."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import tvm_kernels as tk

from . import attention, prefill, rows
from .case import OURS, Call, Case, Contender, Inputs, Target, direct, random, with_pytorch

WIDTH = 4096


def _jax_norm(x: Any, weight: Any) -> Any:
    h = x.astype("float32")
    return (h * ((h * h).mean(-1, keepdims=True) + rows.EPS) ** -0.5 * weight).astype(x.dtype)


def _jax_add_norm(x: Any, residual: Any, weight: Any) -> Any:
    return _jax_norm(x + residual, weight), x + residual


def _jitted(function: Any, a: Inputs) -> Call:
    import jax

    call, arrays = jax.jit(function), [jax.numpy.from_dlpack(x) for x in vars(a).values()]
    if function is _jax_add_norm:
        return lambda: call(*arrays)[0].block_until_ready()
    return lambda: call(*arrays).block_until_ready()


#: Ours, PyTorch's, JAX's, the inputs (the last is one row), and the count of results.
_OPERATORS: dict[str, tuple[Any, Any, Any, tuple[str, ...], int]] = {
    "norm": (tk.rms_norm, rows.norm, _jax_norm, ("x", "weight"), 1),
    "add, norm": (tk.add_rms_norm, rows.add_norm, _jax_add_norm, ("x", "residual", "weight"), 2),
    "gate": (tk.residual_gate_add, rows.gate_add, rows.gate_add, ("residual", "update", "gate"), 1),
}


def _row_cases(name: str, count: int, dtype: Any) -> Iterator[Case]:
    ours, plain, in_jax, names, results = _OPERATORS[name]

    def make() -> Inputs:
        arrays = {name: random("cpu", count, WIDTH, dtype=dtype) for name in names[:-1]}
        return Inputs(**arrays, **{names[-1]: random("cpu", WIDTH, dtype=dtype)})

    def allocating(a: Inputs) -> Call:
        return functools.partial(ours, *vars(a).values())

    def into_buffers(a: Inputs) -> Call:
        buffers = tuple(torch.zeros(count, WIDTH, dtype=dtype) for _ in range(results))
        return functools.partial(
            ours, *vars(a).values(), out=buffers if results > 1 else buffers[0]
        )

    title = f"{name}, {str(dtype).removeprefix('torch.')}, {count}x{WIDTH}"
    size = (len(names) - 1 + results) * count * WIDTH * dtype.itemsize
    case = functools.partial(
        Case, "cpu", device="cpu", make=make, expected=lambda a: plain(**vars(a)), bytes=size
    )
    peers: dict[str, Contender] = {
        **with_pytorch(plain),
        "jax.jit": functools.partial(_jitted, in_jax),
    }
    is_large = count > 32
    yield case(
        title,
        contenders={OURS: allocating, **peers},
        targets=(Target("peers", 1 if is_large else 2),),
    )
    if is_large:
        targets = (Target("ceiling", 0.75),)
        yield case(
            f"{title}, out=", contenders={OURS: into_buffers}, ceiling="copy", targets=targets
        )


def cases() -> Iterator[Case]:
    dtypes = (torch.float32, torch.bfloat16)
    for count, dtype, name in itertools.product((1, 32, 4096), dtypes, _OPERATORS):
        yield from _row_cases(name, count, dtype)
    for (batch, length), dtype in itertools.product(((1, 4096), (16, 1024)), dtypes):
        yield Case(
            "cpu",
            f"decode, {str(dtype).removeprefix('torch.')}, {batch}, 32, 8, {length}",
            "cpu",
            make=functools.partial(attention.paged_inputs, "cpu", [length] * batch, 32, 8, dtype),
            expected=attention.expected,
            contenders={OURS: direct(attention.ours), "sdpa, not paged": attention.sdpa},
            bytes=attention.cache_bytes([length] * batch, 8, dtype),
            targets=(Target("peers", 1.5),),
        )
    yield prefill.make_case(
        "cpu",
        "prefill, float32, 1 x 1024",
        prefill.even(1, 1024, dtype=torch.float32),
        Target("peers", 1),
        peers={"sdpa": prefill.sdpa},
        device="cpu",
        is_dense=True,
    )
