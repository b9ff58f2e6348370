"""A patched model's `DynamicCache` grows in place, and behaves as if it were copied."""

import copy
import pickle

import pytest
from families import assert_alike, generate

import tvm_kernels as tk

# The only name for the cache that every release takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

# The fused step, a window, and a module that runs its own forward.
each_way = pytest.mark.parametrize("family", ["Llama", "Mistral", "GPT2"])


def step(torch, model, cache, *tokens):
    tokens = torch.tensor([tokens, tokens[::-1]], device=model.device) + 1
    return model(tokens, past_key_values=cache).logits


@pytest.fixture
def new_cache(module):
    return lambda model: module("transformers").DynamicCache(config=model.config)


@each_way
def test_it_is_seldom_copied(torch, build, new_cache, family):
    model = build(family, "sdpa", num_hidden_layers=1)

    def run():
        cache, logits, kept = new_cache(model), [], []
        for token in range(140):
            logits.append(step(torch, model, cache, token % 90))
            kept.append(cache.layers[0].keys)
        return logits, kept

    before = run()
    tk.integrations.transformers.patch(model)
    after = run()
    torch.testing.assert_close(after, before, rtol=0, atol=2e-4)
    assert len({keys.untyped_storage().data_ptr() for keys in after[1]}) == 3


def shallow(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


def unpickled(cache):
    assert b"tvm_kernels." not in pickle.dumps(cache)
    return pickle.loads(pickle.dumps(cache))


@each_way
@pytest.mark.parametrize("fork", [copy.deepcopy, shallow, unpickled])
def test_copies_go_their_own_ways(torch, build, new_cache, family, fork):
    model = build(family, "sdpa")

    def run():
        cache = new_cache(model)
        logits = [step(torch, model, cache, 1, 2, 3), step(torch, model, cache, 4)]
        for token, own in enumerate([cache, fork(cache)] * 3):
            logits.append(step(torch, model, own, token))
        return logits

    before = run()
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(run(), before, rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_changes_between_steps_are_honoured(torch, build, new_cache, family):
    model = build(family, "sdpa")

    def halve(cache):
        cache.layers[0].values = cache.layers[0].values / 2

    changes = (
        lambda cache: cache.crop(-2),
        lambda cache: cache.reorder_cache(torch.tensor([1, 0], device=model.device)),
        lambda cache: cache.layers[1].keys.mul_(2),
        lambda cache: step(torch, model, cache, 5, 6, 7),
        halve,
    )

    def run():
        cache, results = new_cache(model), []
        with torch.inference_mode():
            results += [step(torch, model, cache, token) for token in range(3)]
        for change in changes:
            results += [step(torch, model, cache, token) for token in range(3)]
            results.append(cache.layers[0].keys)
            change(cache)
        return [*results, step(torch, model, cache, 9)]

    before = run()
    tk.integrations.transformers.patch(model)
    torch.testing.assert_close(run(), before, rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_drafts_that_are_taken_back(torch, build, family):
    model = build(family, "sdpa")
    prompt = torch.tensor([[1, 2, 3, 4, 1, 2, 3, 5, 1, 2]], device=model.device)
    options = {"max_new_tokens": 12, "prompt_lookup_num_tokens": 3, "do_sample": False}
    before = model.generate(prompt, **options)
    tk.integrations.transformers.patch(model)
    assert torch.equal(model.generate(prompt, **options), before)


def test_beam_search_makes_no_room_in_vain(torch, build, launches):
    model = build("Llama", "sdpa")
    before = generate(torch, model, "left", num_beams=2)
    tk.integrations.transformers.patch(model)
    assert_alike(torch, generate(torch, model, "left", num_beams=2), before)
    assert not {"append_kv", "rope_append_kv"} & {*launches}
