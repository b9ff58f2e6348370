"""What a release promises to keep. Add to interface.txt; never change or remove a line."""

import inspect
import re
from pathlib import Path

import pytest
from programs import ROOT, run

import tvm_kernels as tk
from tvm_kernels._library import exported
from tvm_kernels._operator import OPERATORS


def signature(name, value):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def c_arguments(op):
    def marked(names):
        return [name + "?" * (name in op.optional) for name in names]

    arrays = marked(op.inputs + op.outputs) + ["scratch"] * bool(op.scratch)
    return "; ".join(
        filter(None, [", ".join(arrays), ", ".join(name for name, _ in op.attributes)])
    )


def symbols():
    names = [
        line.split()[-1]
        for line in run("nm", "-D", "--defined-only", tk.library_path()).splitlines()
    ]
    assert all(name.startswith("__tvm_ffi_") for name in names)
    return sorted(name for name in names if not name.startswith("__tvm_ffi__"))


def interface(torch):
    for name in tk.__all__:
        value = getattr(tk, name)
        yield name if value in (tk.CompileError, tk.Kernel) else signature(name, value)
    yield signature("Kernel.__call__", tk.Kernel.__call__)
    yield signature("nn.RMSNorm.forward", tk.nn.RMSNorm.forward)
    for library in tk.integrations.__all__:
        yield signature(f"integrations.{library}.patch", getattr(tk.integrations, library).patch)
    patch = tk.integrations.transformers.patch(torch.nn.Identity())
    for name in sorted(name for name in dir(patch) if not name.startswith("_")):
        value = getattr(patch, name)
        yield signature(f"Patch.{name}", value) if callable(value) else f"Patch.{name}"
    yield from symbols()
    for name, op in sorted(OPERATORS.items()):
        yield f"__tvm_ffi_{name}: {c_arguments(op)}"
        packet = getattr(torch.ops.tvm_kernels, name)
        yield from (
            str(getattr(packet, overload)._schema) for overload in sorted(packet.overloads())
        )


def test_the_interface_is_as_released(get_host, module):
    module("transformers")
    host = get_host("torch-cpu")
    tk.rms_norm(host.torch.ones(1))
    assert (
        list(interface(host.torch))
        == (Path(__file__).parent / "interface.txt").read_text().splitlines()
    )


def test_the_c_header_is_true():
    text = re.sub(
        r"\n \*(?!/)|\n(?= \*/)", "", (tk.include_dir() / "tvm_kernels/abi.h").read_text()
    )
    assert sorted(re.findall(r"^TvmKernelsFunction (\w+);", text, re.MULTILINE)) == symbols()
    for name, op in OPERATORS.items():
        assert f"/* {c_arguments(op)} */\nTvmKernelsFunction __tvm_ffi_{name};" in text
    assert f"#define TVM_KERNELS_ABI_VERSION {exported('abi_version')()}\n" in text


def test_only_the_system_and_tvm_ffi_are_linked():
    needed = re.findall(r"NEEDED.*\[(?:lib)?(.*?)\.so", run("readelf", "-d", tk.library_path()))
    system = {"c", "m", "dl", "rt", "pthread", "stdc++", "gcc_s", "gomp", "omp"}
    assert {name for name in needed if not name.startswith("ld-")} - system == {"tvm_ffi"}


@pytest.mark.parametrize(
    "path",
    sorted(p for d in ("csrc", "include") for p in (ROOT / d).rglob("*.*")),
    ids=lambda p: str(p.relative_to(ROOT)),
)
def test_includes_go_down_the_layers(path):
    parts = path.relative_to(ROOT).parts
    is_binding = parts[1] == "ffi" or (parts[1] == "ops" and path.name.startswith("op"))
    for header in re.findall(r'#include [<"](.*)[>"]', path.read_text()):
        assert not re.match("torch|ATen|c10|Python|pybind|cutlass|cute/", header)
        assert not re.match("tvm/|ffi/", header) or is_binding or path.name == "abi.h"
        assert not header.startswith("ops/") or header.startswith("/".join(parts[1:3]) + "/")
        assert parts[0] == "csrc" or not re.match("core/|cpu/|cuda/", header)
    assert parts[0] == "include" or not re.search(r"\basm\b", path.read_text())
