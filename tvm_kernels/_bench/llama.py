"""Llama at context 1024: a greedy decode step of the whole model, and of one layer."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import tvm_kernels as tk

from . import attention
from .attention import PAGE_SIZE
from .case import OURS, Call, Case, Contender, Inputs, Target, random
from .layer_ops import rotate
from .linear import Kind
from .rows import EPS, add_norm

HEADS = Q_HEADS, KV_HEADS, _ = 32, 8, 8
CONTEXT, VOCABULARY = 1024, 128256


@dataclass(frozen=True)
class Model:
    width: int
    hidden: int
    layers: int
    #: Of the layers' weights. The output head is always bfloat16.
    format: str | None = None

    @property
    def head_size(self) -> int:
        return self.width // Q_HEADS

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each."""
        return {
            "qkv": (sum(HEADS) * self.head_size, self.width),
            "out": (self.width, self.width),
            "gate_up": (2 * self.hidden, self.width),
            "down": (self.width, self.hidden),
        }

    @property
    def layer_bytes(self) -> int:
        return sum(Kind(self.format).bytes(0, *shape) for shape in self.matrices.values())

    def cache_bytes(self, batch: int) -> int:
        """Of a layer."""
        return attention.cache_bytes([CONTEXT] * batch, KV_HEADS, torch.bfloat16, self.head_size)


LLAMA_8B, LLAMA_1B = Model(4096, 14336, 32), Model(2048, 8192, 16)


def _matrix(outputs: int, inputs: int, format: str | None = None) -> Any:
    weight = torch.empty(outputs, inputs, dtype=torch.bfloat16, device="cuda")
    weight.normal_(std=inputs**-0.5)
    return tk.quantize_weight(weight, format) if format else weight


