import contextlib
import copy
import functools
import pickle

import pytest
from families import assert_alike, generate
from harness import assert_traces_without_sys_modules

import tvm_kernels as tk

DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2")

# Gemma 2 has no "sdpa".
every_decoder = pytest.mark.parametrize(
    ("family", "attention"), [(f, a) for f in DECODERS for a in ("eager", "sdpa")][:-1]
)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@every_decoder
@pytest.mark.usefixtures("everywhere")
def test_decoders_generate_as_before(torch, build, launches, family, attention, padding):
    model = build(family, attention)
    before, patch = generate(torch, model, padding), tk.integrations.transformers.patch(model)
    norms = 9 if family in ("Qwen3", "Gemma2") else 5
    assert patch.replaced == {
        "norm": norms,
        "rope": 2,
        "activation": 2,
        "attention": 2,
        "linear": 15,
    }
    assert_alike(torch, generate(torch, model, padding), before)
    added = 16 * (family != "Gemma2")
    assert launches.pop("add_rms_norm", 0) == added
    assert launches == {
        "rms_norm": 8 * norms - 28 * (family == "Qwen3") - added,
        "linear": 88,
        "gated_linear": 16,
        "rope": 4,
        "attention": 2,
        "rope_append_kv": 14,
        "decode_attention": 14,
    }


def test_t5_generates_as_before(torch, build, launches):
    model = build("T5")
    before = generate(torch, model, "right")
    replaced = tk.integrations.transformers.patch(model).replaced
    assert replaced == {"norm": 12, "activation": 4, "linear": 37}
    assert_alike(torch, generate(torch, model, "right"), before)
    assert set(launches) == {"rms_norm", "gated_activation"}


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static", "disable_compile": True},
        {"num_beams": 2},
        {"output_attentions": True},
    ],
)
def test_other_ways_to_generate(torch, build, options):
    model = build("Llama")
    before = generate(torch, model, "left", **options)
    tk.integrations.transformers.patch(model)
    after = generate(torch, model, "left", **options)
    assert_alike(torch, after, before)
    torch.testing.assert_close(after.attentions, before.attentions)


@every_decoder
def test_a_static_cache(torch, build, launches, family, attention):
    model, options = build(family, attention), {"cache_implementation": "static"}
    before = generate(torch, model, "left", **options, disable_compile=True)
    with tk.integrations.transformers.patch(model):
        assert_alike(torch, generate(torch, model, "left", **options, disable_compile=True), before)
    # transformers makes the float masks for a window outside the stack, where they get no mark.
    if attention == "sdpa" or family not in ("Mistral", "Gemma2"):
        assert launches["decode_attention"] == 14
    assert family == "Gemma2" or launches["rope_append_kv"] == 14 * (family != "Mistral")


def test_a_full_static_cache_is_an_error(torch, module, build):
    """And the next sequence's keys, which follow in memory, stay. CUDA would assert."""
    model = build("Llama", "sdpa").cpu()
    tk.integrations.transformers.patch(model)
    cache, tokens = module("transformers").StaticCache(model.config, 4), torch.ones(2, 4).long()
    model(tokens, None, None, cache)
    before = cache.layers[0].keys.clone()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        model(tokens[:, :1], None, None, cache)
    assert torch.equal(cache.layers[0].keys, before)


@every_decoder
def test_a_base_model(torch, build, launches, family, attention):
    model = build(family, attention).model
    token = torch.tensor([[5], [7]], device=model.device)
    before = model(token).last_hidden_state
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(model(token).last_hidden_state, before, rtol=0, atol=2e-4)
    assert launches["decode_attention"] == 2


def test_a_mask_with_a_bias_is_honoured(torch, build, launches):
    model = build("Llama")
    tokens = torch.arange(12, device=model.device).view(2, 6)
    bias = torch.randn(2, 1, 1, 6, device=model.device)

    def step():
        cache = model(tokens[:, :5]).past_key_values
        return model(tokens[:, 5:], bias, None, cache).logits

    before = step()
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(step(), before, rtol=0, atol=2e-4)
    assert "decode_attention" not in launches


