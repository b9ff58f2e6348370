import collections
import copy
import dataclasses
import functools
import itertools
import re

import diffusion_models
import pytest

import tvm_kernels as tk

FAMILIES = [maker.__name__ for maker in diffusion_models.FAMILIES]

#: By a part of its name, the operators that launch each CUDA kernel.
KERNELS = {
    "PrefillParams": "attention",
    "RopeParams": "rope",
    "NormParams": "rms_norm layer_norm norm_modulate gate_add_norm_modulate",
    "GateParams": "residual_gate_add",
    "ActivationParams": "gated_activation",
    "TimestepParams": "timestep_embedding",
}

every_variant = pytest.mark.parametrize("case", diffusion_models.MAKERS, indirect=True)
every_family = pytest.mark.parametrize("case", FAMILIES, indirect=True)
on_cuda = pytest.mark.parametrize(
    "torch_host", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(params=["ltx", "wan", "wan_with_a_timestep_per_token", "flux"])
def case(request, build_diffusion):
    model, run, replaced = build_diffusion(request.param)
    return model, functools.partial(run, model), replaced


@pytest.fixture
def half(torch, torch_host):
    """The 16-bit dtype in which the patch takes attention on this device."""
    if torch_host.device == "cpu":
        return torch.float16
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the patch takes attention only on Hopper")
    return torch.bfloat16


@pytest.fixture
def same_sums(torch, monkeypatch):
    """Keeps a model's own timestep embedding, which is less exact than ours, its GELU, and its
    attention, which sums in another order. Their last bits would hide those of the other steps."""
    from tvm_kernels.integrations import _speed

    def keep(model):
        monkeypatch.setattr(_speed, "wins_attention", lambda q: False)
        monkeypatch.setattr(_speed, "wins_gelu_epilogue", lambda x: False)
        for module in model.modules():
            if type(module).__name__ == "Timesteps":
                module.forward = functools.partial(module.forward)

    return keep


def assert_close(torch, ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


def blocks_of(model):
    names = "TransformerBlock", "CogVideoXBlock"
    return [module for module in model.modules() if type(module).__name__.endswith(names)]


@every_variant
def test_float32_agrees_until_undone(request, torch, case, launches):
    model, run, replaced = case
    before, processors = run(), [getattr(m, "processor", None) for m in model.modules()]
    with tk.integrations.diffusers.patch(model) as patch:
        assert patch.replaced == replaced
        assert_close(torch, run(), before)
    counts, name = dict(launches), request.node.callspec.params["case"]
    assert {"norm_modulate", "residual_gate_add"} <= set(counts)
    assert ("timestep_embedding" in counts) == ("timestep" in replaced)
    assert ("gate_add_norm_modulate" in counts) == ("cogvideox" not in name)
    assert ("rope" in counts) == ("sd3" not in name and name != "cogvideox_without_rope")
    assert ("attention" in counts) == before.is_cpu
    assert torch.equal(run(), before) and launches == counts
    assert [getattr(m, "processor", None) for m in model.modules()] == processors


@pytest.mark.measures
@every_variant
def test_16_bits_are_as_exact_on_our_attention(request, torch, case, half, launches):
    model, run, _ = case
    exact = run()
    model.to(half)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        eager = run()
    sdpa = "aten::scaled_dot_product_attention"
    calls = sum(event.name == sdpa for event in profile.events())
    patch = tk.integrations.diffusers.patch(model)
    with torch.profiler.profile() as profile:
        patched = run()
    assert (patched - exact).norm() < 1.25 * (eager - exact).norm()
    names = [event.name for event in profile.events()]
    has_a_mask_per_query = "perturbed" in request.node.callspec.params["case"]
    left = patch.skipped.get("Attention", 0) + (has_a_mask_per_query and patched.is_cuda)
    assert names.count(sdpa) == left
    assert launches["attention"] == calls - names.count(sdpa) > 0
    if patched.is_cuda:
        kernels = [name for name in names if "tvm_kernels::" in name]
        assert sum("hopper_kernel" in name for name in kernels) == launches["attention"]
        for part, operators in KERNELS.items():
            expected = sum(launches[operator] for operator in operators.split())
            assert sum(part in name for name in kernels) == expected, (part, kernels)
        assert len(kernels) == launches.total()


@on_cuda
@pytest.mark.parametrize("case", ["flux", "cogvideox", "ltx", "qwen_image"], indirect=True)
def test_float16_is_as_exact(torch, case, half, launches):
    model, run, _ = case
    exact = run()
    model.half()
    eager = run()
    tk.integrations.diffusers.patch(model)
    assert (run() - exact).norm() < 1.25 * (eager - exact).norm() and launches["attention"] > 0


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("shape", [(2, 29), (29, 29), (2, 1, 1, 29), (2, 1, 29, 29), (2, 29, 29)])
def test_a_caller_may_give_a_mask(torch, build_diffusion, half, launches, monkeypatch, shape, kind):
    """As for regional prompts. With three axes, the first is that of the heads."""
    monkeypatch.setattr("tvm_kernels.integrations._speed.suits_cudnn", lambda *_: False)
    model, run, _ = build_diffusion("flux")
    mask = torch.rand(shape, device=model.device) < 0.5

    def masked():
        given = mask if kind == "bool" else (-9 * mask).to(model.dtype)
        return run(model, joint_attention_kwargs={"attention_mask": given})

    exact = masked()
    model.to(half)
    eager = masked()
    tk.integrations.diffusers.patch(model)
    assert (masked() - exact).norm() < 1.25 * (eager - exact).norm()
    assert launches["attention"] == 4
    assert (run(model) - exact).norm() > 2 * (eager - exact).norm()


@on_cuda
@pytest.mark.parametrize("keys, ours", [(1023, 4), (1024, 2)])
def test_few_queries_on_many_keys_are_left_to_pytorch(
    torch, build_diffusion, half, launches, keys, ours
):
    model, run, _ = build_diffusion("wan")
    tk.integrations.diffusers.patch(model.to(half))
    run(model, encoder_hidden_states=torch.randn(2, keys, 16))
    assert launches["attention"] == ours


@every_family
def test_a_block_takes_any_view(torch, case, launches):
    """Pipelines expand one sample for guidance, and patch embeddings come channels first."""
    model, run, _ = case

    def viewed(x):
        if not torch.is_tensor(x) or not x.is_floating_point() or x.ndim < 2:
            return x
        return x.mT.contiguous().mT[:1].expand_as(x)

    def hook(_, args, kwargs):
        return tuple(map(viewed, args)), {name: viewed(x) for name, x in kwargs.items()}

    for block in blocks_of(model):
        block.register_forward_pre_hook(hook, with_kwargs=True)
    before = run()
    tk.integrations.diffusers.patch(model)
    assert_close(torch, run(), before)
    assert launches["norm_modulate"] > 0


def test_a_stream_that_comes_channels_first_leaves_in_rows(build_diffusion):
    model, run, _ = build_diffusion("hunyuan_video")
    strides = []
    model.transformer_blocks[0].register_forward_hook(
        lambda _, args, result: strides.append((args[0].stride(-1), result[0].stride(-1)))
    )
    tk.integrations.diffusers.patch(model)
    run(model)
    assert strides == [(12, 1)]


@pytest.mark.parametrize("case", ["sd3_with_dual_attention", "cogvideox"], indirect=True)
def test_a_hook_on_a_qk_norm_sees_heads_first(torch, case):
    model, run, _ = case
    norm, seen = next(m.norm_q for m in model.modules() if hasattr(m, "norm_q")), []
    norm.register_forward_hook(lambda *args: seen.append(args[2].clone()))
    run()
    tk.integrations.diffusers.patch(model)
    run()
    assert_close(torch, seen[1], seen[0])


@on_cuda
@pytest.mark.parametrize("case", ["flux", "hunyuan_video", "wan"], indirect=True)
def test_gelu_joins_its_product_unless_that_is_watched(torch, case, half, monkeypatch):
    peft, (model, run, _) = pytest.importorskip("peft"), case
    layers, calls, gelu = r".*(net\.0\.proj|proj_mlp)", [], torch.nn.functional.gelu

    def count():
        calls.clear()
        run()
        return len(calls)

    monkeypatch.setattr(
        torch.nn.functional, "gelu", lambda *a, **k: calls.append(0) or gelu(*a, **k)
    )
    model.to(half)
    before = count()
    tk.integrations.diffusers.patch(model)
    inputs = [m for n, m in model.named_modules() if re.fullmatch(layers, n) and "refiner" not in n]
    assert count() == before - len(inputs) < before
    with inputs[-1].register_forward_hook(lambda *_: None):
        assert count() == before - len(inputs) + 1
    with monkeypatch.context() as without:
        without.setattr("tvm_kernels.integrations._glue.addmm_activation", None)
        assert count() == before
    model.add_adapter(peft.LoraConfig(target_modules=layers))
    assert count() == before


@every_family
def test_later_hooks_on_fused_norms_are_honoured(torch, case):
    model, run, _ = case
    with tk.integrations.diffusers.patch(model):
        for name, module in model.named_modules():
            if (
                name.endswith(("norm2", "ffn_norm1", "norm2.norm", "norm_q"))
                and not module._modules
            ):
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


@every_family
def test_patched_blocks_compile(torch, case, half):
    model, run, _ = case
    tk.integrations.diffusers.patch(model.to(half))
    before, graphs = run(), []
    torch.compiler.reset()
    kinds = {type(block): block for block in reversed(blocks_of(model))}
    for block in kinds.values():
        block.compile(
            fullgraph=True, backend=lambda graph, _: (graphs.append(graph.code), graph)[1]
        )
    assert torch.equal(run(), before)
    assert sum("tvm_kernels.attention" in graph for graph in graphs) == len(kinds)


@on_cuda
@pytest.mark.parametrize("case", ["wan"], indirect=True)
def test_inductor_compiles_patched_blocks(torch, case, half, launches):
    model, run, _ = case
    exact = run()
    tk.integrations.diffusers.patch(model.to(half))
    before, expected = run(), launches["attention"]
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True)
    assert (run() - exact).norm() < 1.25 * (before - exact).norm()
    assert launches["attention"] == 2 * expected > 0


def test_patched_blocks_share_their_compiled_code(torch, build_diffusion):
    model, run, _ = build_diffusion("wan")
    graphs = []
    tk.integrations.diffusers.patch(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=lambda g, _: (graphs.append(g), g)[1])
    run(model)
    assert len(graphs) == 1


def assert_rounds_alike(torch, model, run):
    """Compares the input of each linear layer, patched and not. A step that rounds in another way
    changes a fifth of one or more. Each layer gives its first result again, so that the rare last
    bit that depends on the order of a sum does not spread."""
    inputs, results = collections.defaultdict(list), {}

    def hook(name, _, args, result):
        inputs[name].append(args[0])
        return results.setdefault((name, next(calls[name])), result)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(functools.partial(hook, name))
    calls = collections.defaultdict(itertools.count)
    run()
    assert "timestep" not in tk.integrations.diffusers.patch(model).replaced
    calls.clear()
    run()
    for name, seen in inputs.items():
        eager, patched = torch.cat([x.flatten() for x in seen]).view(2, -1)
        assert (eager != patched).float().mean() < 0.08, name


@every_variant
def test_bfloat16_rounds_as_the_eager_model_does(torch, case, same_sums):
    model, run, _ = case
    same_sums(model.bfloat16())
    assert_rounds_alike(torch, model, run)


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
        assert patch.skipped == {"FP32LayerNorm": 2, "T5LayerNorm": 5, "T5Attention": 2}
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


def test_another_class_of_a_known_name_is_reported(torch, module):
    norm = module("diffusers.pipelines.kolors.text_encoder").RMSNorm(8)
    with pytest.warns(UserWarning, match="RMSNorm +1  not a class that this patch knows"):
        tk.integrations.diffusers.patch(norm)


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
def test_a_gradient_that_starts_inside_a_block(torch, case, dtype, same_sums):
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
    same_sums(block)
    assert tk.integrations.diffusers.patch(block).replaced["block"] == 1
    result, gradient = differentiate()
    torch.testing.assert_close(result, before[0], rtol=0, atol=0)
    torch.testing.assert_close(gradient, before[1])


@every_variant
def test_a_gradient_that_starts_at_the_keys(torch, case, launches):
    """As with a LoRA in a frozen model: the queries are fused, and the keys cannot be."""
    model, run, _ = case
    model.requires_grad_(False)
    block = blocks_of(model)[0]
    weight = next(p for name, p in block.named_parameters() if name.endswith("to_k.weight"))
    weight.requires_grad_(True)

    @torch.enable_grad()
    def gradient():
        return torch.autograd.grad(run().square().sum(), weight)[0]

    before = gradient()
    tk.integrations.diffusers.patch(model)
    assert (gradient() - before).norm() < 1e-4 * before.norm()
    assert launches["norm_modulate"] > 0


@every_family
def test_autocast_keeps_its_dtypes(torch, torch_host, case, same_sums, launches):
    model, run, _ = case
    same_sums(model)
    with torch.autocast(torch_host.device, torch.bfloat16):
        before = run()
        tk.integrations.diffusers.patch(model)
        assert torch.equal(run(), before) and not launches


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_qk_norms_may_stay_in_float32(torch, case, same_sums, launches):
    model, run, replaced = case
    for module in model.bfloat16().modules():
        if type(module) is torch.nn.RMSNorm:
            module.float().weight.mul_(1.001)
    same_sums(model)
    assert_rounds_alike(torch, model, run)
    assert launches["rope"] + launches["rms_norm"] == replaced["qk_norm"]


@pytest.mark.parametrize("case", ["flux", "flux2", "wan_from_a_picture"], indirect=True)
def test_projections_may_be_fused(torch, case, launches):
    model, run, _ = case
    tk.integrations.diffusers.patch(model)
    before, counts = run(), dict(launches)
    model.fuse_qkv_projections()
    for name, parameter in model.named_parameters():
        if ".to_k." in name or ".add_v_proj." in name:
            parameter.fill_(torch.nan)
    launches.clear()
    assert_close(torch, run(), before)
    assert launches == counts


@pytest.mark.parametrize("case", ["sd3", "cogvideox"], indirect=True)
def test_a_processor_that_is_set_later_stays(torch, case):
    model, run, _ = case
    before = run()
    with tk.integrations.diffusers.patch(model):
        model.fuse_qkv_projections()
        assert_close(torch, run(), before)
    assert all(type(p).__name__.startswith("Fused") for p in model.attn_processors.values())
    patch = tk.integrations.diffusers.patch(model)
    assert patch.skipped["Attention"] == 2 and "its processor is Fused" in str(patch)


def test_a_second_patch_changes_nothing(build_diffusion):
    model, _, _ = build_diffusion("ltx2")
    tk.integrations.diffusers.patch(model)
    with pytest.warns(UserWarning, match=r"LTX2Attention +6  already patched"):
        tk.integrations.diffusers.patch(model)


@pytest.mark.parametrize("how", ["before", "after", "in a context"])
def test_a_chosen_backend_is_kept(torch, module, build_diffusion, half, launches, how):
    dispatch = module("diffusers.models.attention_dispatch")
    model, run, _ = build_diffusion("wan")
    math = dispatch.AttentionBackendName("_native_math")
    model.to(half)

    def choose():
        for block in model.blocks:
            for attention in (block.attn1, block.attn2):
                attention.set_attention_backend(math.value)

    if how == "before":
        choose()
    with tk.integrations.diffusers.patch(model) as patch:
        assert patch.skipped.get("WanAttention") == (4 if how == "before" else None)
        if how == "in a context":
            with dispatch.attention_backend(math):
                run(model)
        else:
            choose()
            run(model)
    assert launches["rms_norm"] == 8 and not launches["attention"]
    chosen = {processor._attention_backend for processor in model.attn_processors.values()}
    assert chosen == {None if how == "in a context" else math}


def test_context_parallelism_keeps_its_attention(torch, module, build_diffusion, monkeypatch):
    """With PyTorch's attention in place of the exchange between processes."""
    dispatch = module("diffusers.models.attention_dispatch")
    model, run, _ = build_diffusion("flux")
    before, configs = run(model), []

    def exchange(q, k, v, *_, _parallel_config, **__):
        configs.append(_parallel_config)
        return dispatch.dispatch_attention_fn(q, k, v)

    monkeypatch.setattr(dispatch, "_templated_context_parallel_attention", exchange)
    with tk.integrations.diffusers.patch(model):
        for processor in model.attn_processors.values():
            processor._parallel_config = "ring"
        assert_close(torch, run(model), before)
    assert configs == ["ring"] * 4
    assert "it runs with context parallelism" in str(tk.integrations.diffusers.patch(model))


def test_replacements_by_other_code_are_kept(torch, module, build_diffusion, half, monkeypatch):
    flux = module("diffusers.models.transformers.transformer_flux")
    model, run, _ = build_diffusion("flux")
    calls = []

    def attention(query, key, value, **options):
        calls.append(options)
        return value

    with tk.integrations.diffusers.patch(model.to(half)):
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
        run(model)
    assert len(calls) == 4
    monkeypatch.setattr(flux, "apply_rotary_emb", lambda x, *_, **__: x)
    assert "other code has replaced apply_rotary_emb" in str(tk.integrations.diffusers.patch(model))


@pytest.mark.parametrize("skipped", ["skip_attention", "skip_attention_scores"])
def test_layers_can_be_skipped_after_a_patch(torch, module, build_diffusion, half, skipped):
    hooks = module("diffusers.hooks")
    model, run, _ = build_diffusion("z_image")
    whole = run(model.to(half))
    with tk.integrations.diffusers.patch(model):
        options = {"skip_attention": False, "skip_ff": False, skipped: True}
        hooks.apply_layer_skip(model, hooks.LayerSkipConfig([0], "layers", **options))
        patched = run(model)
    assert (patched - run(model)).norm() < (patched - whole).norm() / 8


def test_an_ip_adapter_can_be_loaded_after_a_patch(torch, build_diffusion, launches):
    model, run, _ = build_diffusion("flux")
    shapes = {"proj.weight": (64, 8), "proj.bias": 64, "norm.weight": 16, "norm.bias": 16}
    layers = {
        f"{i}.to_{name}_ip.{part}": shape
        for i in range(2)
        for name in "kv"
        for part, shape in (("weight", (128, 16)), ("bias", 128))
    }
    weights = {
        name: {key: torch.randn(shape) / 4 for key, shape in part.items()}
        for name, part in (("image_proj", shapes), ("ip_adapter", layers))
    }
    plain, picture = run(model), torch.randn(2, 1, 8, device=model.device)

    def adapted():
        return run(model, joint_attention_kwargs={"ip_adapter_image_embeds": [picture]})

    with tk.integrations.diffusers.patch(model):
        model._load_ip_adapter_weights(weights, low_cpu_mem_usage=False)
        model.to(picture.device)
        patched = adapted()
    assert_close(torch, patched, adapted())
    assert (patched - plain).abs().max() > 0.01 and launches["gate_add_norm_modulate"] == 4
    patch = tk.integrations.diffusers.patch(model)
    assert patch.replaced["attention"] == patch.skipped["FluxAttention"] == 2
    assert_close(torch, adapted(), patched)


def test_a_hook_may_give_an_update_that_only_broadcasts(torch, build_diffusion):
    model, run, _ = build_diffusion("wan")
    for layer in (model.blocks[0].attn1, model.blocks[1].ffn):
        layer.register_forward_hook(lambda *args: args[2].mean(1, keepdim=True))
    before = run(model)
    tk.integrations.diffusers.patch(model)
    assert_close(torch, run(model), before)


@every_family
def test_a_lora_can_be_added_after_a_patch(torch, case, launches):
    peft, (model, run, _) = pytest.importorskip("peft"), case
    plain, layers = run(), ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "w1"]
    with tk.integrations.diffusers.patch(model):
        model.add_adapter(peft.LoraConfig(target_modules=layers, init_lora_weights=False))
        patched = run()
    assert_close(torch, patched, run())
    assert (patched - plain).abs().max() > 0.01 and launches["norm_modulate"] > 0


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("case", ["flux", "ltx2", "z_image"], indirect=True)
def test_offloading_can_be_enabled_after_a_patch(torch, case, launches, level):
    pytest.importorskip("accelerate")
    model, run, _ = case
    before = run()
    tk.integrations.diffusers.patch(model)
    model.enable_group_offload(model.device, offload_type=level, num_blocks_per_group=1)
    assert_close(torch, run(), before)
    assert launches["rope"] > 0


