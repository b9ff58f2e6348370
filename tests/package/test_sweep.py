"""`bench --sweep`."""

import importlib
import json
import re

import numpy as np
import pytest

from tvm_kernels import _cli
from tvm_kernels._operator import OPERATORS


@pytest.fixture
def sweep(module):
    module("torch")
    return importlib.import_module("tvm_kernels._bench.sweep")


def test_every_operator_is_drawn_and_agrees_with_its_pytorch_code(sweep, torch_host, monkeypatch):
    from tvm_kernels._bench import measure, timing

    monkeypatch.setattr(measure, "_gpu_ceiling", lambda *_: 1.0)
    monkeypatch.setattr(measure, "_set_count", lambda _: 1)
    monkeypatch.setitem(timing.CLOCKS, "cuda", lambda _: 1.0)
    monkeypatch.setitem(timing.CLOCKS_IN_TURNS, "cpu", lambda _: {})
    cases = sweep.cases(torch_host.device, 8 * len(OPERATORS), 1, elements=20000)
    assert {case.name.partition(",")[0] for case in cases} == {*OPERATORS}
    for case in cases:
        result = measure.measure_case(case, peers="^$")
        assert not result.failures and "tvm_kernels" in result.errors, case.name


@pytest.mark.parametrize("name", ["residual_gate_add", "merge_attention"])
def test_an_operator_without_a_random_call_gets_its_sample(sweep, name, monkeypatch):
    from tvm_kernels._bench import measure, timing

    monkeypatch.setitem(timing.CLOCKS_IN_TURNS, "cpu", lambda _: {})
    monkeypatch.delitem(sweep.CALLS, name)
    cases = sweep.cases.__wrapped__("cpu", len(OPERATORS), 1, elements=20000)
    (case,) = (case for case in cases if case.name.startswith(f"{name}, "))
    result = measure.measure_case(case, peers="^$")
    assert case.bytes >= 3 * 2 * 20000
    assert not result.failures and "tvm_kernels" in result.errors


def test_cases_are_large_and_follow_from_the_seed(sweep):
    cases = sweep.cases("cuda", 3 * len(OPERATORS), 0)
    assert min(case.bytes for case in cases) >= 32 * 2**20
    assert sum("torch.compile" in case.contenders for case in cases) == 30
    few, others = ([case.name for case in sweep.cases("cuda", 3, seed)] for seed in (0, 1))
    assert few == [case.name for case in cases[:3]] and not {*few} & {*others}


def test_bytes_are_those_of_the_lines_that_hold_an_element(sweep, module, rng):
    torch = module("torch")
    for _ in range(50):
        width, before, after = map(int, rng.integers([1, 0, 0], [90, 9, 70]))
        array = sweep.View((3, 5, width), torch.float16, before, after, width % 2).make("cpu")
        addresses = torch.arange(10**4).as_strided(array.shape, array.stride(), before) * 2
        assert sweep.touched_bytes(array) == 64 * len(np.unique(addresses // 64))


@pytest.mark.measures
def test_the_worst_come_first(sweep, torch_host, nvrtc, restores_threads, tmp_path, capsys):
    options = ["--device", torch_host.device, "--peers", "^$", "--json", str(tmp_path / "all.json")]
    assert _cli.main(["bench", "--sweep", "2", *options]) == 0
    times = [
        result["times"] for result in json.loads((tmp_path / "all.json").read_text())["results"]
    ]
    shares = sorted(each["ceiling"] / each["tvm_kernels"] for each in times)
    assert re.findall(r"\| ([\d.]+%) +\|", capsys.readouterr().out) == [f"{s:.1%}" for s in shares]