def test_only_this_instance_changes_until_undone(torch, build, launches):
    model = build("Qwen3", "sdpa")
    config, state, twin = model.config, copy.deepcopy(model.state_dict()), type(model)(model.config)
    with tk.integrations.transformers.patch(model):
        with pytest.warns(UserWarning, match="already patched"):
            assert tk.integrations.transformers.patch(model).replaced == {}
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        generate(torch, twin.eval(), "left")
    generate(torch, model, "left")
    assert not launches and model.config is config
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in twin.modules()]
    assert [type(m) for m in model.modules()] == [type(m) for m in twin.modules()]


@pytest.mark.parametrize("part", ["", "model"])
def test_changes_to_the_configuration_are_kept(torch, build, part, tmp_path):
    model = build("Llama").get_submodule(part)
    with tk.integrations.transformers.patch(model):
        assert isinstance(model.config, type(model).config_class)
        model.resize_token_embeddings(120, mean_resizing=False)
        model.config.output_attentions = True
        model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    assert loaded.config.vocab_size == model.config.vocab_size == 120
    assert loaded.config.output_attentions and model.config.output_attentions


def test_the_base_of_a_patched_model_can_be_saved(torch, build, tmp_path):
    model = build("Llama")
    tk.integrations.transformers.patch(model)
    base, tokens = model.model, torch.arange(6, device=model.device)[None]
    base.save_pretrained(tmp_path)
    loaded = type(base).from_pretrained(tmp_path, attn_implementation="eager")
    torch.testing.assert_close(
        loaded.to(model.device)(tokens)[0], base(tokens)[0], rtol=0, atol=2e-4
    )
    assert model.config._attn_implementation == "eager"


def test_a_class_that_changed_since_an_earlier_patch(torch, build, monkeypatch):
    tk.integrations.transformers.patch(build("Llama"))
    model = build("Llama")
    attention = type(model.model.layers[0].self_attn)
    original = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *a, **k: (original(*a, **k)[0] / 2, None))
    before = generate(torch, model, "left")
    tk.integrations.transformers.patch(model)
    assert_alike(torch, generate(torch, model, "left"), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_work_and_can_be_patched(torch, build, launches, duplicate):
    model = build("Llama", "sdpa")
    before = generate(torch, model, "left")
    with tk.integrations.transformers.patch(model) as patch:
        assert b"tvm_kernels" not in pickle.dumps(model)
        twin = duplicate(model)
        assert_alike(torch, generate(torch, twin, "left"), before)
    launches.clear()
    assert_alike(torch, generate(torch, twin, "left"), before)
    assert not launches
    assert tk.integrations.transformers.patch(twin).replaced == patch.replaced
    assert_alike(torch, generate(torch, twin, "left"), before)
    assert launches["decode_attention"] == 14


def test_a_later_hook_or_swap_of_the_activation_is_honoured(torch, build):
    model = build("Llama")
    with tk.integrations.transformers.patch(model):
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *args: args[2] / 2)
        model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
        patched = generate(torch, model, "left")
    assert_alike(torch, patched, generate(torch, model, "left"))


