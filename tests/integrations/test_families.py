"""A small random model of each of transformers' families, patched and not."""

import copy
import re

import pytest
from families import DECODERS, ONLY_EAGER, SPARSE, assert_alike, generate

import tvm_kernels as tk

# The only name for the cache that every release takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

#: Their attention is not of the usual kind, so that `generate_batch` keeps transformers' own.
UNUSUAL = ("Ministral3", "GPTNeoX", "GPT2", "DeepseekV3", "Llama4")

SKIPPED = {"GPT2": {"Conv1D": 8}, "Llama4": {"Llama4Router": 2}}


def with_each_attention(*families):
    pairs = [(f, a) for f in families for a in ("eager", "sdpa")]
    pairs = [(f, a) for f, a in pairs if a == "eager" or f not in ONLY_EAGER]
    return pytest.mark.parametrize(("family", "attention"), pairs)


def default_attention(family):
    return "eager" if family in ONLY_EAGER else "sdpa"


def padded(torch, model, length=10):
    tokens = (torch.arange(3 * length, device=model.device).view(3, length) * 7 + 1) % 95
    mask = torch.ones_like(tokens)
    mask[1, :4] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def assert_close(torch, ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-4)


@with_each_attention(*DECODERS)
def test_float32_gives_the_same_tokens(torch, build, everywhere, launches, family, attention):
    model = build(family, attention)
    before, logits = generate(torch, model, "left"), model(**padded(torch, model)).logits
    patch = tk.integrations.transformers.patch(model)
    assert patch.skipped == SKIPPED.get(family, {}) and patch.replaced["attention"] == 2
    assert_alike(torch, generate(torch, model, "left"), before)

    # DeepSeek's keys and values differ in size, which only `attention` takes.
    assert launches["attention"] == (16 if family == "DeepseekV3" else 2)
    assert launches["attention"] + launches["decode_attention"] == 16
    assert launches["append_kv"] + launches["rope_append_kv"] == 14
    assert (launches["rope_append_kv"] > 0) == (family not in UNUSUAL)
    assert (launches["rope"] > 0) == (family != "GPT2")
    assert (launches["moe_experts"] > 0) == (family in SPARSE)
    assert (launches["moe_route"] > 0) == (family in SPARSE and family != "Llama4")
    assert launches["linear"] > 0 and launches["rms_norm"] + launches["layer_norm"] > 0
    assert_close(torch, model(**padded(torch, model)).logits, logits)


def steps(torch, model, batch=3):
    """The logits of a prefill, and of three decode steps. Their tokens are fixed, so that models of
    two dtypes stay comparable."""
    tokens = torch.randint(1, 95, (batch, 12), generator=torch.Generator().manual_seed(0))
    tokens, cache = tokens.to(model.device), None
    mask = torch.ones_like(tokens)
    mask[1, :4] = 0
    for start, end in ((0, 9), (9, 10), (10, 11), (11, 12)):
        result = model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
        cache = result.past_key_values
        yield result.logits[mask[:, start:end].bool()]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", DECODERS)
def test_16_bits_are_as_exact_as_before(torch, build, everywhere, family, dtype):
    """Every token gets all experts here, as rounding could give it others at a near tie."""
    settings = DECODERS[family]
    counts = [n for name, n in settings.items() if re.fullmatch("n(um)?_.*experts", name)]
    changed = {"num_experts_per_tok": counts[0]} if counts else {}
    changed |= {"topk_group": settings["n_group"]} if "n_group" in settings else {}
    model = build(family, default_attention(family), **changed).to(getattr(torch, dtype))

    def logits(model):
        return torch.cat([*steps(torch, model, batch=16)]).float()

    exact, eager = logits(copy.deepcopy(model).float()), logits(model)
    tk.integrations.transformers.patch(model)
    assert (logits(model) - exact).norm() < 1.3 * (eager - exact).norm()


