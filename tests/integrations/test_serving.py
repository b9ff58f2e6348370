from pathlib import Path

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["serve.Engine", "serve_jax.JaxEngine"])
def engine_class(request, module, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    file, name = request.param.split(".")
    return getattr(module(file), name)


def serve_while_requests_join(engine, prompts):
    requests = []
    for i, prompt in enumerate(prompts):
        requests.append(engine.submit(prompt, 12 + 3 * i))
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


@pytest.mark.captures
def test_random_model(torch, torch_host, module, engine_class):
    transformers = module("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).to(torch_host.device).eval()
    prompts = [torch.randint(99, (length,)).tolist() for length in (5, 40, 16, 1, 70)]
    engine = engine_class(model, pages=12)
    assert_greedy(torch, model, prompts, serve_while_requests_join(engine, prompts))
    assert len(engine.free_pages) == 12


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
    assert_greedy(torch, model, prompts, serve_while_requests_join(engine_class(model), prompts))


@pytest.mark.hub
def test_smollm2_in_bfloat16_is_as_close_to_float32_as_eager_is(torch, smol, engine_class, module):
    (model, prompts), numpy = smol, module("numpy")
    exact_model = module("copy").deepcopy(model)
    engine, recorded = engine_class(model.bfloat16()), []
    decode = engine.decode

    def recording(state):
        logits = decode(state)
        recorded.append(torch.tensor(numpy.array(logits[0].tolist())))
        return logits

    engine.decode, request = recording, engine.submit(prompts[2], 40)
    list(engine.run())
    ids = torch.tensor([request.tokens[:-1]])
    exact, eager = (m(ids).logits[0, len(prompts[2]) :] for m in (exact_model, model))
    assert (torch.stack(recorded) - exact).norm() <= 1.1 * (eager - exact).norm()
