"""The clocks. Each takes one call per set of inputs, and gives microseconds per call."""

import collections
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from .case import MB, Call

REPEATS = 9

#: Calls rotate through this many bytes, which no L2 cache holds.
ROTATED_BYTES = 256 * MB

#: Small calls stop at this many sets, and L2 is emptied before each replay instead.
MOST_SETS = 400


def sets_needed(bytes_per_call: int) -> int:
    return min(max(-(-ROTATED_BYTES // bytes_per_call), 2), MOST_SETS)


_capture_stream = functools.cache(lambda: torch.cuda.Stream())


def free_gpu_memory() -> None:
    """Once much is cached, and then waits for the driver to scrub it."""
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] // 3:
        torch.cuda.empty_cache()
        time.sleep(0.3)


def on_gpu(calls: Sequence[Call], fewest: int = 16) -> float:
    """The median replay of a CUDA graph of at least so many calls."""
    count = len(calls) * -(-fewest // len(calls))
    # Results stay alive for a round, so that they rotate as the inputs do.
    results: collections.deque = collections.deque(maxlen=len(calls))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # `torch.cuda.graph` would free cached memory, and the driver's scrubbing of it would be timed.
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for i in range(count):
                results.append(calls[i % len(calls)]())
        finally:
            graph.capture_end()
    filler = torch.ones(ROTATED_BYTES // 4, device="cuda")
    event = functools.partial(torch.cuda.Event, enable_timing=True)
    spans = [(event(), event()) for _ in range(1 + REPEATS)]
    # The host runs ahead, or a long graph would wait for its own launch.
    for start, end in spans:
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans[1:]) * 1e3 / count


def _batch(calls: Sequence[Call], count: int) -> float:
    ordered = [calls[i % len(calls)] for i in range(count)]
    start = time.perf_counter()
    for call in ordered:
        call()
    return (time.perf_counter() - start) * 1e6 / count


def in_turns(contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """For the CPU: each one's median batch of about 20 ms. They take turns, because the speed of a
    shared machine drifts."""

    def batch_size(calls: Sequence[Call]) -> int:
        count = len(calls)
        while (seconds := _batch(calls, count) * count / 1e6) < 0.01:
            count *= 2
        return max(round(count * 0.02 / seconds), len(calls))

    def turn(calls: Sequence[Call], count: int) -> float:
        time.sleep(0.02)  # The threads of the one before stop spinning.
        calls[-1]()
        return _batch(calls, count)

    sizes = {name: batch_size(calls) for name, calls in contenders.items()}
    rounds = [{n: turn(contenders[n], sizes[n]) for n in sizes} for _ in range(2 * REPEATS)]
    return {name: statistics.median(times[name] for times in rounds) for name in sizes}


def on_host(contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """Wall time with no wait, in batches that are too short to fill the launch queue. They take
    turns, as on the CPU."""

    def turn(calls: Sequence[Call]) -> float:
        torch.cuda.synchronize()
        return _batch(calls, 200)

    rounds = [{name: turn(calls) for name, calls in contenders.items()} for _ in range(5 * REPEATS)]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def on_wall(contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """For long calls that wait for their own results: the best of three turns."""
    rounds = [{name: _batch(calls, 1) for name, calls in contenders.items()} for _ in range(3)]
    return {name: min(times[name] for times in rounds) for name in contenders}


def self_reported(calls: Sequence[Call]) -> float:
    """For a call that returns its own seconds."""
    return statistics.median(calls[0]() for _ in range(3)) * 1e6


CLOCKS: dict[str, Callable[[Sequence[Call]], float]] = {
    "cuda": on_gpu,
    "one graph": functools.partial(on_gpu, fewest=1),
    "self": self_reported,
}
CLOCKS_IN_TURNS = {"cpu": in_turns, "host": on_host, "wall": on_wall}
