"""Small random configurations of the real classes, and a count of what runs."""

import collections
import re

import diffusion_models
import families
import pytest

from tvm_kernels._operator import OPERATORS


@pytest.fixture
def launches(monkeypatch):
    """How often each operator has run."""
    counts = collections.Counter()
    for name, op in OPERATORS.items():

        def counted(*args, name=name, function=op.function):
            counts[name] += 1
            function(*args)

        monkeypatch.setattr(op, "function", counted)
        monkeypatch.setattr(op, "runners", {})  # A shortcut keeps the function that it was given.
    return counts


@pytest.fixture
def torch(module):
    """On one thread: on busy cores, threads wait for each other longer than they compute."""
    torch = module("torch")
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield torch
    torch.set_num_threads(threads)


@pytest.fixture
def everywhere(module, monkeypatch):
    """Our kernels take every call that they can, even where PyTorch's are faster."""
    speed = module("tvm_kernels.integrations._speed")
    for name in ("wins_any_linear", "wins_experts", "wins_attention"):
        monkeypatch.setattr(speed, name, lambda *_: True)


@pytest.fixture
def build(module, torch, torch_host):
    transformers = module("transformers")

    def build(family, attention="eager", **changed):
        model = families.make(transformers, family, attention, **changed)
        for name, tensor in model.state_dict().items():
            if re.search("[nN]orm|ln_|bias|sinks", name) and "relative" not in name:
                tensor += torch.randn_like(tensor) / 4
        return model.to(torch_host.device).eval()

    return build


@pytest.fixture
def build_diffusion(module, torch, torch_host):
    """Gives a model, a function that runs it or a copy, and what a patch should replace."""

    def build(family):
        model, inputs, replaced = diffusion_models.MAKERS[family](module("diffusers"), torch)
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) / 4 * (parameter.ndim == 1 and "norm" in name)

        def place(x, dtype):
            if isinstance(x, (list, tuple)):
                return type(x)(place(part, dtype) for part in x)
            if not torch.is_tensor(x):
                return x
            return x.to(torch_host.device, dtype if x.is_floating_point() else x.dtype)

        def run(model, **changed):
            last = model.all_final_layer["2-1"].linear if "z_image" in family else model.proj_out
            given = {n: place(x, last.weight.dtype) for n, x in (inputs | changed).items()}
            return torch.cat([x.flatten() for part in model(**given).values() for x in part])

        return model.to(torch_host.device).eval(), run, replaced

    return build
