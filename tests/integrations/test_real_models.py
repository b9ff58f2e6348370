"""Pretrained models, on the CPU."""

import pytest

import tvm_kernels as tk

pytestmark = pytest.mark.hub

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
}
TEXTS = [
    "translate English to German: The house by the river has been empty since the winter.",
    "summarize: Kernels between matrix products are bound by memory, so fusing them saves time, "
    "and a library that is built ahead of time starts at once.",
]


@pytest.fixture(params=MODELS)
def loaded(request, module, torch):
    transformers = module("transformers")
    model = getattr(transformers, MODELS[request.param]).from_pretrained(
        request.param, dtype=torch.float32
    )
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param, padding_side=side)
    return model, tokenizer(TEXTS, return_tensors="pt", padding=True)


def logits_of(model, tokens):
    if model.config.is_encoder_decoder:
        return model(tokens, labels=tokens).logits
    # The first token is a prefill, and the others are decode steps.
    import torch
    import transformers

    cache = transformers.DynamicCache()
    return torch.cat(
        [model(token, None, None, cache).logits for token in tokens.split(1, dim=1)], dim=1
    )


def test_stepwise_norm_has_the_bits_of_the_real_layers(torch, loaded):
    model, batch = loaded
    shares = []

    def compare(layer, inputs, theirs):
        ours = tk.rms_norm(inputs[0], layer.weight, layer.variance_epsilon, rounding="stepwise")
        shares.append((ours.view(torch.int16) == theirs.view(torch.int16)).float().mean())

    layers = [layer for layer in model.bfloat16().modules() if hasattr(layer, "variance_epsilon")]
    for layer in layers:
        layer.register_forward_hook(compare)
    model(**batch, labels=batch.input_ids)
    assert len(shares) == len(layers) > 30 and min(shares) >= 0.995


def test_float32_gives_the_same_greedy_tokens(torch, loaded, launches):
    model, batch = loaded
    before = model.generate(**batch, max_new_tokens=24, do_sample=False)
    tk.integrations.transformers.patch(model)
    assert torch.equal(model.generate(**batch, max_new_tokens=24, do_sample=False), before)
    assert (
        launches["rms_norm"] > 0
        and (launches["decode_attention"] > 0) != model.config.is_encoder_decoder
    )


def test_bfloat16_is_as_close_to_float32_as_eager_is(torch, loaded):
    """A text's first token has many times the others' error, which varies widely between tokens.
    So it is judged apart, over 512 texts."""
    model, batch = loaded
    firsts = torch.randint(100, 20000, (512, 1))

    def logits():
        return logits_of(model, firsts), logits_of(model, batch.input_ids[1:])[:, 1:]

    def errors():
        return [(ours - theirs).norm() for ours, theirs in zip(logits(), exact, strict=True)]

    exact = logits()
    model.bfloat16()
    eager = errors()
    tk.integrations.transformers.patch(model)
    for ours, theirs in zip(errors(), eager, strict=True):
        assert ours <= 1.1 * theirs
