"""`tvm-kernels bench`: our operators beside every installed peer, and beside the memory's limit."""

import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import torch

import tvm_kernels as tk

from .._hardware import cpu_name, versions
from . import report, sweep
from .case import OURS
from .measure import all_cases, fill_compiler_caches, measure_case

Item = TypeVar("Item")


def _with_progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    try:
        from tqdm import tqdm
    except ImportError:
        return items
    return tqdm(items, desc=title, leave=False, disable=None)


def _setup(device: str) -> dict[str, str]:
    setup = {"hardware": torch.cuda.get_device_name() if device == "cuda" else cpu_name()}
    setup |= {"threads": str(tk.get_num_threads()), OURS: tk.__version__}
    return setup | versions(["torch", "jax", "flashinfer-python", "liger-kernel"])


def main(
    device: str,
    filters: list[str],
    peers: str,
    json: Path | None,
    plot: Path | None,
    markdown: Path | None,
    sweep_count: int | None,
    seed: int,
) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("bench: this PyTorch has no CUDA. Install one that has, or use --device cpu")
    source = functools.partial(sweep.cases, device, sweep_count, seed) if sweep_count else all_cases
    available = [case for case in source() if case.device == device]
    cases = [case for case in available if all(re.search(text, case.title) for text in filters)]
    if not cases:
        sys.exit(
            "\n  ".join(["bench: no case matches. They are:", *(case.title for case in available)])
        )
    tk.set_num_threads(torch.get_num_threads())

    for _ in _with_progress(fill_compiler_caches(source, cases, peers), "peers compile"):
        pass
    setup, results = _setup(device), []
    for case in _with_progress(cases, "cases"):
        results.append(measure_case(case, peers))
        if json:
            report.write_json(results, setup, json)
    print(", ".join(f"{name}: {value}" for name, value in setup.items()), end="\n\n")
    print("\n".join(report.worst(results) if sweep_count else report.table(results)))
    if markdown:
        report.write_markdown(results, setup, markdown)
    if plot:
        report.plot(results, setup["hardware"], plot)
    return int(any(OURS in result.failures for result in results))