def picture(torch, model):
    """Of 6 by 4 patches, which merge into 6 tokens, between texts of two lengths."""
    tokens = torch.tensor([[5, 6, 96, *[98] * 6, 7, 8], [0, 0, 96, *[98] * 6, 9, 3]])
    inputs = {
        "input_ids": tokens,
        "attention_mask": (tokens != 0).long(),
        "mm_token_type_ids": (tokens == 98).int(),
        "pixel_values": torch.randn(48, 24).to(model.dtype),
        "image_grid_thw": torch.tensor([[1, 6, 4]] * 2),
    }
    return {name: x.to(model.device) for name, x in inputs.items()}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_vision_language_model(torch, build, everywhere, launches, attention):
    model = build("Qwen2_5_VL", attention)
    inputs = picture(torch, model) | {"max_new_tokens": 4, "do_sample": False}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    before, patch = model.generate(**inputs), tk.integrations.transformers.patch(model)
    assert patch.replaced == {"norm": 10, "linear": 27, "rope": 4, "attention": 4, "activation": 4}
    assert not patch.skipped
    assert_alike(torch, model.generate(**inputs), before)
    # The tower attends to 4 windows in one layer, and to 2 pictures in the other.
    assert (launches["attention"], launches["rope"], launches["decode_attention"]) == (8, 8, 6)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_bert(torch, build, everywhere, launches, attention, is_padded):
    model = build("Bert", attention)
    inputs = padded(torch, model) | ({} if is_padded else {"attention_mask": None})
    before = model(**inputs).logits
    tk.integrations.transformers.patch(model)
    assert_close(torch, model(**inputs).logits, before)
    assert launches == {"attention": 2, "linear": 14, "layer_norm": 6}


#: A call of each operator runs one of these kernels, on Hopper or on another GPU.
KERNELS = {
    "attention": "hopper_kernel|portable_kernel",
    "decode_attention": "tensor_core_kernel|hopper_decode_kernel",
    "linear": "hopper_matmul|product_kernel",
    "moe_route": "route_kernel",
    "moe_experts": "down_kernel|sum_kernel",
}


@pytest.mark.measures
@pytest.mark.parametrize("family", [*DECODERS, "Qwen2_5_VL", "Bert"])
def test_a_profile_shows_our_kernels(torch, build, launches, request, family):
    """On Hopper, with the choice of kernels that users get."""
    model = build(family, default_attention(family)).bfloat16()
    if model.device.type == "cpu" or torch.cuda.get_device_capability()[0] != 9:
        request.getfixturevalue("everywhere")
    tk.integrations.transformers.patch(model)

    def assert_runs(work, attention, count):
        launches.clear()
        with torch.profiler.profile() as profile:
            work().cpu()
        names = [event.name for event in profile.events()]
        assert not [name for name in names if re.search("scaled_dot_product|grouped_mm", name)]
        assert "aten::linear" not in names or family == "Llama4"  # Its router.
        assert launches[attention] == count and launches["linear"] > 0
        assert (launches["moe_experts"] > 0) == (family in SPARSE)
        assert (launches["moe_route"] > 0) == (family in SPARSE and family != "Llama4")
        for operator, kernels in KERNELS.items() if model.device.type == "cuda" else ():
            ran = sum(bool(re.search(f"tvm_kernels::.*({kernels})", name)) for name in names)
            assert ran >= launches[operator] if operator == "linear" else ran == launches[operator]

    if family == "Bert":
        return assert_runs(lambda: model(**padded(torch, model)).logits, "attention", 2)
    if family == "Qwen2_5_VL":
        cache = request.getfixturevalue("module")("transformers").DynamicCache()
        inputs = picture(torch, model) | {"past_key_values": cache}
        assert_runs(lambda: model(**inputs).logits, "attention", 8)
        token = inputs["input_ids"][:, :1]
        return assert_runs(lambda: model(token, None, None, cache).logits, "decode_attention", 2)
    results = steps(torch, model)
    assert_runs(results.__next__, "attention", 2)
    assert_runs(results.__next__, "attention" if family == "DeepseekV3" else "decode_attention", 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["Qwen3", "Gemma", "SeedOss", "Qwen2Moe"])
