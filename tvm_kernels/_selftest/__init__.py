"""The commands `demo` and `check`."""

import time
from collections.abc import Iterator

from .._library import exported
from .._reference import SAMPLES, Model
from .trial import Trial

_SIZES = ((1, 8, 128, None), (37, 1, 64, "float8_e4m3fn"), (5, 3, 46, None), (2, 8, 256, "int8"))


def _trials(model: Model) -> Iterator[Trial]:
    for name, draw in SAMPLES.items():
        if sample := draw(model):
            yield Trial(name, sample)


def demo(gpu: int | None) -> int:
    print("Every operator in bfloat16, at the sizes of Llama-3-8B, against a float64 reference:")
    failures = 0
    for trial in _trials(Model("bfloat16", tokens=4, heads=8, head_size=128)):
        ran, problem = trial.run(gpu)
        print(f"  WRONG  {ran}\n         {problem}" if problem else f"  right  {ran}")
        failures += problem is not None
    return int(failures > 0)


def check(gpu_count: int) -> int:
    instruction_sets = list(exported("_build_info")()["instruction_sets"])
    back_ends: dict[str, tuple[str, int | None]] = {f"cpu {n}": (n, None) for n in instruction_sets}
    back_ends |= {f"cuda:{gpu}": (instruction_sets[-1], gpu) for gpu in range(gpu_count)}
    models = [Model(d, *size) for d in ("float16", "bfloat16", "float32") for size in _SIZES]
    wrong: dict[str, list[str]] = {title: [] for title in back_ends}
    count, start = 0, time.perf_counter()
    for trial in (trial for model in models for trial in _trials(model)):
        count, first = count + 1, trial.args[0]
        for title, (instruction_set, gpu) in back_ends.items():
            exported("_set_instruction_set")(instruction_set)
            ran, problem = trial.run(gpu)
            if problem:
                wrong[title].append(f"  {ran}\n    of {first.dtype} {first.shape}: {problem}")
    for title, reports in wrong.items():
        print(f"{title}: {count - len(reports)} of {count} calls right", *reports, sep="\n")
    failures = sum(map(len, wrong.values()))
    print(f"That took {time.perf_counter() - start:.1f} s.")
    print(f"FAILED: {failures} wrong. Please report all of this output." if failures else "passed")
    return int(failures > 0)