@pytest.mark.parametrize("change", ["hook", "swap", "class", "dtype"])
def test_a_later_change_to_a_norm_after_a_sum_is_honoured(torch, build, monkeypatch, change):
    model = build("Llama", "sdpa")
    layer = model.model.layers[0]
    norm, kind = layer.post_attention_layernorm, type(layer.post_attention_layernorm)
    with tk.integrations.transformers.patch(model):
        if change == "hook":
            norm.register_forward_hook(lambda *args: args[2] / 2)
        elif change == "swap":
            layer.post_attention_layernorm = torch.nn.Identity()
        elif change == "class":
            monkeypatch.setattr(kind, "forward", lambda _, x: x.tanh())
        else:
            norm.half()
        patched = generate(torch, model, "left")
    assert_alike(torch, patched, generate(torch, model, "left"))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("Qwen3", kind) for kind in ("norm.weight", "proj.weight", "proj.bias")),
        *(("GptOss", kind) for kind in ("proj_bias", "router.bias", "proj")),
    ],
)
def test_parameters_may_be_plain_attributes(torch, build, everywhere, family, kind):
    """As in the replicas of DataParallel."""
    model = build(family, "sdpa" if family == "Qwen3" else "eager", attention_bias=True)
    before = generate(torch, model, "left")
    tk.integrations.transformers.patch(model)
    for path, parameter in [*model.named_parameters()]:
        if path.endswith(kind):
            owner, _, name = path.rpartition(".")
            delattr(model.get_submodule(owner), name)
            setattr(model.get_submodule(owner), name, parameter.detach())
    assert_alike(torch, generate(torch, model, "left"), before)


def test_the_unknown_is_left_alone(torch, build, module, launches):
    transformers = module("transformers")
    resnet = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1]))
    with pytest.warns(UserWarning, match="nothing in ResNetModel was replaced") as warned:
        patch = tk.integrations.transformers.patch(resnet)
    assert patch.replaced == {} and warned[0].filename == __file__
    assert patch.skipped == {"BatchNorm2d": 5}
    model = build("Llama", "sdpa").double()
    before = generate(torch, model, "left")
    tk.integrations.transformers.patch(model)
    assert_alike(torch, generate(torch, model, "left"), before)
    assert not launches


def test_a_patched_model_compiles(torch, build):
    model = build("Llama", "sdpa")
    prompt = torch.arange(12, device=model.device).view(2, 6)
    before = model(prompt, use_cache=False).logits
    tk.integrations.transformers.patch(model)
    graphs = []
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: (graphs.append(graph.code), graph)[1]
    )
    torch.testing.assert_close(compiled(prompt, use_cache=False).logits, before, rtol=0, atol=2e-4)
    assert "tvm_kernels.rope" in graphs[0]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("tokens", [1, 6])
def test_a_trace_does_not_read_sys_modules(torch, build, attention, tokens):
    model = build("Llama", attention)
    tk.integrations.transformers.patch(model)
    torch.compiler.reset()
    prompt = torch.arange(2 * tokens, device=model.device).view(2, tokens)
    assert_traces_without_sys_modules(torch, model, prompt, use_cache=False)


@pytest.mark.parametrize("is_patched", [True, False], ids=["patched", "by name"])
def test_the_prefill_uses_the_familys_current_eager_attention(
    torch, module, build, monkeypatch, is_patched
):
    model, calls = build("Llama"), []
    patch = tk.integrations.transformers.patch(model)
    if not is_patched:
        patch.undo()
        model.set_attn_implementation("tvm_kernels_eager")
    family = module("transformers.models.llama.modeling_llama")
    original = family.eager_attention_forward

    def counted(layer, *args, **options):
        calls.append(layer.layer_idx)
        return original(layer, *args, **options)

    monkeypatch.setattr(family, "eager_attention_forward", counted)
    model(torch.arange(6, device=model.device)[None])
    assert calls == [0, 1]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_attention_can_be_chosen_by_name(torch, build, launches, attention):
    model = build("Llama", attention)
    before = generate(torch, model, "left")
    tk.integrations.transformers.patch(model).undo()
    model.set_attn_implementation(f"tvm_kernels_{attention}")
    assert_alike(torch, generate(torch, model, "left"), before)
    assert launches["decode_attention"] == 14 and {*launches} <= {"attention", "decode_attention"}


