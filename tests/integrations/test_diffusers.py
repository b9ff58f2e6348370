import functools

import pytest

import tvm_kernels as tk


@pytest.fixture(params=["ltx", "wan", "wan_with_a_timestep_per_token", "flux"])
def case(request, build_diffusion):
    model, run, replaced = build_diffusion(request.param)
    return model, functools.partial(run, model), replaced


def test_float32_agrees_until_undone(torch, case, launches):
    model, run, replaced = case
    before = run()
    with tk.integrations.diffusers.patch(model) as patch:
        assert patch.replaced == replaced
        torch.testing.assert_close(run(), before, rtol=0, atol=2e-4)
    counts = dict(launches)
    assert {
        "timestep_embedding",
        "rms_norm",
        "norm_modulate",
        "gate_add_norm_modulate",
        "residual_gate_add",
    } == set(counts)
    assert torch.equal(run(), before) and launches == counts


def test_later_hooks_on_fused_norms_are_honoured(torch, case):
    model, run, _ = case
    with tk.integrations.diffusers.patch(model):
        for name, module in model.named_modules():
            if name.endswith("norm2"):
                module.forward = lambda x, forward=module.forward: forward(x) / 2
        patched = run()
    torch.testing.assert_close(patched, run(), rtol=0, atol=2e-4)


def test_a_patched_model_compiles(torch, case):
    model, run, _ = case
    before, graphs = run(), []
    tk.integrations.diffusers.patch(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend=lambda graph, _: (graphs.append(graph.code), graph)[1])
    torch.testing.assert_close(run(), before, rtol=0, atol=2e-4)
    assert "tvm_kernels.gate_add_norm_modulate" in graphs[0]


def test_bfloat16_rounds_as_the_eager_model_does(torch, case):
    model, run, _ = case
    exact = run()
    model.bfloat16()
    eager = run()
    # Its own timestep embedding is less exact than ours, which would hide what is tested here.
    for module in model.modules():
        if type(module).__name__ == "Timesteps":
            module.forward = functools.partial(module.forward)
    assert "timestep" not in tk.integrations.diffusers.patch(model).replaced
    assert (run() - eager).float().norm() < (eager - exact).norm() / 4


def test_a_pipeline_has_all_of_its_models_patched(torch, module, build, build_diffusion, launches):
    diffusers = module("diffusers")
    (first, run, replaced), (second, _, _) = build_diffusion("wan"), build_diffusion("wan")
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=build("T5").encoder,
        vae=None,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=first,
        transformer_2=second,
    )
    before = run(second)
    with tk.integrations.diffusers.patch(pipeline) as patch:
        assert patch.replaced == {kind: 2 * count for kind, count in replaced.items()}
        assert patch.skipped == {"FP32LayerNorm": 2, "T5LayerNorm": 5}
        torch.testing.assert_close(run(pipeline.transformer_2), before, rtol=0, atol=2e-4)
    assert launches.pop("timestep_embedding") == 1
    run(first), run(second)
    assert "timestep_embedding" not in launches


def test_a_block_with_other_norms_is_reported(torch, build_diffusion):
    model, _, _ = build_diffusion("ltx")
    model.transformer_blocks[0].norm1 = torch.nn.Identity()
    patch = tk.integrations.diffusers.patch(model)
    assert patch.replaced["block"] == patch.skipped["LTXVideoTransformerBlock"] == 1
    assert "norms are not the expected ones" in str(patch)


def test_caching_can_be_enabled_after_a_patch(torch, module, build_diffusion, launches):
    model, run, _ = build_diffusion("flux")
    before = run(model)
    tk.integrations.diffusers.patch(model)
    model.enable_cache(module("diffusers").FirstBlockCacheConfig(threshold=0.2))
    with model.cache_context("cond"):
        torch.testing.assert_close(run(model), before, rtol=0, atol=2e-4)
    assert launches["gate_add_norm_modulate"] == 4


def test_a_timestep_gets_its_gradient(torch, build_diffusion):
    model, run, _ = build_diffusion("wan")
    timestep = torch.tensor([10.0, 900.0], requires_grad=True)
    model.requires_grad_(False)
    with torch.enable_grad():
        before = torch.autograd.grad(run(model, timestep=timestep).sum(), timestep)
        tk.integrations.diffusers.patch(model)
        after = torch.autograd.grad(run(model, timestep=timestep).sum(), timestep)
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_that_starts_inside_a_block(torch, case, dtype):
    """From a hook, so that neither the block's inputs nor its parameters announce it."""
    model, run, _ = case
    model.to(getattr(torch, dtype)).requires_grad_(False)
    gain = torch.ones((), device=model.device, requires_grad=True)
    block = next(m for m in model.modules() if type(m).__name__.endswith("TransformerBlock"))
    attention = block.attn1 if hasattr(block, "attn1") else block.attn
    calls, kept = [], {}
    # Always the first result, so that the last bits of the fused steps ahead of it do not matter.
    attention.to_out[0].register_forward_hook(lambda *args: kept.setdefault(0, args[2]) * gain)
    block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    run()
    args, kwargs = calls[0]

    def differentiate():
        with torch.enable_grad():
            result = block(*args, **kwargs)
            result = result[1] if isinstance(result, tuple) else result
            return result, *torch.autograd.grad(result.float().square().mean(), gain)

    before = differentiate()
    # The norm of the text's keys needs no gradient, and its kernel would change last bits.
    for norm in block.modules():
        if type(norm) is torch.nn.RMSNorm:
            norm.forward = functools.partial(norm.forward)
    assert tk.integrations.diffusers.patch(block).replaced["block"] == 1
    result, gradient = differentiate()
    torch.testing.assert_close(result, before[0], rtol=0, atol=0)
    torch.testing.assert_close(gradient, before[1])
