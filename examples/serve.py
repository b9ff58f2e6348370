"""A small engine for Llama, Mistral, Qwen2 and Qwen3, with continuous batching over a paged cache.

A step gives a token to every request that is answering, and spends the rest of its budget on chunks
of prompts. On a GPU it is one replay of a CUDA graph. transformers only reads the checkpoint.
"""

import argparse
import collections
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import tvm_kernels as tk

PAGE_SIZE = 16
PROMPTS = ("What is the capital of France?", "Count to five.", "Why is the sky blue?", "Hi!")


def check_model(model: Any, longest: int) -> None:
    config = model.config
    if config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        raise ValueError(f"the model is a {config.model_type}, not Llama, Mistral, Qwen2 or Qwen3")
    rope, window = config.rope_parameters["rope_type"], getattr(config, "sliding_window", None)
    for has_it, feature in (
        (config.hidden_act != "silu", f"the activation {config.hidden_act}"),
        (getattr(config, "mlp_bias", False), "biases in its MLP"),
        (window and window < longest, f"a sliding window of {window}, shorter than {longest=}"),
        (rope in ("dynamic", "longrope"), f"{rope} rope, whose angles change with the length"),
        (hasattr(config, "quantization_config"), "a quantised checkpoint"),
        (
            any(hasattr(part, "base_layer") for part in model.modules()),
            "an adapter that is not merged",
        ),
    ):
        if has_it:
            raise ValueError(f"the model has {feature}, which this engine does not")