def _layer_inputs(model: Model, batch: int, has_products: bool = True) -> Inputs:
    """The inputs of one layer. Without products, random results stand in for its weights."""
    a = attention.paged_inputs(
        "cuda", [CONTEXT] * batch, Q_HEADS, KV_HEADS, torch.bfloat16, head_size=model.head_size
    )
    angles = random("cuda", CONTEXT, model.head_size // 2, dtype=torch.float32)
    a.cos, a.sin, a.positions = angles.cos(), angles.sin(), a.seq_lens - 1
    a.slots = a.table[:, -1] * PAGE_SIZE + PAGE_SIZE - 1
    a.x, a.residual = random("cuda", 2, batch, model.width)
    a.norms = random("cuda", 2, model.width).unbind()
    a.weights = {
        name: _matrix(*shape, model.format) if has_products else random("cuda", batch, shape[0])
        for name, shape in model.matrices.items()
    }
    return a


def _model_inputs(model: Model, batch: int) -> Inputs:
    layers = [_layer_inputs(model, batch) for _ in range(model.layers)]
    for layer in layers:
        for name in ("cos", "sin", "positions", "slots", "table", "seq_lens"):
            setattr(layer, name, getattr(layers[0], name))
    return Inputs(
        tokens=torch.randint(VOCABULARY, (batch,), device="cuda"),
        embedding=random("cuda", VOCABULARY, model.width),
        zeros=torch.zeros_like(layers[0].x),
        layers=layers,
        norm=random("cuda", model.width),
        head=_matrix(VOCABULARY, model.width),
    )


class Steps(NamedTuple):
    add_norm: Callable[[Any, Any, Any], tuple[Any, Any]]
    #: Of the layer's inputs, q, k and v: rotates, appends and attends.
    attend: Callable[[Inputs, Any, Any, Any], Any]
    project: Callable[[Any, Any], Any]
    #: Of x and the joined weight of gate and up.
    gate: Callable[[Any, Any], Any]
    choose: Callable[[Any], Any] = functools.partial(torch.argmax, dim=1)


def _layer(steps: Steps, a: Inputs, x: Any, residual: Any) -> tuple[Any, Any, Any]:
    """The next x and residual, and the result of the attention."""
    x, residual = steps.add_norm(x, residual, a.norms[0])
    qkv = steps.project(x, a.weights["qkv"]).unflatten(1, (sum(HEADS), -1))
    o = steps.attend(a, *qkv.split(HEADS, dim=1))
    x = steps.project(o.flatten(1), a.weights["out"])
    x, residual = steps.add_norm(x, residual, a.norms[1])
    return steps.project(steps.gate(x, a.weights["gate_up"]), a.weights["down"]), residual, o


def _decode_step(steps: Steps, a: Inputs) -> tuple[Any, Any]:
    """The logits, and the tokens."""
    x, residual = functional.embedding(a.tokens, a.embedding), a.zeros
    for layer in a.layers:
        x, residual, _ = _layer(steps, layer, x, residual)
    logits = steps.project(steps.add_norm(x, residual, a.norm)[0], a.head)
    return logits, steps.choose(logits)


def _attend(a: Inputs, q: Any, k: Any, v: Any) -> Any:
    q, k, v = tk.rope_append_kv(q, k, v, a.cos, a.sin, a.positions, a.k, a.v, a.slots, layout="HND")
    return tk.decode_attention(q, k, v, a.table, a.seq_lens, layout="HND")


def _gated_linear(x: Any, weight: Any) -> Any:
    hidden = weight.shape[0] // 2
    return tk.gated_linear(x, weight[:hidden], weight[hidden:])


def _attend_plainly(a: Inputs, q: Any, k: Any, v: Any) -> Any:
    q, k = (rotate(x, a.cos[a.positions], a.sin[a.positions]) for x in (q, k))
    own = Inputs(**{**vars(a), "q": q, "k": a.k.clone(), "v": a.v.clone()})
    own.k[a.table[:, -1], :, -1], own.v[a.table[:, -1], :, -1] = k, v
    return attention.expected(own).to(q.dtype)


def _dense(weight: Any) -> Any:
    return weight if isinstance(weight, torch.Tensor) else weight.dequantize(torch.bfloat16)


def _plain_gate(both: Any) -> Any:
    gate, up = both.float().chunk(2, dim=1)
    return (functional.silu(gate) * up).to(both.dtype)


def _around(project: Callable, steps: Steps, activate: Callable) -> Steps:
    """With other matrix products."""
    return steps._replace(project=project, gate=lambda x, weight: activate(project(x, weight)))


_OURS = Steps(
    tk.add_rms_norm, _attend, tk.linear, _gated_linear, lambda x: tk.sample(x, 0, temperature=0)
)


def _ours_around(project: Callable) -> Steps:
    return _around(project, _OURS, lambda both: tk.gated_activation(*both.chunk(2, dim=1)))


def _plain(project: Callable) -> Steps:
    return _around(project, Steps(add_norm, _attend_plainly, project, project), _plain_gate)


def _dense_product(x: Any, weight: Any) -> Any:
    return functional.linear(x, _dense(weight))


def _step_with_cublas(a: Inputs) -> Call:
    layers = [
        Inputs(**{**vars(layer), "weights": {n: _dense(w) for n, w in layer.weights.items()}})
        for layer in a.layers
    ]
    dense = Inputs(**{**vars(a), "layers": layers})
    return functools.partial(_decode_step, _ours_around(functional.linear), dense)


def _are_greedy(_: Inputs, results: tuple[Any, Any]) -> bool:
    logits, tokens = results
    return torch.equal(logits.gather(1, tokens.long()[:, None])[:, 0], logits.amax(1))


def _model_case(name: str, model: Model, batch: int, at_least: float) -> Case:
    layer_bytes = model.layer_bytes + model.cache_bytes(batch)
    return Case(
        "decode step",
        f"{name}, batch {batch}",
        "cuda",
        make=functools.partial(_model_inputs, model, batch),
        expected=functools.partial(_decode_step, _plain(_dense_product)),
        is_plausible=_are_greedy,
        contenders={
            OURS: lambda a: functools.partial(_decode_step, _OURS, a),
            "with cuBLAS": _step_with_cublas,
        },
        bytes=model.layers * layer_bytes + Kind().bytes(0, VOCABULARY, model.width),
        targets=(Target("ceiling", at_least),),
        ceiling="read",
        tolerance=0.05,  # Both sides round a few hundred times in a row.
        clock="one graph",
    )


def _flashinfer(decode: Contender, project: Callable, a: Inputs) -> Steps:
    import flashinfer

    run_decode, table = decode(a), torch.cat([a.cos, a.sin], dim=1)
    sequences = torch.arange(len(a.x) + 1, dtype=torch.int32, device="cuda")
    pages = (a.pages, sequences * a.table.shape[1], torch.full_like(a.seq_lens, PAGE_SIZE))
    owners = sequences[:-1]

    def add_norm(x: Any, residual: Any, weight: Any) -> Any:
        flashinfer.norm.fused_add_rmsnorm(x, residual, weight, EPS, True)
        return x, residual

    def attend(a: Inputs, q: Any, k: Any, v: Any) -> Any:
        a.q, k = flashinfer.rope.apply_rope_with_cos_sin_cache(
            a.positions, q.flatten(1), k.flatten(1), q.shape[2], table
        )
        a.q = a.q.view(q.shape)
        flashinfer.append_paged_kv_cache(
            k.view(v.shape), v, owners, a.positions, (a.k, a.v), *pages, "HND"
        )
        return run_decode()

    activate = functools.partial(flashinfer.silu_and_mul, enable_pdl=True)
    return _around(project, Steps(add_norm, attend, project, project), activate)


def _layer_case(batch: int, has_products: bool, *targets: Target) -> Case:
    project = functional.linear if has_products else lambda _, result: result

    def contender(steps_for: Callable[[Inputs], Steps]) -> Contender:
        def prepare(a: Inputs) -> Call:
            # FlashInfer works in place.
            a = Inputs(**{**vars(a), "x": a.x.clone(), "residual": a.residual.clone()})
            steps = steps_for(a)
            return lambda: _layer(steps, a, a.x, a.residual)[0 if has_products else 2]

        return prepare

    ours = _OURS if has_products else _ours_around(project)
    peers = {
        name: contender(functools.partial(_flashinfer, decode, project))
        for name, decode in attention.PAGED_PEERS.items()
    }
    return Case(
        "layer",
        f"Llama-3-8B, batch {batch}" + ", with matrix products" * has_products,
        "cuda",
        make=functools.partial(_layer_inputs, LLAMA_8B, batch, has_products),
        expected=lambda a: contender(lambda _: _plain(project))(a)(),
        contenders={OURS: contender(lambda _: ours), **peers},
        bytes=LLAMA_8B.cache_bytes(batch) + LLAMA_8B.layer_bytes * has_products,
        targets=targets,
        tolerance=0.02,
    )


def cases() -> Iterator[Case]:
    yield _model_case("Llama-3-8B", LLAMA_8B, 1, 0.9)
    yield _model_case("Llama-3-8B", LLAMA_8B, 32, 0.85)
    yield _model_case("Llama-3.2-1B", LLAMA_1B, 1, 0.8)
    yield _model_case("Llama-3.2-1B", LLAMA_1B, 32, 0.8)
    yield _model_case("Llama-3-8B with int4 layers", replace(LLAMA_8B, format="int4"), 1, 0.7)
    yield _layer_case(1, False, Target("peers", 1.2))
    yield _layer_case(32, False, Target("peers", 1.05))
    yield _layer_case(1, True)
    yield _layer_case(32, True)