def test_a_single_sequence(torch, build, everywhere, family, cache):
    """Its residual stands for the bias of a dense layer's last product."""
    model = build(family, "sdpa")
    tokens = torch.arange(1, 6, device=model.device)[None]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"do_sample": False, "cache_implementation": cache, "disable_compile": True}
    before = model.generate(tokens, **options)
    tk.integrations.transformers.patch(model)
    assert_alike(torch, model.generate(tokens, **options), before)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        model(tokens[:, :1])
    sums = [event.input_shapes[0] for event in profile.events() if event.name == "aten::add"]
    assert ([1, 1, 64] in sums) == (family == "Qwen2Moe")


@with_each_attention("Llama", "Mistral", "GptOss")
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_prefill_in_chunks(torch, build, everywhere, launches, family, attention, is_padded):
    model = build(family, attention)
    tokens, mask = padded(torch, model, 20).values()
    mask = mask if is_padded else torch.ones_like(mask)

    def second_chunk():
        cache = model(tokens[:, :11], mask[:, :11]).past_key_values
        return model(tokens[:, 11:], mask, None, cache).logits

    before = second_chunk()
    tk.integrations.transformers.patch(model)
    assert_close(torch, second_chunk(), before)
    assert launches["attention"] == 4


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_sequences_stay_apart(torch, build, everywhere, launches, attention):
    model = build("Llama", attention)
    tokens = torch.arange(9, device=model.device)[None]
    inputs = {"position_ids": tokens % 5, "use_cache": False}
    before = model(tokens, **inputs).logits
    tk.integrations.transformers.patch(model)
    assert_close(torch, model(tokens, **inputs).logits, before)
    assert launches["attention"] == 2


def generate_batch(transformers, model, use_cuda_graph=False):
    """Prompts are cut into chunks, which share steps with single tokens, and span several pages."""
    kind = transformers.ContinuousBatchingConfig
    page = {"page_size" if hasattr(kind, "page_size") else "block_size": 8}
    results = model.generate_batch(
        [[1, 2, 3, 4, 5], [9, 8], list(range(20, 57)), list(range(20, 41))],
        transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        kind(**page, num_blocks=64, max_batch_tokens=16, use_cuda_graph=use_cuda_graph),
    )
    assert [len(result.generated_tokens) for result in results.values()] == [6] * 4
    return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}


@with_each_attention("Qwen3", "Gemma3", "Phi3", "SmolLM3", "Mistral", "Mixtral", "GptOss")
def test_generate_batch(module, build, launches, family, attention):
    model = build(family, attention, tie_word_embeddings=False)
    before = generate_batch(module("transformers"), model)
    tk.integrations.transformers.patch(model)
    assert generate_batch(module("transformers"), model) == before
    assert (launches["paged_attention"] > 0) == (family != "Mistral")
    assert (launches["varlen_attention"] > 0) == (family in ("Gemma3", "Mistral", "GptOss"))


@pytest.mark.captures
@pytest.mark.parametrize("torch_host", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("family", ["Qwen3Moe", "Gemma3"])
def test_generate_batch_in_graphs(module, build, everywhere, launches, family):
    model = build(family, "sdpa", tie_word_embeddings=False)
    before = generate_batch(module("transformers"), model)
    tk.integrations.transformers.patch(model)
    assert generate_batch(module("transformers"), model, use_cuda_graph=True) == before
    assert launches["paged_attention"] > 0


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss", "DeepseekV3", "Llama4", "Phi3", "GPT2"])
def test_it_compiles_without_a_break(torch, build, everywhere, family):
    model = build(family, default_attention(family))
    inputs = padded(torch, model) | {"use_cache": False}
    before, graphs = model(**inputs).logits, []
    tk.integrations.transformers.patch(model)
    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: (graphs.append(graph.code), graph)[1]
    )
    assert_close(torch, compiled(**inputs).logits, before)
    expected = (
        ["linear"] + ["attention"] * (family != "GptOss") + ["moe_experts"] * (family in SPARSE)
    )
    assert all(f"tvm_kernels.{name}" in graphs[0] for name in expected)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Ministral"])
