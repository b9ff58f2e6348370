"""Continuous batching over a paged cache, for a Llama-style model.

transformers does the prefill and PyTorch the matrix products. On a GPU, a decode step is one replay
of a CUDA graph, whichever requests are running.
"""

import argparse
import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import tvm_kernels as tk

PAGE_SIZE = 16
PROMPTS = ("What is the capital of France?", "Count to five.", "Why is the sky blue?", "Hi!")


def gather_weights(model: Any, longest: int) -> dict[str, Any]:
    def joined(parent: Any, *names: str) -> torch.Tensor:
        return torch.cat([getattr(parent, f"{name}_proj").weight for name in names]).T

    body, embedding = model.model, model.model.embed_tokens.weight
    tables = body.rotary_emb(
        embedding.float()[:1], torch.arange(longest, device=model.device)[None]
    )
    layers = [
        {
            "norms": (layer.input_layernorm.weight, layer.post_attention_layernorm.weight),
            "qkv": joined(layer.self_attn, "q", "k", "v"),
            "out": joined(layer.self_attn, "o"),
            "gate_up": joined(layer.mlp, "gate", "up"),
            "down": joined(layer.mlp, "down"),
        }
        for layer in body.layers
    ]
    angles = [table[0].chunk(2, dim=1)[0] for table in tables]
    return {
        "embedding": embedding,
        "angles": angles,
        "layers": layers,
        "norm": body.norm.weight,
        "head": model.lm_head.weight.T,
    }


def decode_step(eps: float, weights: Any, caches: Any, state: Any) -> tuple[Any, Any]:
    """The next logits of every row, and the caches. It runs on PyTorch and JAX arrays alike."""
    tokens, positions, slots, lengths, page_table = *state[:, :4].T, state[:, 4:]
    update, residual, updated = weights["embedding"][tokens], weights["zeros"], []
    for layer, cache in zip(weights["layers"], caches, strict=True):
        x, residual = tk.add_rms_norm(update, residual, layer["norms"][0], eps)
        heads, size = cache[0].shape[2:]
        qkv = (x @ layer["qkv"]).reshape(len(x), -1, size)
        q, k, v = qkv[:, : -2 * heads], qkv[:, -2 * heads : -heads], qkv[:, -heads:]
        q, *cache = tk.rope_append_kv(q, k, v, *weights["angles"], positions, *cache, slots)
        o = tk.decode_attention(q, *cache, page_table, lengths).reshape(len(x), -1)
        x, residual = tk.add_rms_norm(o @ layer["out"], residual, layer["norms"][1], eps)
        both, hidden = x @ layer["gate_up"], len(layer["down"])
        update = tk.gated_activation(both[:, :hidden], both[:, hidden:]) @ layer["down"]
        updated.append(cache)
    return tk.add_rms_norm(update, residual, weights["norm"], eps)[0] @ weights["head"], updated


@dataclass
class Request:
    tokens: list[int]
    limit: int  # Of the prompt and the answer together.
    pages: list[int] = field(default_factory=list)

    def slot(self, position: int) -> int:
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


class Engine:
    @torch.no_grad()
    def __init__(self, model: Any, rows: int = 3, pages: int = 64, longest: int = 256) -> None:
        config = model.config
        self.model, self.longest = model, min(longest, pages * PAGE_SIZE)
        self.weights = gather_weights(model, longest)
        # The residual stream starts from these, and so is float32 whatever the model's dtype.
        self.weights["zeros"] = torch.zeros(rows, config.hidden_size, device=model.device)
        shape = (
            config.num_hidden_layers,
            2,
            pages,
            PAGE_SIZE,
            config.num_key_value_heads,
            config.head_dim,
        )
        self.caches = [list(pair) for pair in self.weights["norm"].new_zeros(shape)]
        self.free_pages, self.waiting, self.running = list(range(pages)), collections.deque(), []
        # A row holds a request's token, position, slot, length and pages. An idle one has no slot.
        self.idle = torch.tensor(
            [[0, 0, -1, 0] + [0] * -(-longest // PAGE_SIZE)] * rows, dtype=torch.int32
        )
        self.decode = self.prepare_decode()

    def prepare_decode(self) -> Callable[[torch.Tensor], torch.Tensor]:
        def step(state: torch.Tensor) -> torch.Tensor:
            return decode_step(self.model.config.rms_norm_eps, self.weights, self.caches, state)[0]

        if self.model.device.type != "cuda":
            return step
        recorded, graph = self.idle.to(self.model.device), torch.cuda.CUDAGraph()
        step(recorded)  # cuBLAS sets itself up at its first call.
        # Other threads, such as those of JAX, may go on using the GPU.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            logits = step(recorded)

        def replay(state: torch.Tensor) -> torch.Tensor:
            recorded.copy_(state)
            graph.replay()
            return logits

        return replay

    def submit(self, prompt: list[int], new_tokens: int) -> Request:
        if not prompt or new_tokens < 1 or len(prompt) + new_tokens > self.longest:
            raise ValueError(
                f"a request has a prompt and an answer, of {self.longest} tokens at most"
            )
        self.waiting.append(Request(list(prompt), len(prompt) + new_tokens))
        return self.waiting[-1]

    def store(self, layer: int, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        tk.append_kv(*self.caches[layer], k, v, slots)

    def prefill(self, request: Request) -> None:
        cache = transformers.DynamicCache()
        prompt = torch.tensor([request.tokens], device=self.model.device)
        logits = self.model(prompt, None, None, cache, use_cache=True).logits
        slots = prompt.new_tensor([request.slot(i) for i in range(len(request.tokens))])
        for i, layer in enumerate(cache.layers):
            self.store(i, layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1), slots)
        request.tokens.append(int(logits[0, -1].argmax()))

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Adds a token to each running request, admits those that fit, and returns the finished."""
        if self.running:
            state = self.idle.clone()
            for row, r in zip(state, self.running, strict=False):
                last = len(r.tokens) - 1
                row[: 4 + len(r.pages)] = torch.tensor(
                    [r.tokens[last], last, r.slot(last), last + 1, *r.pages]
                )
            for request, token in zip(
                self.running, self.decode(state).argmax(-1).tolist(), strict=False
            ):
                request.tokens.append(token)
        while self.waiting and len(self.running) < len(self.idle):
            needed = -(-self.waiting[0].limit // PAGE_SIZE)
            if needed > len(self.free_pages):
                break
            self.running.append(request := self.waiting.popleft())
            request.pages = [self.free_pages.pop() for _ in range(needed)]
            self.prefill(request)
        end = self.model.config.eos_token_id
        finished = [r for r in self.running if len(r.tokens) == r.limit or r.tokens[-1] == end]
        for request in finished:
            self.running.remove(request)
            self.free_pages += request.pages
        return finished

    def run(self) -> Iterator[Request]:
        while self.waiting or self.running:
            yield from self.step()


def main(engine_class: type[Engine], device: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    engine = engine_class(transformers.LlamaForCausalLM.from_pretrained(arguments.model).to(device))
    for prompt in arguments.prompts:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )
        engine.submit(chat["input_ids"], arguments.tokens)
    for request in engine.run():
        print(
            tokenizer.decode(request.tokens, skip_special_tokens=True).partition("\nuser\n")[2],
            end="\n\n",
        )


if __name__ == "__main__":
    main(Engine, "cuda" if torch.cuda.is_available() else "cpu")
