"""Small random configurations of the real classes."""

import copy
import pickle

import pytest
from harness import assert_traces_without_sys_modules

import tvm_kernels as tk

DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2")
SIZES = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "vocab_size": 99}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}

# Gemma 2 has no "sdpa".
every_decoder = pytest.mark.parametrize(
    ("family", "attention"), [(f, a) for f in DECODERS for a in ("eager", "sdpa")][:-1]
)


@pytest.fixture
def build(module, torch, torch_host):
    transformers = module("transformers")

    def build(family, attention="eager"):
        tokens = {"pad_token_id": 0, "eos_token_id": None, "attn_implementation": attention}
        if family == "T5":
            sizes = {"d_model": 64, "d_ff": 88, "d_kv": 16, "num_layers": 2, "vocab_size": 99}
            config = transformers.T5Config(
                **sizes, **tokens, feed_forward_proj="gated-gelu", decoder_start_token_id=0
            )
            model = transformers.T5ForConditionalGeneration(config)
        else:
            extra = {"sliding_window": 7} if family in ("Mistral", "Gemma2") else {}
            extra |= {"attn_logit_softcapping": 1.0} if family == "Gemma2" else {}
            config = getattr(transformers, f"{family}Config")(
                **SIZES, **HEADS, **tokens, **extra, initializer_range=0.3
            )
            model = getattr(transformers, f"{family}ForCausalLM")(config)
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) / 4 * ("norm" in name)
        return model.to(torch_host.device).eval()

    return build


def generate(torch, model, padding, **options):
    prompt = (torch.arange(30, device=model.device).view(3, 10) * 7 + 1) % 99
    mask = torch.ones_like(prompt)
    mask[1, {"none": slice(0), "left": slice(4), "right": slice(6, None)}[padding]] = 0
    options |= {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(prompt, attention_mask=mask, do_sample=False, **options)


def assert_alike(torch, ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@every_decoder
def test_decoders_generate_as_before(torch, build, launches, family, attention, padding):
    model = build(family, attention)
    before, patch = generate(torch, model, padding), tk.integrations.transformers.patch(model)
    norms = 9 if family in ("Qwen3", "Gemma2") else 5
    assert patch.replaced == {"norm": norms, "rope": 2, "activation": 2, "attention": 2}
    assert_alike(torch, generate(torch, model, padding), before)
    assert launches == {
        "rms_norm": 8 * norms,
        "rope": 32,
        "gated_activation": 16,
        "decode_attention": 14,
    }


def test_t5_generates_as_before(torch, build, launches):
    model = build("T5")
    before = generate(torch, model, "right")
    assert tk.integrations.transformers.patch(model).replaced == {"norm": 12, "activation": 4}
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
    assert attention == "eager" or launches["decode_attention"] == 14


@every_decoder
def test_a_base_model(torch, build, launches, family, attention):
    model = build(family, attention).model
    token = torch.tensor([[5], [7]], device=model.device)
    before = model(token).last_hidden_state
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(model(token).last_hidden_state, before, rtol=0, atol=2e-4)
    assert attention == "eager" or launches["decode_attention"] == 2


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
        assert tk.integrations.transformers.patch(model).replaced == {}
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        generate(torch, twin.eval(), "left")
    generate(torch, model, "left")
    assert not launches and model.config is config
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in twin.modules()]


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


def test_the_unknown_is_left_alone(torch, build, module, launches):
    transformers = module("transformers")
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1))
    assert tk.integrations.transformers.patch(gpt2).replaced == {}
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
