"""What holds for a patched model of either library."""

import copy
import gc
import pickle
import weakref

import pytest

import tvm_kernels as tk


@pytest.fixture
def make(request, torch, build, build_diffusion):
    """Gives a model, a function that runs it or a copy, and its library's `patch`."""

    def run_text(model):
        tokens = torch.arange(1, 13, device=model.lm_head.weight.device).view(2, 6)
        inputs = {"decoder_input_ids": tokens} if request.param == "T5" else {}
        return model(tokens, **inputs, use_cache=False).logits

    def make():
        if request.param in ("ltx", "wan", "flux"):
            return *build_diffusion(request.param)[:2], tk.integrations.diffusers.patch
        return build(request.param), run_text, tk.integrations.transformers.patch

    return make


both_libraries = pytest.mark.parametrize("make", ["Llama", "flux"], indirect=True)
every_family = pytest.mark.parametrize(
    "make", ["Qwen3", "Gemma2", "T5", "ltx", "wan", "flux"], indirect=True
)


def assert_close(torch, ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@both_libraries
def test_a_replica_runs_with_its_own_weights(torch, module, make, launches, monkeypatch):
    model, run, patch = make()
    replicating = module("torch.nn.parallel.replicate")
    # The broadcast needs two GPUs. In its place, the replica gets weights that can be told apart.
    monkeypatch.setattr(
        replicating,
        "_broadcast_coalesced_reshape",
        lambda tensors, *_, **__: [[x / 2 if x.is_floating_point() else x for x in tensors]],
    )
    expected = run(replicating.replicate(model, [0])[0])
    patch(model)
    assert_close(torch, run(replicating.replicate(model, [0])[0]), expected)
    assert launches["rms_norm"] + launches["rope"] > 0


@both_libraries
def test_del_frees_the_weights_at_once(make):
    model, run, patch = make()
    changes = patch(model)
    run(model)
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    changes.undo()


@both_libraries
def test_copies_and_saved_models(torch, make, launches, tmp_path):
    model, run, patch = make()
    before, host = run(model), type(model)
    with patch(model):
        twins = [copy.copy(model), copy.deepcopy(model)]
        for twin in twins:
            launches.clear()
            assert_close(torch, run(twin), before)
            assert launches["rms_norm"] + launches["rope"] > 0
        pickled = pickle.dumps(model)
        model.save_pretrained(tmp_path)
    launches.clear()
    assert b"tvm_kernels" not in pickled
    for twin in (*twins, pickle.loads(pickled), host.from_pretrained(tmp_path).to(model.device)):
        assert_close(torch, run(twin), before)
    assert not launches


@both_libraries
def test_a_global_hook_sees_every_module(torch, make):
    model, run, patch = make()

    def called():
        modules = []
        hook = torch.nn.modules.module.register_module_forward_hook
        with hook(lambda module, *_: modules.append(module)):
            run(model)
        return [name for name, module in model.named_modules() if module in modules]

    before = called()
    patch(model)
    assert called() == before


@both_libraries
def test_a_wrapper_may_outlast_the_patch(torch, make, launches):
    """Offloading wraps each forward, and when it is removed, assigns the old one back."""
    model, run, patch = make()
    before = run(model)
    with patch(model) as first:
        forwards = {module: module.forward for module in model.modules()}
        for module, forward in forwards.items():
            module.forward = lambda *args, forward=forward, **kwargs: forward(*args, **kwargs)
    assert torch.equal(run(model), before) and not launches
    for module, forward in forwards.items():
        module.forward = forward
    assert patch(model).replaced == first.replaced
    assert_close(torch, run(model), before)
    assert launches["rms_norm"] + launches["rope"] > 0


@every_family
def test_training_runs_pytorchs_own_code(torch, make):
    model, run, patch = make()

    @torch.enable_grad()
    def gradients():
        return torch.autograd.grad(run(model).square().mean(), [*model.parameters()])

    before = gradients()
    patch(model)
    torch.testing.assert_close(gradients(), before)


@every_family
def test_any_one_layer_of_a_frozen_model_can_be_trained(torch, make, launches):
    """As by a LoRA: the gradient starts in the middle, and what comes before it stays fused."""
    model, run, patch = make()
    layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    weights = [p for name, p in layers[0].named_parameters() if not name.endswith("bias")]
    model.requires_grad_(False)

    @torch.enable_grad()
    def gradient(weight):
        weight.requires_grad_(True)
        (result,) = torch.autograd.grad(run(model).square().mean(), weight)
        weight.requires_grad_(False)
        return result

    before = [gradient(weight) for weight in weights]
    patch(model)
    assert_close(torch, [gradient(weight) for weight in weights], before)
    assert launches["rms_norm"] + launches["rope"] > 0


@both_libraries
def test_a_frozen_model_needs_no_no_grad(torch, make, launches):
    model, run, patch = make()
    patch(model.requires_grad_(False))
    run(model)
    expected = dict(launches)
    launches.clear()
    with torch.enable_grad():
        run(model)
    assert launches == expected != {}


def test_a_patched_module_can_be_traced_symbolically(torch, build):
    layer = build("Llama").model.layers[0]
    model = torch.nn.Sequential(layer.input_layernorm, layer.mlp)
    x = torch.randn(2, 64, device=layer.mlp.up_proj.weight.device)
    before = model(x)
    tk.integrations.transformers.patch(model)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), before)


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_nothing_to_patch(torch, module, library):
    module(library)
    patch = getattr(tk.integrations, library).patch
    with pytest.warns(UserWarning, match="nothing in Linear was replaced"):
        assert str(patch(torch.nn.Linear(1, 1))) == "replaced  nothing     0"
    with pytest.raises(TypeError, match=r"model is of type str, expected a torch\.nn\.Module"):
        patch("a model's name")