def test_compiled_steps_on_a_static_cache(torch, module, build, everywhere, launches, family):
    model = build(family, "sdpa")
    before = generate(torch, model, "left")
    tk.integrations.transformers.patch(model)
    torch.compiler.reset()
    config = module("transformers").CompileConfig(backend="aot_eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    after = generate(torch, model, "left", cache_implementation="static", compile_config=config)
    assert_alike(torch, after, before)
    assert launches["decode_attention"] == 14 and hasattr(model, "_compiled_call")


@pytest.mark.parametrize("is_hooked", [False, True])
def test_compiled_layers_share_a_page_table_unless_a_hook_may_write_the_mask(
    torch, module, build, is_hooked
):
    model, graphs = build("Qwen3", "sdpa"), []

    def hide_a_key(_, args, kwargs):
        mask = kwargs["attention_mask"]
        mask &= torch.arange(mask.shape[-1], device=mask.device) != 5

    if is_hooked:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    options = {"cache_implementation": "static"}
    before = generate(torch, model, "left", **options, disable_compile=True)
    tk.integrations.transformers.patch(model)
    torch.compiler.reset()
    config = module("transformers").CompileConfig(
        backend=lambda graph, _: (graphs.append(graph.code), graph)[1], mode=None, fullgraph=True
    )
    config._compile_all_devices = True
    assert_alike(torch, generate(torch, model, "left", **options, compile_config=config), before)
    (graph,) = graphs
    assert graph.count(".scatter_(") == 1 + is_hooked
    assert graph.count("tvm_kernels.rope_append_kv") == 2 and "index_copy" not in graph


def test_it_is_exported_for_any_length(torch, module, build, monkeypatch):
    # On CUDA, SDPA of float32 would guard on the length's remainder by 8.
    monkeypatch.setattr(
        module("tvm_kernels.integrations._speed"), "wins_attention", lambda *_: True
    )
    model = build("Llama", "sdpa")
    tokens = torch.arange(90, device=model.device)[None]
    before = model(tokens).logits
    tk.integrations.transformers.patch(model)
    shapes = {"input_ids": {1: torch.export.Dim("length", min=2, max=512)}, "use_cache": None}
    inputs = {"input_ids": tokens[:, :4].clone(), "use_cache": False}
    program = torch.export.export(model, (), inputs, dynamic_shapes=shapes).module()
    assert_close(torch, program(input_ids=tokens, use_cache=False).logits, before)


@pytest.mark.parametrize("family", ["Qwen3", "Qwen2Moe", "GptOss", "Llama4", "GPT2"])
def test_a_hook_on_any_module_sees_what_it_did(torch, build, everywhere, family):
    model = build(family, default_attention(family))
    hooked = [m for name, m in model.named_modules() if ".1." in name]

    def seen_by(module):
        inputs = []
        with module.register_forward_pre_hook(lambda _, args: inputs.extend(args[:1])):
            generate(torch, model, "left", max_new_tokens=2)
        return inputs

    model.config._experts_implementation = "eager"
    before = [seen_by(module) for module in hooked]
    tk.integrations.transformers.patch(model)
    assert_close(torch, [seen_by(module) for module in hooked], before)


@pytest.mark.parametrize("family", ["Mixtral", "GptOss", "DeepseekV3", "Llama4", "GPT2"])
def test_training_runs_pytorchs_own_code(torch, build, everywhere, launches, family):
    model = build(family, default_attention(family))

    @torch.enable_grad()
    def gradients():
        loss = model(**padded(torch, model)).logits.square().mean()
        return torch.autograd.grad(loss, [*model.parameters()])

    before = gradients()
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(gradients(), before)
    assert not launches


def test_many_rows_are_left_to_pytorch(torch, module, build, launches, monkeypatch):
    speed = module("tvm_kernels.integrations._speed")
    monkeypatch.setattr(speed, "_CPU_WIDENS", False)
    monkeypatch.setattr(speed, "_is_hopper", lambda _: False)
    model = build("Llama", "sdpa").bfloat16()
    tk.integrations.transformers.patch(model)
    model(**padded(torch, model, 30))
    assert launches["gated_activation"] == 2 and not {"linear", "gated_linear"} & {*launches}
    model(**padded(torch, model, 5))
    assert (launches["linear"], launches["gated_linear"]) == (11, 2)


def test_hopper_takes_the_products_that_it_wins(torch, module, gpu):
    speed = module("tvm_kernels.integrations._speed")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the rules for many rows are Hopper's")

    def wins(rows, outputs, inputs):
        one = torch.ones(1, 1, device="cuda", dtype=torch.bfloat16)
        return speed.wins_linear(one.expand(rows, inputs), one.expand(outputs, inputs))

    assert wins(64, 4096, 4096) and wins(512, 2048, 2048) and wins(4096, 50257, 768)
    assert not (wins(65, 4096, 4096) or wins(513, 2048, 2048) or wins(512, 64, 2044))


def test_autocast_keeps_its_dtypes(torch, build, everywhere):
    model = build("Mixtral", "sdpa")
    model.config._experts_implementation = "eager"
    with torch.autocast(model.device.type, torch.bfloat16):
        before = model(**padded(torch, model)).logits
        assert tk.integrations.transformers.patch(model).skipped == {}
        after = model(**padded(torch, model)).logits
    assert after.dtype == before.dtype and (after - before).abs().median() < 0.05


def test_a_probe_leaves_no_trace(torch, build, launches):
    model, calls = build("DeepseekV3", "sdpa"), []
    state = torch.get_rng_state()
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: calls.append(args)):
        replaced = tk.integrations.transformers.patch(model).replaced
    assert torch.equal(torch.get_rng_state(), state) and not calls and not launches
    with torch.device("meta"):
        assert tk.integrations.transformers.patch(type(model)(model.config)).replaced == replaced