def test_a_family_with_sinks_keeps_them_under_our_name(torch, torch_host, module):
    transformers = module("transformers")
    module("tvm_kernels.integrations.transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.GptOssConfig(
        **sizes, **heads, num_local_experts=4, pad_token_id=0, attn_implementation="eager"
    )
    model = transformers.GptOssForCausalLM(config).to(torch_host.device).eval()
    before = generate(torch, model, "left")
    model.set_attn_implementation("tvm_kernels_eager")
    assert_alike(torch, generate(torch, model, "left"), before)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_one_bidirectional_call_leaves_the_model_causal(torch, build, attention):
    model = build("Llama", attention)
    tokens = torch.arange(12, device=model.device).view(2, 6)

    def run():
        return model(tokens, is_causal=False).logits, model(tokens).logits

    before, settings = run(), model.config.to_dict()
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(run(), before, rtol=0, atol=2e-4)
    assert model.config.to_dict() == settings
    assert all(m.config is model.config for m in model.modules() if hasattr(m, "config"))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generate_batch(torch, module, build, launches, attention):
    transformers, model = module("transformers"), build("Llama", attention)

    def run():
        results = model.generate_batch(
            [[1, 2, 3, 4, 5], [9, 8], [7] * 11],
            transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(
                num_blocks=8, max_batch_tokens=32, use_cuda_graph=False
            ),
        )
        return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}

    before, settings = run(), model.config.to_dict()
    assert [len(tokens) for tokens in before.values()] == [4, 4, 4]
    tk.integrations.transformers.patch(model)
    assert run() == before and launches["paged_attention"] > 0
    assert model.config.to_dict() == settings


def test_a_subclass_of_the_attention_gets_the_mask_that_it_expects(torch, build, launches):
    model = build("Llama")
    attention = model.model.layers[1].self_attn

    class Mine(type(attention)):
        def forward(self, *args, attention_mask, **kwargs):
            masks.append(attention_mask)
            return super().forward(*args, attention_mask=attention_mask, **kwargs)

    attention.__class__, masks = Mine, []
    before = generate(torch, model, "left")
    assert tk.integrations.transformers.patch(model).replaced["rope"] == 1
    assert_alike(torch, generate(torch, model, "left"), before)
    torch.testing.assert_close(masks[8:], masks[:8], rtol=0, atol=0)


@pytest.mark.parametrize("reader", ["hook", "global hook", "wrapper", "parent"])
def test_whoever_reads_eager_attentions_weights_gets_them(torch, build, reader):
    model, weights = build("Llama"), []
    layer = model.model.layers[1]
    attention = layer.self_attn

    def keep(module, _, result):
        if module is attention:
            weights.append(result[1])
        return result

    class Parent(torch.nn.Module):
        def forward(self, **kwargs):
            return keep(attention, (), self.inner(**kwargs))

    with contextlib.ExitStack() as stack:
        patch = tk.integrations.transformers.patch(model)
        if reader == "hook":
            attention.register_forward_hook(keep)
        elif reader == "global hook":
            stack.enter_context(torch.nn.modules.module.register_module_forward_hook(keep))
        elif reader == "wrapper":
            forward = attention.forward
            attention.forward = lambda **kwargs: keep(attention, (), forward(**kwargs))
        else:
            layer.self_attn = Parent()
            layer.self_attn.inner = attention
        generate(torch, model, "left")
        patch.undo()
        generate(torch, model, "left")
    torch.testing.assert_close(weights[:8], weights[8:], rtol=0, atol=2e-4)