def gather_weights(model: Any, longest: int, format: str | None, array: Callable) -> dict[str, Any]:
    """`array` turns a tensor into an array of the engine's framework."""

    def linear(*modules: Any) -> tuple[Any, Any]:
        weights = [module.weight for module in modules]
        weight = array(torch.cat(weights) if weights[1:] else weights[0])
        biases = [module.bias for module in modules if module.bias is not None]
        bias = array(torch.cat(biases)) if biases else None
        return tk.quantize_weight(weight, format) if format else weight, bias

    def layer_weights(layer: Any) -> dict[str, Any]:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = [name for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        return {
            "attention_norm": array(layer.input_layernorm.weight),
            "qkv": linear(attention.q_proj, attention.k_proj, attention.v_proj),
            "head_norms": {f"{n}_weight": array(getattr(attention, n).weight) for n in head_norms},
            "out": linear(attention.o_proj),
            "mlp_norm": array(layer.post_attention_layernorm.weight),
            "gate_up": (linear(mlp.gate_proj)[0], linear(mlp.up_proj)[0]),
            "down": linear(mlp.down_proj),
        }

    body, positions = model.model, torch.arange(longest, device=model.device)[None]
    return {
        "embedding": array(body.embed_tokens.weight),
        "angles": [
            array(t[0].chunk(2, 1)[0]) for t in body.rotary_emb(positions.float(), positions)
        ],
        "layers": [layer_weights(layer) for layer in body.layers],
        "norm": array(body.norm.weight),
        "head": array(model.lm_head.weight),
    }


class Batch(NamedTuple):
    """What a step does. It has a row for each request, and is padded with idle tokens and rows."""

    #: For each token: its id, its position, and its slot in the cache.
    tokens: Any
    #: For each row: its length, its last token's index, its seed, its top-k, and then its pages.
    rows: Any
    #: For each row: its temperature, top-p and min-p.
    settings: Any
    #: Where each row's tokens start and end. None if each has one.
    offsets: Any


def forward(weights: Any, caches: Any, batch: Batch, eps: float, is_invariant: bool) -> Any:
    """The logits after each row, and the caches. It runs on PyTorch and JAX arrays alike."""
    ids, positions, slots = batch.tokens.T
    lengths, last, page_table = batch.rows[:, 0], batch.rows[:, 1], batch.rows[:, 4:]
    update, residual, updated = weights["embedding"][ids], weights["zeros"][: len(ids)], []
    for layer, cache in zip(weights["layers"], caches, strict=True):
        x, residual = tk.add_rms_norm(update, residual, layer["attention_norm"], eps)
        heads, size = cache[0].shape[2:]
        qkv = tk.linear(x, *layer["qkv"]).reshape(len(x), -1, size)
        q, k, v = qkv[:, : -2 * heads], qkv[:, -2 * heads : -heads], qkv[:, -heads:]
        q, *cache = tk.rope_append_kv(
            q, k, v, *weights["angles"], positions, *cache, slots, eps=eps, **layer["head_norms"]
        )
        if batch.offsets is None:
            o = tk.decode_attention(q, *cache, page_table, lengths)
        else:
            o = tk.paged_attention(
                q, *cache, page_table, lengths, batch.offsets, batch_invariant=is_invariant
            )
        update = tk.linear(o.reshape(len(o), -1), *layer["out"])
        x, residual = tk.add_rms_norm(update, residual, layer["mlp_norm"], eps)
        update = tk.linear(tk.gated_linear(x, *layer["gate_up"]), *layer["down"])
        updated.append(cache)
    x, _ = tk.add_rms_norm(update, residual, weights["norm"], eps)
    x = x if batch.offsets is None else x[last]
    return tk.linear(x, weights["head"], out_dtype="float32"), updated


def next_tokens(weights: Any, caches: Any, batch: Batch, **options: Any) -> tuple[Any, Any]:
    logits, caches = forward(weights, caches, batch, **options)
    lengths, _, seeds, top_k = batch.rows[:, :4].T
    settings = dict(zip(("temperature", "top_p", "min_p"), batch.settings.T, strict=True))
    return tk.sample(logits, seeds, lengths, top_k=top_k, **settings), caches


@dataclass(frozen=True)
class Sampling:
    """As in `tk.sample`. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = 1 if name in ("top_p", "min_p") else 2**31 - 1
            if not 0 <= value <= most:
                raise ValueError(f"{name} is {value}, expected 0 to {most}")


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, and the answer so far.
    limit: int  # Of both together.
    sampling: Sampling
    cached: int = 0  # How many of the tokens are in the cache.
    pages: list[int] = field(default_factory=list)


def pack(chunks: dict[Request, range], size: int, rows: int, pages: int) -> Batch:
    """The batch that takes these positions of these requests."""
    batch = Batch(
        np.tile(np.int32([0, 0, -1]), (size, 1)),  # A negative slot is not written.
        np.zeros((rows, 4 + pages), np.int32),
        np.zeros((rows, 3), np.float32),
        np.zeros(rows + 1, np.int32),
    )
    end = 0
    for row, (request, chunk) in enumerate(chunks.items()):
        for position in chunk:
            slot = request.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            batch.tokens[end] = request.tokens[position], position, slot
            end += 1
        how, width = request.sampling, 4 + len(request.pages)
        batch.rows[row, :width] = chunk.stop, end - 1, how.seed, how.top_k, *request.pages
        batch.settings[row] = how.temperature, how.top_p, how.min_p
        batch.offsets[row + 1 :] = end
    return batch


class Engine:
    """Serves a model of transformers on its device.

    Args:
        rows: The most requests that run at once.
        budget: The most tokens of a step.
        pages: Of the cache. A request waits until there are enough for all its tokens.
        longest: The most tokens of a request.
        quantize: A format of `tk.quantize_weight`, for the layers.
        batch_invariant: A request's logits have the same bits in any company.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        *,
        rows: int = 32,
        budget: int = 512,
        pages: int = 512,
        longest: int = 2048,
        quantize: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        if min(rows, budget, pages, longest) < 1:
            raise ValueError(f"{rows=}, {budget=}, {pages=} and {longest=} must be 1 or more")
        config, self.device, self.rows = model.config, model.device, rows
        # Linear layers are invariant up to 64 rows.
        self.budget = min(budget, 64) if batch_invariant else budget
        self.longest = min(longest, pages * PAGE_SIZE)
        check_model(model, self.longest)
        self.options = {"eps": config.rms_norm_eps, "is_invariant": batch_invariant}
        self.weights = gather_weights(model, self.longest, quantize, self.array)
        # The residual stream starts from these, and so is float32 whatever the model's dtype.
        self.weights["zeros"] = self.array(torch.zeros(self.budget, config.hidden_size))
        heads = config.num_key_value_heads, model.model.layers[0].self_attn.head_dim
        blank = functools.partial(model.lm_head.weight.new_zeros, pages, PAGE_SIZE, *heads)
        self.caches = [[self.array(blank()), self.array(blank())] for _ in model.model.layers]
        self.vocabulary, self.ends = (
            config.vocab_size,
            np.ravel(model.generation_config.eos_token_id),
        )
        self.free_pages, self.waiting, self.running = list(range(pages)), collections.deque(), []
        self.graphs: dict[tuple, tuple] = {}

    def array(self, values: Any) -> Any:
        return torch.as_tensor(values, device=self.device).detach()

    def launch(self, batch: Batch) -> Any:
        """The next token of each row. Each shape of batch has a graph, captured at first need."""
        step = functools.partial(next_tokens, self.weights, self.caches, **self.options)
        shape = len(batch.tokens), batch.offsets is None
        if shape not in self.graphs:
            inputs = Batch(*(part if part is None else self.array(part) for part in batch))
            if self.device.type != "cuda":
                return step(inputs)[0]
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as those of JAX, may go on using the GPU.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.graphs[shape] = graph, inputs, step(inputs)[0]
        graph, inputs, tokens = self.graphs[shape]
        for target, part in zip(inputs, batch, strict=True):
            if part is not None:
                target.copy_(torch.from_numpy(part), non_blocking=True)
        graph.replay()
        return tokens

    def submit(self, prompt: list[int], new_tokens: int, **sampling: Any) -> Request:
        """Queues a request. `sampling` has fields of `Sampling`."""
        if not prompt or not all(0 <= token < self.vocabulary for token in prompt):
            raise ValueError(f"prompt must be one or more tokens from 0 to {self.vocabulary - 1}")
        if not 1 <= new_tokens <= self.longest - len(prompt):
            raise ValueError(
                f"new_tokens is {new_tokens} after a prompt of {len(prompt)}, expected 1 or more, "
                f"and {self.longest} at most together. `longest` and `pages` set that limit"
            )
        self.waiting.append(Request(list(prompt), len(prompt) + new_tokens, Sampling(**sampling)))
        return self.waiting[-1]

    def schedule(self) -> dict[Request, range]:
        """Admits the requests that fit, and shares out the budget. The oldest go first, so no
        answer waits for a prompt."""
        while self.waiting and len(self.running) < self.rows:
            needed = math.ceil(self.waiting[0].limit / PAGE_SIZE)
            if needed > len(self.free_pages):
                break
            self.running.append(request := self.waiting.popleft())
            request.pages = [self.free_pages.pop() for _ in range(needed)]
        chunks, left = {}, self.budget
        for request in self.running:
            if chunk := range(request.cached, len(request.tokens))[:left]:
                chunks[request], left = chunk, left - len(chunk)
        return chunks

    def step(self) -> list[Request]:
        """Runs one batch, and returns the requests that it finished."""
        if not (chunks := self.schedule()):
            return []
        count = sum(map(len, chunks.values()))
        only_decodes = count == len(chunks) and not self.options["is_invariant"]
        # Powers of two keep the graphs few.
        size = min(1 << (count - 1).bit_length(), self.budget)
        rows, pages = min(size, self.rows), math.ceil(self.longest / PAGE_SIZE)
        batch = pack(chunks, rows if only_decodes else size, rows, pages)
        tokens = self.launch(batch._replace(offsets=None) if only_decodes else batch).tolist()
        for request, token in zip(chunks, tokens, strict=False):
            if token < 0:  # The others take their step again.
                self.release(request)
                raise FloatingPointError("a request was dropped, as its logits hold NaN")
        finished = []
        for (request, chunk), token in zip(chunks.items(), tokens, strict=False):
            request.cached = chunk.stop
            if request.cached < len(request.tokens):
                continue
            request.tokens.append(token)
            if len(request.tokens) == request.limit or token in self.ends:
                self.release(request)
                finished.append(request)
        return finished

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.free_pages += request.pages

    def run(self) -> Iterator[Request]:
        while self.waiting or self.running:
            yield from self.step()


def main(engine_class: type[Engine], device: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=40, help="the most of each answer")
    parser.add_argument("--quantize", choices=["float8_e4m3fn", "int8", "int4", "mxfp4"])
    for name, default in vars(Sampling()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    arguments = parser.parse_args()
    sampling = {name: getattr(arguments, name) for name in vars(Sampling())}
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).to(device)
    asked = {}
    try:
        engine = engine_class(model, quantize=arguments.quantize)
        del model  # The engine holds what it needs.
        for text in arguments.prompts:
            chat = [{"role": "user", "content": text}]
            prompt = (
                tokenizer.apply_chat_template(chat, add_generation_prompt=True)
                if tokenizer.chat_template
                else tokenizer(text)
            )["input_ids"]
            asked[engine.submit(prompt, arguments.tokens, **sampling)] = text, len(prompt)
    except ValueError as error:
        parser.error(str(error))
    for request in engine.run():
        text, start = asked[request]
        print(f"> {text}\n{tokenizer.decode(request.tokens[start:], skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main(Engine, "cuda" if torch.cuda.is_available() else "cpu")