@on_cuda
@pytest.mark.parametrize("how", ["model", "sequential", "streamed"])
@pytest.mark.parametrize("family", ["flux", "wan", "ltx"])
def test_offloaded_weights_reach_the_gpu(torch, build_diffusion, half, launches, family, how):
    accelerate = pytest.importorskip("accelerate")
    model, run, _ = build_diffusion(family)
    exact, device = run(model), torch.device("cuda")
    eager = run(model.to(half))
    tk.integrations.diffusers.patch(model.cpu())
    if how == "model":
        accelerate.cpu_offload_with_hook(model, device)
    elif how == "sequential":
        accelerate.cpu_offload(model, device)
    else:
        model.enable_group_offload(device, offload_type="leaf_level", use_stream=True)
    for _ in range(2):  # The first pass finds the order in which to fetch.
        assert (run(model) - exact).norm() < 1.25 * (eager - exact).norm()
    assert launches["attention"] > 0 and launches["rope"] > 0


def test_16_bit_copies_and_saved_models(torch, case, half, launches, tmp_path):
    model, run, _ = case
    model, run = model.to(half), run.func
    eager = run(model)
    tk.integrations.diffusers.patch(model)
    patched, count = run(model), launches["attention"]
    assert torch.equal(run(copy.deepcopy(model)), patched)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(model.device)
    assert torch.equal(run(torch.nn.Module.to(loaded, half)), eager)
    assert launches["attention"] == 2 * count > 0


def test_weights_may_be_stored_in_float8(torch, case, launches):
    model, run, _ = case
    with tk.integrations.diffusers.patch(model):
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        patched = run()
    assert_close(torch, patched, run())
    assert launches["rope"] > 0


def test_the_bench_runs_a_patched_wan_block(torch, torch_host, module, launches):
    module("diffusers")
    from tvm_kernels._bench import case, diffusion_blocks

    inputs = diffusion_models.wan(module("diffusers"), torch)[1]
    small = dataclasses.replace(
        diffusion_blocks.MODELS[0],
        config=diffusion_models.BLOCKS
        | {"in_channels": 4, "text_dim": 16, "ffn_dim": 48, "num_layers": 1},
        inputs=lambda: {name: x.to(torch_host.device).bfloat16() for name, x in inputs.items()},
    )
    block = diffusion_blocks.case(torch_host.device, small)
    made = block.make()
    (expected,) = block.contenders["eager"](made)()
    assert not launches
    (result,) = block.contenders[case.OURS](made)()
    error = result.float() - expected
    assert error.norm() < block.tolerance * expected.norm() and launches["rope"] == 2
