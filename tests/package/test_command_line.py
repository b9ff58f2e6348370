import json
import re

import pytest
from programs import python, run

import tvm_kernels as tk
from tvm_kernels import _cli, _hardware, _selftest
from tvm_kernels._operator import OPERATORS


def command(*arguments, **options):
    return python("-m", "tvm_kernels", *arguments, **options)


def test_info():
    output = command("info")
    assert tk.__version__ in output and str(tk.library_path()) in output and " thread" in output


def test_info_names_the_version_that_is_in_use(tmp_path, monkeypatch):
    (tmp_path / "numpy-9.9.dist-info").mkdir()
    (tmp_path / "numpy-9.9.dist-info/METADATA").write_text("Name: numpy\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert _hardware.versions(["numpy", "no-such-package"]) == {"numpy": "9.9"}


def test_demo(torch_host):
    output = command("demo", "--device", torch_host.device)
    assert all(f"right  {name}: {torch_host.device} " in output for name in OPERATORS)


def test_check_passes_on_every_back_end(torch_host):
    on_gpu = torch_host.device == "cuda"
    output = command("check", **({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}))
    counts = dict(re.findall(r"^(.*): (\d+) of \2 calls right$", output, re.MULTILINE))
    assert output.endswith("passed\n") and int(counts["cpu baseline"]) > 10 * len(OPERATORS)
    assert ("cuda:0" in counts) == on_gpu and len({*counts.values()}) == 1


def test_a_wrong_result_fails_the_check(monkeypatch, capsys):
    right = OPERATORS["rms_norm"].function

    def with_a_wrong_eps(*arguments):
        right(*[100.0 if isinstance(value, float) and value else value for value in arguments])

    two = {name: _selftest.SAMPLES[name] for name in ("rms_norm", "add_rms_norm")}
    monkeypatch.setattr(_selftest, "SAMPLES", two)
    monkeypatch.setattr(OPERATORS["rms_norm"], "function", with_a_wrong_eps)
    assert _selftest.check(gpu_count=0) == 1
    output = capsys.readouterr().out
    assert "cpu baseline: 12 of 24 calls right" in output and "\nFAILED: " in output
    assert "  rms_norm: cpu baseline" in output and "add_rms_norm" not in output


def test_a_wrong_result_fails_the_demo(monkeypatch, capsys):
    monkeypatch.setattr(OPERATORS["rope"], "function", lambda *arguments: None)
    assert _cli.main(["demo", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 1


WITHOUT_TQDM = """
import sys; sys.modules["tqdm"] = None
from tvm_kernels._cli import main
sys.exit(main())
"""


@pytest.mark.measures
def test_bench(torch_host, module, nvrtc, tmp_path):
    module("matplotlib")
    files = ("--json", tmp_path / "figures.json", "--plot", tmp_path / "chart.png")
    files += ("--markdown", tmp_path / "tables.md")
    output = python(
        "-c",
        WITHOUT_TQDM,
        "bench",
        "gate",
        r"1x126x2048|float32, 1x4096",
        "--device",
        torch_host.device,
        "--peers",
        "eager",
        *files,
    )
    (result,) = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert (
        result["times"]["tvm_kernels"] > 0
        and result["times"]["eager"] > 0
        and not result["failures"]
    )
    assert "(eager)" in output and (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    tables = (tmp_path / "tables.md").read_text()
    assert "(eager)" in tables and "target" in output and "target" not in tables


@pytest.mark.measures
@pytest.mark.parametrize("format", [None, "int4"])
def test_bench_of_a_decode_step(gpu, module, nvrtc, format):
    module("torch")
    from tvm_kernels._bench import llama, measure

    case = llama._model_case("small", llama.Model(1024, 512, 2, format), 3, 0.5)
    result = measure.measure_case(case, "")
    assert not result.failures and result.errors["tvm_kernels"] < 0.02
    assert set(result.times) == {"tvm_kernels", "with cuBLAS", "ceiling"}


def test_bench_shows_absent_and_wrong_contenders(module):
    torch = module("torch")
    from tvm_kernels._bench import case, measure, report

    def absent(_):
        raise ImportError(name="other")

    contenders = {
        case.OURS: case.direct(lambda a: a.x * 1.01),
        "absent": absent,
        "wrong": case.direct(lambda a: -a.x),
    }
    fields = (
        lambda: case.Inputs(x=torch.ones(3)),
        lambda a: a.x,
        contenders,
        1,
        (case.Target("peers", 1),),
    )
    result = measure.measure_case(case.Case("group", "name", "cpu", *fields), "")
    assert not result.times and result.holds is False
    assert "| name      | failed      | absent | failed | **missed** |" in "\n".join(
        report.table([result])
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["bench", "("], 2, "no regular expression"),
        (["bench", "--json", "/no/such/folder/x"], 2, "not a file in an existing folder"),
        (["bench", "--sweep", "0"], 2, "not a count from 1"),
        (["bench", "--device", "cpu", "nothing"], 1, "no case matches"),
    ],
)
def test_bad_arguments(module, arguments, status, message):
    module("torch")
    assert message in command(*arguments, status=status)


def test_an_old_or_absent_driver_is_named(tmp_path):
    (tmp_path / "driver.c").write_text(
        "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
    )
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", tmp_path / "driver.c")
    script = (
        "import sys; sys.modules['torch'] = None; "
        "from tvm_kernels import _hardware; print(_hardware.gpus()[1])"
    )
    assert "driver is too old: it supports CUDA 11.4" in python(
        "-c", script, LD_LIBRARY_PATH=str(tmp_path)
    )
    expected = "the NVIDIA driver offers no GPU" if _hardware.gpus()[0] else "NVIDIA driver"
    assert expected in command("demo", "--device", "cuda", status=1, CUDA_VISIBLE_DEVICES="")


def test_a_missing_architecture_is_named(gpu):
    output = command(
        "demo", "--device", "cuda", status=1, CUDA_FORCE_PTX_JIT="1", CUDA_DISABLE_PTX_JIT="1"
    )
    assert (
        "this build has no code that cuda:0" in output
        and "TVM_KERNELS_CUDA_ARCHITECTURES=" in output
    )
