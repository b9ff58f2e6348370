"""The manual's Python examples run, page by page, and its links lead somewhere."""

import re

import pytest
from programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, module, nvrtc):
    for name in ("torch", "jax_tvm_ffi", "transformers", "diffusers"):
        module(name)
    scope = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\(([^):#]+)[#)]", prose):
        assert (page.parent / target).exists(), target


def test_the_tutorial_shows_the_example_as_it_is():
    (source,) = re.findall(
        r"```cpp\n(.*?)```", (ROOT / "docs/writing-kernels.md").read_text(), re.DOTALL
    )
    assert source in (ROOT / "examples/softmax_kernel.py").read_text()
