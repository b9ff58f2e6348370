"""Checks and times the contenders of a case."""

import contextlib
import functools
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from . import (
    attention,
    cpu,
    diffusion_blocks,
    generation,
    host,
    layer_ops,
    linear,
    llama,
    ltx_block,
    mla,
    moe,
    prefill,
    rows,
    sampling,
    timing,
)
from .case import MB, OURS, Case, Contender, Parts, Result
from .ceilings import CEILINGS, library_copy, product

#: Another library's result may be this far off, so that a lossy float8 path still counts.
PEER_TOLERANCE = 0.05

#: What one compiling process may need of the GPU's memory.
_BYTES_PER_PROCESS = 7 * 1024 * MB


@functools.cache
def all_cases() -> list[Case]:
    families = (
        rows,
        layer_ops,
        attention,
        prefill,
        mla,
        linear,
        moe,
        sampling,
        llama,
        ltx_block,
        diffusion_blocks,
        generation,
        host,
        cpu,
    )
    cases = [case for family in families for case in family.cases()]
    groups = list(dict.fromkeys(case.group for case in cases))
    return sorted(cases, key=lambda case: groups.index(case.group))


def _main_result(results: Any) -> Any:
    if isinstance(results, Parts):
        return torch.cat([part.flatten() for part in results]).float()
    first = results[0] if isinstance(results, (tuple, list)) else results
    return (first if isinstance(first, torch.Tensor) else torch.from_dlpack(first)).float()


def _describe(error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"not installed ({error.name})"
    return f"failed: {type(error).__name__}: {str(error).strip()[:200]}"


def _set_count(case: Case) -> int:
    if case.clock is None and case.device == "cuda":
        return timing.sets_needed(case.bytes)
    if case.clock == "one graph":
        return 1
    return timing.sets_needed(case.bytes) if case.bytes >= 16 * MB else 1


@functools.cache
def _gpu_ceiling(kind: str, clock: str, size: int, sets: int) -> float:
    times = []
    for prepare in CEILINGS[kind]:
        calls = [prepare(size, "cuda") for _ in range(sets)]
        calls[0]()
        times.append(timing.CLOCKS[clock](calls))
    return min(times)


def _selected(case: Case, peers: str) -> dict[str, Contender]:
    chosen = {n: c for n, c in case.contenders.items() if n == OURS or re.search(peers, n)}
    return {**chosen, **case.others}


@torch.no_grad()
def measure_case(case: Case, peers: str) -> Result:
    torch.compiler.reset()  # Or a call would try the guards of every earlier shape.
    if case.device == "cuda":
        timing.free_gpu_memory()
    result = Result(case.group, case.name, case.bytes, case.targets)
    result.peers = [name for name in case.contenders if name != OURS]
    sets = [case.make() for _ in range(_set_count(case))]
    clock, in_turns = case.clock or case.device, {}
    for name, contender in _selected(case, peers).items():
        try:
            # Anew for each, as a peer may have worked in place.
            is_checked = case.expected is not None and name not in case.others
            expected = (
                _main_result(case.expected(sets[0])) if case.expected and is_checked else None
            )
            calls = [contender(inputs) for inputs in sets]
            got = calls[0]()
            if expected is not None:
                error = result.errors[name] = float(
                    (_main_result(got) - expected).norm() / expected.norm()
                )
                if not error <= (case.tolerance if name == OURS else PEER_TOLERANCE):
                    raise ArithmeticError(f"its relative error is {error:.3g}")
            if (
                case.is_plausible
                and name not in case.others
                and not case.is_plausible(sets[0], got)
            ):
                raise ArithmeticError("its result is not of the right distribution")
            del got, expected
            if clock in timing.CLOCKS_IN_TURNS:
                in_turns[name] = calls
            else:
                result.times[name] = timing.CLOCKS[clock](calls)
        except Exception as error:  # A peer's failure is a result too.
            result.failures[name] = _describe(error)
    if clock in timing.CLOCKS_IN_TURNS:
        if case.ceiling == "product":
            in_turns["ceiling"] = [product(case.flops, "cpu")]
        elif case.ceiling:
            in_turns["ceiling"] = [library_copy(case.bytes, "cpu") for _ in sets]
        result.times = timing.CLOCKS_IN_TURNS[clock](in_turns)
    elif case.ceiling:
        try:
            size = case.flops if case.ceiling == "product" else case.bytes
            launches = [(n, timing.sets_needed(n)) for n in case.launch_bytes]
            result.times["ceiling"] = sum(
                _gpu_ceiling(case.ceiling, clock, *launch)
                for launch in launches or [(size, len(sets))]
            )
        except RuntimeError as error:
            result.failures["ceiling"] = _describe(error)
    return result


def _compiles(name: str) -> bool:
    return name.startswith(("torch.compile", "flashinfer", "liger"))


@torch.no_grad()
def _call_once(source: Callable[[], list[Case]], job: tuple[int, str]) -> None:
    import torch._inductor.config as inductor

    inductor.compile_threads = 1
    # Choices timed on a busy GPU must not be kept.
    inductor.autotune_local_cache = False
    torch.compiler.reset()
    case = source()[job[0]]
    with contextlib.suppress(Exception):  # `measure_case` will meet it again, and report it.
        case.contenders[job[1]](case.make())()
    if case.device == "cuda":
        torch.cuda.empty_cache()


def fill_compiler_caches(
    source: Callable[[], list[Case]], cases: Sequence[Case], peers: str
) -> Iterator[None]:
    """Lets the peers compile side by side, which they would do in turn. Yields after each.

    `cases` are among those of `source`, which each process calls for itself.
    """
    jobs = [
        (source().index(case), name)
        for case in cases
        for name in _selected(case, peers)
        if _compiles(name) and case.clock is None
    ]
    processes = min(len(os.sched_getaffinity(0)), len(jobs) // 2)
    if any(case.device == "cuda" for case in cases):
        processes = min(processes, torch.cuda.mem_get_info()[0] // _BYTES_PER_PROCESS)
    if processes < 4:
        return
    # The slowest first: the first of each of FlashInfer's kernels in each group.
    firsts = {(source()[i].group, name): (i, name) for i, name in jobs if "flashinfer" in name}
    jobs = [*firsts.values(), *(job for job in jobs if job not in firsts.values())]
    # Their threads would only fight for the cores, but code for the CPU is compiled for a count.
    threads = 1 if cases[0].device == "cuda" else torch.get_num_threads()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context, torch.set_num_threads, (threads,)) as pool:
        yield from pool.map(functools.partial(_call_once, source), jobs)
