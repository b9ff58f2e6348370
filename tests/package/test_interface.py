"""What a release promises to keep, and the files that are generated from the declarations."""

import importlib
import re

import generate
import pytest
from programs import ROOT, run

import tvm_kernels as tk
from tvm_kernels._library import exported


@pytest.fixture
def interface(module):
    module("torch"), module("transformers")
    return importlib.import_module("interface")


def parse(line):
    """Its name, its parameters by position, those by keyword, and what it returns."""
    name, parameters, returned = re.fullmatch(
        r"([\w.]+(?:::[\w.]+|:)?)(?: |\()?(.*?)\)?(?: -> (.*))?", line
    ).groups()
    items = [item for item in re.split("[,;] ", parameters) if item]
    star = next((i for i, item in enumerate(items) if item.startswith("*")), len(items))
    return name, items[:star], set(items[star:]) - {"*"}, returned


def serves(now, then):
    """Whether every call that the line `then` allowed means the same under the line `now`."""
    (name, positional, keywords, returned), old = parse(now), parse(then)
    added = [*positional[len(old[1]) :], *(keywords - old[2])]
    return (
        (name, positional[: len(old[1])], returned) == (old[0], old[1], old[3])
        and old[2] <= keywords
        and (name.endswith(":") or all("=" in item for item in added))  # In C, all have defaults.
    )


@pytest.mark.parametrize(
    ("then", "now", "is_served"),
    [
        ("f(a, b=1, *, c=2)", "f(a, b=1, e=None, *, d=3, c=2)", True),
        ("f(a)", "f(a, *, d=3)", True),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, *, c=2)", "f(a)", False),
        ("f(a)", "f(a, *, c)", False),
        ("f(a)", "g(a)", False),
        ("__tvm_ffi_f: x, out; eps", "__tvm_ffi_f: x, out; eps; bound?", True),
        ("__tvm_ffi_f: x, out; eps", "__tvm_ffi_f: x, bound?, out; eps", False),
        ("n::f(Tensor x) -> Tensor", "n::f(Tensor x, float? y=None) -> Tensor", True),
        ("n::f(Tensor x) -> Tensor", "n::f(Tensor x, float? y) -> Tensor", False),
        ("n::f(Tensor x) -> Tensor", "n::f(Tensor x) -> (Tensor, Tensor)", False),
    ],
)
def test_what_counts_as_a_break(then, now, is_served):
    assert serves(now, then) == is_served


def test_every_released_line_is_still_served(interface):
    now = {parse(line)[0]: line for line in interface.lines()}
    text = interface.RECORD.read_text().partition(interface.UNRELEASED)[0]
    released = [line for line in text.splitlines() if line and not line.startswith("#")]
    assert released
    for line in released:
        assert serves(now[parse(line)[0]], line), line


def test_generated_files_are_current(interface):
    files = generate.files() | {interface.RECORD: interface.record()}
    stale = [path for path, text in files.items() if path.read_text() != text]
    assert not stale, "run `./run generate`"
    assert {*(ROOT / "csrc/args").iterdir()} <= files.keys()


def test_the_c_header_is_true(interface):
    names = re.findall(r"\S+$", run("nm", "-D", "--defined-only", tk.library_path()), re.MULTILINE)
    assert sorted(n for n in names if not n.startswith("__tvm_ffi__")) == interface.c_functions()
    header = (tk.include_dir() / "tvm_kernels/abi.h").read_text()
    assert f"#define TVM_KERNELS_ABI_VERSION {exported('abi_version')()}\n" in header


def test_the_version_is_one_number():
    assert f'\nversion = "{tk.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert f"tvm_kernels VERSION {tk.__version__} " in (ROOT / "CMakeLists.txt").read_text()
    assert f"## {tk.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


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
    is_binding = parts[1] in ("ffi", "args") or (parts[1] == "ops" and path.name.startswith("op"))
    for header in re.findall(r'#include [<"](.*)[>"]', path.read_text()):
        assert not re.match("torch|ATen|c10|Python|pybind|cutlass|cute/", header)
        assert not re.match("tvm/|ffi/", header) or is_binding or path.name == "abi.h"
        assert not header.startswith("ops/") or header.startswith("/".join(parts[1:3]) + "/")
        assert parts[0] == "csrc" or not re.match("args/|attention/|core/|cpu/|cuda/", header)
    assert parts[0] == "include" or not re.search(r"\basm\b", path.read_text())
