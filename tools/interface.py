"""The interface that users can rely on, a line for each part. `./run generate` runs this, to record
what is new under the last heading of tests/package/interface.txt."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from generate import ROOT, bare_signature, c_arguments

import tvm_kernels as tk
from tvm_kernels._operator import INNER_OPERATORS, OPERATORS

RECORD = ROOT / "tests/package/interface.txt"
UNRELEASED = "# Not yet released. `./run generate` writes these.\n"


def _signature(name: str, value: Any) -> str:
    return f"{name}{bare_signature(value)}"


def _members(title: str, owner: Any) -> Iterator[str]:
    for name in sorted(name for name in dir(owner) if not name.startswith("_")):
        value = getattr(owner, name)
        yield _signature(f"{title}.{name}", value) if callable(value) else f"{title}.{name}"


def c_functions() -> list[str]:
    header = (ROOT / "include/tvm_kernels/abi.h").read_text()
    return sorted(re.findall(r"^TvmKernelsFunction (\w+);", header, re.MULTILINE))


def lines() -> Iterator[str]:
    for name in sorted(tk.__all__):
        value = getattr(tk, name)
        yield (
            name
            if value in (tk.CompileError, tk.Kernel, tk.QuantizedWeight)
            else _signature(name, value)
        )
    yield _signature("Kernel.__call__", tk.Kernel.__call__)
    yield from _members("QuantizedWeight", tk.QuantizedWeight)
    for name in tk.nn.__all__:
        yield _signature(f"nn.{name}.forward", getattr(tk.nn, name).forward)
    yield _signature("nn.Linear", tk.nn.Linear)
    yield _signature("nn.Linear.from_weight", tk.nn.Linear.from_weight)
    for library in tk.integrations.__all__:
        yield _signature(f"integrations.{library}.patch", getattr(tk.integrations, library).patch)
    yield _signature(
        "integrations.transformers.quantized_config", tk.integrations.transformers.quantized_config
    )
    yield from _members("Patch", tk.integrations.diffusers.Patch())
    yield from c_functions()
    yield from (f"__tvm_ffi_{name}: {c_arguments(op)}" for name, op in INNER_OPERATORS.items())
    for name, op in sorted(OPERATORS.items()):
        yield f"__tvm_ffi_{name}: {c_arguments(op)}"
        packet = getattr(torch.ops.tvm_kernels, name)
        yield from (str(getattr(packet, each)._schema) for each in sorted(packet.overloads()))


def record() -> str:
    released = RECORD.read_text().partition(UNRELEASED)[0]
    new = [f"{line}\n" for line in lines() if line not in released.splitlines()]
    return "".join([released, UNRELEASED, *new])


if __name__ == "__main__":
    RECORD.write_text(record())
