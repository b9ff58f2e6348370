"""The engines of examples/serve.py and serve_jax.py."""

import copy
from pathlib import Path

import pytest

import tvm_kernels as tk

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS = (5, 40, 16, 1, 70)


@pytest.fixture
def serve(module, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return module("serve")


@pytest.fixture(params=["serve.Engine", "serve_jax.JaxEngine"])
def engine_class(request, module, serve):
    file, name = request.param.split(".")
    return getattr(module(file), name)


@pytest.fixture
def tiny(torch, module):
    def make(family="llama", device="cpu", **changed):
        transformers = module("transformers")
        config = transformers.AutoConfig.for_model(
            family,
            **{"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2},
            **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
            **{"vocab_size": 99, "initializer_range": 0.3, "eos_token_id": None},
            **changed,
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 4 * (parameter.ndim == 1)
        return model.to(device).eval()

    return make


@pytest.fixture
def prompts(torch):
    return [torch.randint(99, (length,)).tolist() for length in LENGTHS]


def serve_while_requests_join(engine, prompts, settings=None):
    requests = []
    for i, prompt in enumerate(prompts):
        requests.append(engine.submit(prompt, 12 + 3 * i, **(settings[i] if settings else {})))
        engine.step(), engine.step()
    assert len(engine.running) > 1 and engine.waiting
    list(engine.run())
    return requests


def assert_greedy(torch, model, prompts, requests):
    for prompt, request in zip(prompts, requests, strict=True):
        ids = torch.tensor([prompt], device=model.device)
        greedy = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_length=request.limit, do_sample=False
        )
        assert request.tokens == greedy[0].tolist()


def record_batches(engine):
    batches, launch = [], engine.launch
    engine.launch = lambda batch: batches.append(batch) or launch(batch)
    return batches


@pytest.mark.captures
def test_greedy_while_chunks_mix_with_answers(torch, torch_host, tiny, prompts, engine_class):
    model = tiny(device=torch_host.device)
    engine = engine_class(model, rows=3, budget=24, pages=12)
    batches = record_batches(engine)
    assert_greedy(torch, model, prompts, serve_while_requests_join(engine, prompts))
    assert sorted(engine.free_pages) == list(range(12)) and engine.step() == []
    counts = [(b.offsets[1:] - b.offsets[:-1]).tolist() for b in batches if b.offsets is not None]
    assert [1, 23, 0] in counts and len(counts) < len(batches)


@pytest.mark.captures
@pytest.mark.parametrize("budget", [1, 7, 512])
def test_chunks_do_not_change_the_text(torch, torch_host, tiny, prompts, serve, budget):
    model = tiny(device=torch_host.device)
    engine = serve.Engine(model, budget=budget)
    requests = [engine.submit(prompt, 6) for prompt in prompts]
    assert set(engine.run()) == set(requests)
    assert_greedy(torch, model, prompts, requests)
    assert bool(engine.graphs) == (model.device.type == "cuda")


@pytest.mark.captures
@pytest.mark.parametrize(
    ("family", "changed"),
    [
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e3}}),
    ],
    ids=["mistral", "qwen2", "qwen3", "biases", "yarn"],
)
def test_families(torch, torch_host, tiny, prompts, serve, family, changed):
    model = tiny(family, torch_host.device, **changed)
    engine = serve.Engine(model)
    requests = [engine.submit(prompt, 8) for prompt in prompts[:2]]
    list(engine.run())
    assert_greedy(torch, model, prompts[:2], requests)


@pytest.mark.captures
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantised_weights(torch, torch_host, tiny, prompts, engine_class, format):
    model = tiny(device=torch_host.device)
    engine = engine_class(model, quantize=format)
    requests = [engine.submit(prompt, 8) for prompt in prompts[:2]]
    list(engine.run())
    assert engine.weights["layers"][0]["down"][0].format == format
    for name, weight in model.named_parameters():
        if "proj" in name:
            weight.copy_(tk.quantize_weight(weight, format).dequantize())
    assert_greedy(torch, model, prompts[:2], requests)


SETTINGS = (
    {"temperature": 2.0, "seed": 1},
    {"temperature": 3.0, "top_k": 5, "seed": 2},
    {},
    {"temperature": 3.0, "top_p": 0.6, "seed": 2**31 - 1},
    {"temperature": 3.0, "min_p": 0.3, "seed": 1},
)


@pytest.mark.captures
def test_each_request_draws_with_its_own_settings(torch, torch_host, tiny, prompts, engine_class):
    model = tiny(device=torch_host.device)
    requests = serve_while_requests_join(engine_class(model, rows=2, budget=16), prompts, SETTINGS)
    for prompt, request, settings in zip(prompts, requests, SETTINGS, strict=True):
        logits = model(torch.tensor([request.tokens[:-1]], device=model.device)).logits[0]
        offsets = torch.arange(len(prompt), request.limit, device=model.device)
        filters = {"temperature": 0.0, "seed": 0, **settings}
        seeds = torch.full_like(offsets, filters.pop("seed"))
        drawn = tk.sample(logits[len(prompt) - 1 :], seeds, offsets, **filters).tolist()
        assert request.tokens[len(prompt) :] == drawn
        assert (drawn == logits[len(prompt) - 1 :].argmax(1).tolist()) == (not settings)


