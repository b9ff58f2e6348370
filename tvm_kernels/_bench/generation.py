"""transformers' own loops on a random Qwen3-1.7B, with the patch and without."""

import copy
import functools
import importlib
import importlib.util
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tvm_kernels as tk

from .case import OURS, Call, Case, Inputs, Target

QWEN3 = {
    **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    **{"vocab_size": 151936, "tie_word_embeddings": True},
}

#: Gives the new tokens of each prompt.
Loop = Callable[[Any, Inputs], list[list[int]]]


def _inputs(device: str, sizes: dict[str, Any], lengths: list[int], new_tokens: int) -> Inputs:
    transformers = importlib.import_module("transformers")
    config = transformers.Qwen3Config(**sizes, pad_token_id=0, eos_token_id=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompts = [torch.randint(1, config.vocab_size, (length,)).tolist() for length in lengths]
    return Inputs(model=model.eval(), prompts=prompts, new_tokens=new_tokens)


def generate(model: Any, a: Inputs, **options: Any) -> list[list[int]]:
    prompts = torch.tensor(a.prompts, device=model.device)
    tokens = model.generate(prompts, max_new_tokens=a.new_tokens, do_sample=False, **options)
    return tokens[:, prompts.shape[1] :].tolist()


def generate_batch(model: Any, a: Inputs) -> list[list[int]]:
    transformers = importlib.import_module("transformers")
    results = model.generate_batch(
        a.prompts,
        transformers.GenerationConfig(
            max_new_tokens=a.new_tokens, do_sample=False, eos_token_id=-1
        ),
        # By default its cache would take all memory.
        transformers.ContinuousBatchingConfig(num_blocks=3 * len(a.prompts), max_batch_tokens=2048),
    )
    tokens = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [tokens[tuple(prompt)] for prompt in a.prompts]


def is_greedy(a: Inputs, results: list[list[int]]) -> bool:
    """Texts part at their first near tie. So each token must nearly be the unpatched model's best
    after those before it. A random token is over four deviations below the best."""
    for prompt, tokens in zip(a.prompts, results, strict=True):
        if len(tokens) != a.new_tokens:
            return False
        text = torch.tensor([prompt + tokens], device=a.model.device)
        logits = a.model(text[:, :-1], logits_to_keep=len(tokens)).logits[0].float()
        chosen = logits.gather(1, text[0, len(prompt) :, None])[:, 0]
        if not (logits.amax(1) - chosen).max() < logits.std() / 3:
            return False
    return True


def _contender(loop: Loop, is_patched: bool, a: Inputs) -> Call:
    model = copy.deepcopy(a.model)
    if is_patched:
        tk.integrations.transformers.patch(model)
    return functools.partial(loop, model, a)


def case(
    name: str,
    loop: Loop,
    lengths: list[int],
    new_tokens: int,
    at_least: float,
    device: str = "cuda",
    sizes: dict[str, Any] = QWEN3,
) -> Case:
    return Case(
        "patched Qwen3-1.7B",
        name,
        device,
        make=functools.partial(_inputs, device, sizes, lengths, new_tokens),
        expected=None,
        is_plausible=is_greedy,
        contenders={
            OURS: functools.partial(_contender, loop, True),
            "unpatched": functools.partial(_contender, loop, False),
        },
        bytes=1,
        targets=(Target("unpatched", at_least),),
        clock="wall",
    )


def cases() -> Iterator[Case]:
    if not importlib.util.find_spec("transformers"):
        return
    yield case("generate, eager, 128 + 128 tokens", generate, [128], 128, 3)
    # transformers compiles its decode step for a static cache, with CUDA graphs.
    static = functools.partial(generate, cache_implementation="static")
    yield case("generate, compiled, 128 + 128 tokens", static, [128], 128, 1.2)
    draws = random.Random(0)
    lengths = [draws.randint(16, 512) for _ in range(64)]
    yield case("generate_batch, 64 x (16 to 512) + 32 tokens", generate_batch, lengths, 32, 1.5)