def test_what_only_looks_alike_is_left_alone(torch, build, everywhere):
    """Each has the structure of a module that we know, and computes something else."""
    sparse, clipped = build("GptOss"), build("Olmoe", clip_qkv=1.5)
    sparse.model.layers[0].mlp.experts.limit = 3.0
    swapped = build("Llama")
    embedding = swapped.model.rotary_emb
    embedding.__class__ = type(build("Cohere").model.rotary_emb)  # It repeats angles in pairs.
    for model, skipped in (
        (sparse, {"GptOssExperts": 1}),
        (clipped, {}),
        (swapped, {"LlamaAttention": 2}),
    ):
        before = generate(torch, model, "left")
        assert tk.integrations.transformers.patch(model).skipped == skipped
        assert_alike(torch, generate(torch, model, "left"), before)


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("Qwen3", {"target_modules": ["q_proj", "up_proj"]}),
        ("Qwen3Moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
)
def test_lora(torch, module, build, everywhere, launches, family, targets, is_patched_first):
    peft, plain = module("peft"), build(family, "sdpa")
    config = peft.LoraConfig(**targets, init_lora_weights=False)
    model = copy.deepcopy(plain)
    if is_patched_first:
        tk.integrations.transformers.patch(model)
    plain, model = (peft.get_peft_model(m, copy.deepcopy(config)).eval() for m in (plain, model))
    model.load_state_dict(plain.state_dict())
    if not is_patched_first:
        tk.integrations.transformers.patch(model)

    @torch.enable_grad()
    def gradients(model):
        loss = model(**padded(torch, model)).logits.square().mean()
        return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    assert_close(torch, gradients(model), gradients(plain))
    before = generate(torch, plain, "left")
    assert_alike(torch, generate(torch, model, "left"), before)
    assert launches["rope_append_kv"] == 14
    assert_alike(torch, generate(torch, model.merge_and_unload(), "left"), before)


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("family", ["Qwen3Moe", "Llama", "Llama4"])
def test_offloading(torch, module, build, everywhere, launches, family, is_patched_first):
    accelerate, model = module("accelerate"), build(family, "sdpa")
    before, device = generate(torch, model, "left"), model.device
    if is_patched_first:
        tk.integrations.transformers.patch(model)
    accelerate.cpu_offload(model.model.layers, device)
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta
    if not is_patched_first:
        tk.integrations.transformers.patch(model)
    assert_alike(torch, generate(torch, model, "left"), before)
    assert launches["decode_attention"] == 14