@pytest.mark.captures
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_seeded_request_is_the_same_alone(torch, torch_host, tiny, prompts, serve, dtype):
    model = tiny(device=torch_host.device).to(getattr(torch, dtype))
    engine = serve.Engine(model, rows=3, batch_invariant=dtype == "bfloat16")
    for prompt, settings, together in zip(
        prompts, SETTINGS, serve_while_requests_join(engine, prompts, SETTINGS), strict=True
    ):
        alone = engine.submit(prompt, together.limit - len(prompt), **settings)
        assert list(engine.run()) == [alone] and alone.tokens == together.tokens


def test_any_end_token_ends_an_answer(tiny, prompts, serve):
    model = tiny()
    engine = serve.Engine(model)
    engine.submit(prompts[0], 8)
    answer = next(engine.run()).tokens[5:]
    model.generation_config.eos_token_id = [100, answer[3]]
    engine = serve.Engine(model)
    engine.submit(prompts[0], 8)
    assert next(engine.run()).tokens[5:] == answer[: answer.index(answer[3]) + 1]


def test_bad_requests_are_refused(tiny, serve):
    engine = serve.Engine(tiny(), pages=2)
    for prompt, new_tokens, settings, message in (
        ([], 1, {}, "prompt must be one or more tokens from 0 to 98"),
        ([99], 1, {}, "prompt must be"),
        ([-1], 1, {}, "prompt must be"),
        ([1], 0, {}, "new_tokens is 0"),
        ([1] * 30, 3, {}, "new_tokens is 3 after a prompt of 30, .* 32 at most"),
        ([1], 1, {"top_p": 1.5}, "top_p is 1.5, expected 0 to 1"),
        ([1], 1, {"temperature": float("nan")}, "temperature is nan"),
        ([1], 1, {"seed": 2**31}, "seed is"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.submit(prompt, new_tokens, **settings)
    request = engine.submit([1] * 30, 2)
    assert list(engine.run()) == [request] and len(request.tokens) == 32


def test_other_models_are_refused(tiny, serve):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for family, changed, message in (
        ("gemma", {}, "is a gemma, not Llama"),
        ("llama", {"hidden_act": "gelu"}, "the activation gelu"),
        ("llama", {"mlp_bias": True}, "biases in its MLP"),
        ("llama", {"rope_parameters": dynamic}, "dynamic rope"),
        ("mistral", {"sliding_window": 64}, "window of 64, shorter than longest=2048"),
    ):
        with pytest.raises(ValueError, match=message):
            serve.Engine(tiny(family, **changed))
    with pytest.raises(ValueError, match="budget=0"):
        serve.Engine(tiny(), budget=0)


def test_an_adapter_is_not_ignored(tiny, serve, module):
    model = module("peft").get_peft_model(tiny(), module("peft").LoraConfig())
    with pytest.raises(ValueError, match="an adapter that is not merged"):
        serve.Engine(model.base_model.model)
    serve.Engine(model.merge_and_unload())


def test_nan_costs_only_its_own_request(tiny, serve):
    model = tiny(tie_word_embeddings=False)
    model.model.embed_tokens.weight[5] = float("nan")
    engine = serve.Engine(model, pages=2)
    alone = engine.submit([1, 2], 1)
    assert list(engine.run()) == [alone]
    sound, _ = engine.submit([1, 2], 1), engine.submit([5, 2], 3)
    with pytest.raises(FloatingPointError, match="NaN"):
        engine.step()
    assert engine.step() == [sound] and sound.tokens == alone.tokens
    assert not engine.running and len(engine.free_pages) == 2


@pytest.fixture
def smol(torch, module):
    transformers = module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    texts = [
        "The capital of France is",
        "One, two, three,",
        "def fibonacci(n):\n    if n < 2:",
        "Why",
        "In 1969 " * 4,
    ]
    return transformers.LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.float32), tokenizer(
        texts
    ).input_ids


@pytest.mark.hub
def test_smollm2_gives_the_greedy_tokens(torch, smol, engine_class):
    model, prompts = smol
    engine = engine_class(model, rows=2, budget=8, pages=16)
    assert_greedy(torch, model, prompts, serve_while_requests_join(engine, prompts))


@pytest.mark.hub
def test_smollm2_in_bfloat16_is_as_close_to_float32_as_eager_is(torch, smol, serve, monkeypatch):
    model, prompts = smol
    exact_model, recorded, sample = copy.deepcopy(model), [], tk.sample
    monkeypatch.setattr(tk, "sample", lambda *a, **k: recorded.append(a[0][0]) or sample(*a, **k))
    engine = serve.Engine(model.bfloat16(), pages=16)
    request = engine.submit(prompts[2], 40)
    list(engine.run())
    ids = torch.tensor([request.tokens[:-1]])
    exact, eager = (m(ids).logits[0, len(prompts[2]) - 1 :] for m in (exact_model, model))
    assert (torch.stack(recorded) - exact).norm() <= 1.1 * (eager - exact).norm()