def test_asking_for_the_weights_once_does_not_slow_later_steps(torch, build, launches):
    model = build("Llama")
    tk.integrations.transformers.patch(model)
    generate(torch, model, "left", output_attentions=True)
    generate(torch, model, "left")
    assert launches["decode_attention"] == 14


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_hook_may_write_into_the_mask(torch, build, launches, attention, mode):
    model = build("Llama", attention)

    def hide_a_key(_, args, kwargs):
        mask = kwargs["attention_mask"]
        mask[..., 5] = False if mask.dtype == torch.bool else -2.0

    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with getattr(torch, mode)():
        before = generate(torch, model, "left")
        tk.integrations.transformers.patch(model)
        assert_alike(torch, generate(torch, model, "left"), before)
    assert launches["decode_attention"] == (7 if attention == "eager" else 14)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "name",
    ["apply_rotary_pos_emb", "eager_attention_forward", "create_causal_mask", "LlamaRMSNorm"],
)
def test_another_librarys_changes_are_honoured(torch, module, build, monkeypatch, name, when):
    model, family = build("Llama"), module("transformers.models.llama.modeling_llama")
    owner, name = (family.LlamaRMSNorm, "forward") if name == "LlamaRMSNorm" else (family, name)
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def changed(*args, **kwargs):
        result = original(*args, **kwargs)
        if isinstance(result, tuple):
            return result[0] / 2, result[1]
        return result + torch.arange(result.shape[-1], device=result.device) / 8

    if when == "before":
        monkeypatch.setattr(owner, name, changed)
    with tk.integrations.transformers.patch(model):
        monkeypatch.setattr(owner, name, changed)
        patched = generate(torch, model, "left")
    assert_alike(torch, patched, generate(torch, model, "left"))


def test_the_table_says_what_was_skipped_and_why(torch, build):
    model = build("Llama")
    first, second = model.model.layers
    first.mlp.act_fn = torch.nn.ReLU()
    second.input_layernorm.forward = lambda x: x
    model.model.norm = torch.nn.GroupNorm(1, 64)
    model.config._attn_implementation = "flex_attention"
    patch = tk.integrations.transformers.patch(model)
    assert patch.skipped == {"LlamaAttention": 2, "LlamaMLP": 1, "LlamaRMSNorm": 1, "GroupNorm": 1}
    assert str(patch).splitlines() == [
        "replaced  linear            15",
        "replaced  norm               3",
        "replaced  rope               2",
        "replaced  activation         1",
        "skipped   LlamaRMSNorm       1  a hook has replaced its forward",
        'skipped   LlamaAttention     2  its attention is "flex_attention", not "sdpa" or "eager"',
        "skipped   LlamaMLP           1  its activation is ReLU",
        "skipped   GroupNorm          1  not a class that this patch knows",
    ]


@pytest.mark.parametrize(
    ("family", "skipped"), [("Qwen3", {}), ("Gemma2", {}), ("T5", {"T5Attention": 6})]
)
def test_only_what_is_left_counts_as_skipped(build, recwarn, family, skipped):
    assert tk.integrations.transformers.patch(build(family)).skipped == skipped
    assert not [warning for warning in recwarn if "replaced" in str(warning.message)]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_gradient_reaches_the_cache_of_a_frozen_model(torch, module, build, attention):
    """As in prefix tuning, where neither the tokens nor the parameters need one."""
    model = build("Llama", attention).requires_grad_(False)
    prefix = torch.randn(2, 2, 3, 16, device=model.device, requires_grad=True)
    token = torch.tensor([[5], [7]], device=model.device)

    @torch.enable_grad()
    def gradient():
        cache = module("transformers").DynamicCache()
        for layer in range(2):
            cache.update(prefix, prefix, layer)
        return torch.autograd.grad(model(token, None, None, cache).logits.mean(), prefix)

    before = gradient()
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(gradient(), before)


def test_a_dispatched_model_gets_decode_attention(torch, build, launches):
    model, calls = build("Llama", "sdpa"), []

    def hooked(module, *args, **kwargs):
        calls.append(module)
        return module._old_forward(*args, **kwargs)

    for module in model.model.modules():  # As accelerate's `add_hook_to_module` does.
        module._old_forward, module.forward = module.forward, functools.partial(hooked, module)
    before, count = generate(torch, model, "left"), len(calls)
    with tk.integrations.transformers.patch(model) as patch:
        assert patch.replaced == {"attention": 2, "linear": 1}  # The head has no hook.
        assert_alike(torch, generate(torch, model, "left"), before)
    assert_alike(torch, generate(torch, model, "left"), before)
    assert launches["decode_attention"] == 14 and len(calls) == 3 * count
