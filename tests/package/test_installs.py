"""Each way to install, into a new environment outside the checkout. These builds leave CUDA and
optimisation out, for speed; the one under test has both."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata

import pytest
from programs import ROOT, run

from tvm_kernels._operator import OPERATORS

pytestmark = pytest.mark.install
CPU_ONLY = {"TVM_KERNELS_CUDA": "OFF", "CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O0"}


def install_and_demonstrate(requirement, folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv/bin/python")
    # The environment gets the tvm-ffi under test. On PYTHONPATH, it would pass for installed.
    pins = folder / "constraints.txt"
    pins.write_text(f"apache-tvm-ffi=={metadata.version('apache-tvm-ffi')}")
    run(*pip, "install", "--no-compile", "-c", pins, requirement, PYTHONPATH="", **CPU_ONLY)
    output = run(folder / "venv/bin/tvm-kernels", "demo", cwd=folder, PYTHONPATH="")
    assert output.count("  right  ") == len(OPERATORS)
    assert "this build of tvm_kernels has no CUDA back end. Reinstall" in output


def test_wheel_from_the_sdist(tmp_path, module):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, **CPU_ONLY)
    (wheel,) = tmp_path.glob("tvm_kernels-*-py3-none-*.whl")
    assert "tvm_kernels/py.typed" in zipfile.ZipFile(wheel).namelist()
    install_and_demonstrate(wheel, tmp_path)
    script = "import tvm_kernels; print(tvm_kernels.cmake_dir())"
    folder = run(tmp_path / "venv/bin/python", "-c", script, cwd=tmp_path).strip()
    run_c_example(tmp_path, f"-Dtvm_kernels_DIR={folder}")
    run_serving_example(tmp_path, module)


def test_git_url(tmp_path):
    if subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True).returncode:
        pytest.skip("this is not a git checkout")
    install_and_demonstrate(f"git+file://{ROOT}", tmp_path)


def test_plain_cmake_install(tmp_path):
    options = (
        "-DTVM_KERNELS_CUDA=OFF",
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_BUILD_TYPE=Debug",
        "-DCMAKE_CXX_FLAGS_DEBUG=",
    )
    run("cmake", "-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja", *options)
    run("cmake", "--build", tmp_path / "build")
    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "prefix")
    run_c_example(tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")


def run_c_example(folder, option):
    run("cmake", "-S", ROOT / "examples/c", "-B", folder / "example", "-G", "Ninja", option)
    run("cmake", "--build", folder / "example")
    assert run(folder / "example/rms_norm").startswith("0.8485 11.3137")


def run_serving_example(folder, module):
    transformers, tokenizers = module("transformers"), module("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(99)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    config = transformers.LlamaConfig(
        **{"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
        **{"num_attention_heads": 2, "initializer_range": 0.3, "eos_token_id": None},
    )
    module("torch").manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    greedy = model.generate(tokenizer("5 8 13", return_tensors="pt").input_ids, max_new_tokens=6)

    # PyTorch and transformers come from the tests' environment, after the wheel's.
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "frameworks.pth").write_text(sysconfig.get_path("purelib"))
    script = shutil.copy(ROOT / "examples/serve.py", folder)
    command = (folder / "venv/bin/python", script, "--model", "model", "--tokens", 6, "5 8 13")
    output = run(*command, cwd=folder, PYTHONPATH="", CUDA_VISIBLE_DEVICES="")
    assert f"> 5 8 13\n{tokenizer.decode(greedy[0, 3:])}\n" in output
