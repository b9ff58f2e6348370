"""The experts of a sparse block, and its router."""

import dataclasses
import inspect
import itertools
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils import parametrize

from ... import linear, moe_experts, moe_route
from .. import _speed
from .._guards import are_plain, is_autocast, is_dense, needs_gradient, serves
from .._swap import host_class
from .feed_forward import FORMULAS, activation_of
from .probe import Recorder, agree, noise, probe, run, stand_in, takes_one_input, wide_noise

_LAYERS = ("gate_up_proj", "down_proj")


def _gated(activation: str, gate: Any, up: Any) -> Any:
    if activation != "gpt_oss":
        return FORMULAS[activation](gate) * up
    return (up.clamp(-7, 7) + 1) * FORMULAS["quick_gelu"](gate.clamp(max=7))


def local_ids(ids: Any, count: int) -> Any:
    """Under expert parallelism, transformers gives the id `count` to those of other ranks."""
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    return ids.masked_fill(ids == count, -1) if is_shared else ids


@dataclasses.dataclass(frozen=True)
class Experts:
    """A module that holds `gate_up_proj` and `down_proj` for all experts."""

    activation: str
    is_transposed: bool
    is_interleaved: bool
    #: Llama 4's takes no ids, but a run of rows for each expert.
    is_dense: bool

    def halves(self, both: Any) -> tuple[Any, Any]:
        """The gate's and the up's part of `[E, 2 I, ...]`."""
        if self.is_interleaved:
            return both[:, ::2], both[:, 1::2]
        return both[:, : both.shape[1] // 2], both[:, both.shape[1] // 2 :]

    def layers(self, module: Any) -> tuple[Any, Any, Any]:
        both, down = module.gate_up_proj, module.down_proj
        both, down = (both.mT, down.mT) if self.is_transposed else (both, down)
        return *self.halves(both), down

    def biases(self, module: Any) -> dict[str, Any]:
        if (both := getattr(module, "gate_up_proj_bias", None)) is None:
            return {}
        gate, up = self.halves(both)
        return {"gate_bias": gate, "up_bias": up, "down_bias": module.down_proj_bias}

    def takes(self, module: Any, x: Any) -> bool:
        if parametrize.is_parametrized(module):  # As by LoRA. Each read would compute a weight.
            return False
        # A replica holds its tensors as plain attributes.
        tensors = [module.gate_up_proj, module.down_proj, *self.biases(module).values()]
        return (
            all(is_dense(tensor) for tensor in tensors)
            and serves(x, *tensors)
            and _speed.wins_experts(x)
            and not is_autocast(x)
        )

    def apply(self, module: Any, x: Any, ids: Any, weights: Any) -> Any:
        gate, up, down = self.layers(module)
        options = self.biases(module) | {"activation": self.activation}
        return moe_experts(x, gate, up, down, weights, ids, weight_input=self.is_dense, **options)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 3 or not self.takes(module, args[0]) or needs_gradient(args[2]):
            return NotImplemented
        x, ids, weights = args
        return self.apply(module, x, local_ids(ids, len(module.down_proj)), weights)


def holds_experts(module: Any) -> bool:
    return all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in _LAYERS)


@probe
def experts_of(module: Any) -> Experts | None:
    forward = inspect.unwrap(host_class(module).forward)  # Not whichever the config selects.
    count, hidden, inner = len(module.down_proj), 8, 6
    is_dense = takes_one_input(module)
    is_transposed = getattr(module, "is_transposed", is_dense)
    shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
    tensors = {
        n: noise(count, *s).mT if is_transposed else noise(count, *s) for n, s in shapes.items()
    }
    if is_transposed:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    if "down_proj_bias" in module._parameters:
        tensors |= {f"{name}_bias": noise(count, shape[0]) for name, shape in shapes.items()}
    if {*tensors} != {*module._parameters} or len(module.gate_up_proj) != count:
        return None
    kinds = {name: activation_of(child) for name, child in module._modules.items()}
    steps = {name: FORMULAS[str(kind)] for name, kind in kinds.items()}
    twin = stand_in(module, **tensors, **steps, hidden_size=hidden)
    twin._parameters.update(tensors)

    ids = torch.arange(count)[:, None] if is_dense else torch.randint(count, (9, 2))
    x, weights = wide_noise(len(ids), hidden), torch.ones(count, 1) if is_dense else noise(9, 2)
    theirs = forward(twin, x) if is_dense else forward(twin, x, ids, weights)

    def formula(form: Experts) -> Any:
        (gate, up, down), biases = form.layers(twin), form.biases(twin)

        def layer(name: str, weight: Any, rows: Any) -> Any:
            return (weight[ids] @ rows[..., None])[..., 0] + (biases[name][ids] if biases else 0)

        parts = layer("gate_bias", gate, x[:, None]), layer("up_bias", up, x[:, None])
        return (layer("down_bias", down, _gated(form.activation, *parts)) * weights[..., None]).sum(
            1
        )

    choices = itertools.product([*kinds.values()] or ["gpt_oss", *FORMULAS], (False, True))
    forms = (Experts(str(kind), is_transposed, order, is_dense) for kind, order in choices)
    return next(form for form in forms if agree(theirs, formula(form), 1e-3))


@dataclasses.dataclass(frozen=True)
class DenseBlock:
    """Llama 4's sparse block, which runs every expert on every token, mostly on zeros."""

    #: None if the experts are quantised.
    experts: Experts | None
    #: The classes of the experts' children, whose work it also does.
    within: dict[str, type]

    def forward(self, block: Any, x: Any = None, **_: Any) -> Any:
        if not serves(x) or torch.is_grad_enabled():
            return NotImplemented
        if self.experts is not None and not self.experts.takes(block.experts, x):
            return NotImplemented
        if not are_plain(block.experts, self.within):
            return NotImplemented
        x = x.reshape(-1, x.shape[-1])
        scores, logits = block.router(x)
        # A hook on the router may have chosen more experts.
        weights, ids = scores.topk(scores.shape[1] if block.router._forward_hooks else block.top_k)
        if self.experts is None:
            routed = block.experts.forward(x, ids, weights)
        else:
            routed = self.experts.apply(block.experts, x, ids, weights)
        return block.shared_expert(x) + routed, logits


@probe
def is_dense_block(block: Any) -> bool:
    x, scores, logits = noise(1, 5, 8), noise(5, 3), noise(5, 3)
    experts, shared = Recorder(noise(15, 8)), Recorder(noise(5, 8))
    members = {"router": Recorder((scores, logits)), "experts": experts, "shared_expert": shared}
    result, returned = run(block, x, **members, hidden_dim=8)
    return (
        agree(experts.args[0], (scores.T[..., None] * x).flatten(0, 1))
        and agree(result, shared.result + experts.result.view(3, 5, 8).sum(0))
        and returned is logits
        and takes_one_input(block)
        and block.top_k == block.router.top_k
    )


@dataclasses.dataclass(frozen=True)
class Router:
    """A module that gives `(logits, weights, ids)`, or those in reverse."""

    scoring: str
    renormalizes: bool
    #: The names of its settings, by those of `moe_route`.
    settings: dict[str, str]
    #: Beside a 16-bit x. Otherwise they have x's dtype.
    has_float32_logits: bool = False
    has_float32_weights: bool = False
    #: The step through its results: 1 or -1.
    order: int = 1

    def forward(self, router: Any, x: Any = None, **_: Any) -> Any:
        weight, bias = router.weight, getattr(router, "bias", None)
        if not (is_dense(weight) and serves(x, weight, bias)) or is_autocast(x) or router.training:
            return NotImplemented
        x = x.reshape(-1, x.shape[-1])
        dtype = torch.float32 if self.has_float32_logits else x.dtype
        if _speed.wins_linear(x, weight):
            logits = linear(x, weight, bias, out_dtype=dtype)
        else:
            logits = functional.linear(
                *(t if t is None else t.to(dtype) for t in (x, weight, bias))
            )
        options = {ours: getattr(router, theirs) for ours, theirs in self.settings.items()}
        weights, ids = moe_route(
            logits, router.top_k, scoring=self.scoring, renormalize=self.renormalizes, **options
        )
        weights = weights if self.has_float32_weights else weights.to(x.dtype)
        return (logits, weights, ids.long())[:: self.order]

    def formula(self, router: Any, logits: Any) -> Any:
        """The weight of every expert, which is 0 unless it is chosen."""
        given = {ours: getattr(router, theirs) for ours, theirs in self.settings.items()}
        scores = logits.softmax(-1) if self.scoring == "softmax" else logits.sigmoid()
        merits = scores + given.get("bias", 0)
        if "groups" in given:
            groups = merits.unflatten(1, (given["groups"], -1))
            sums = groups.topk(2 if "bias" in given else 1).values.sum(-1, keepdim=True)
            is_out = sums < sums.topk(given["top_groups"], 1).values[:, -1:]
            merits = groups.masked_fill(is_out, -torch.inf).flatten(1)
        scores = scores * (merits >= merits.topk(router.top_k).values[:, -1:])
        return (
            scores
            / (scores.sum(1, keepdim=True) if self.renormalizes else 1)
            * given.get("scale", 1)
        )


@probe
def router_of(module: Any) -> Router | None:
    count, hidden = module.weight.shape
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    tensors = {name: noise(*tensor.shape) / 4 for name, tensor in own.items()}
    tensors["weight"] *= 4 / hidden**0.5
    if count > 1024 or module.top_k > 32 or not takes_one_input(module):
        return None
    x, twin = noise(32, hidden), stand_in(module, **tensors)
    results = run(module, x, **tensors)
    order = 1 if results[0].is_floating_point() else -1
    logits, weights, ids = results[::order]
    if not agree(logits, functional.linear(x, tensors["weight"], tensors.get("bias"))):
        return None
    theirs = torch.zeros_like(logits).scatter(1, ids, weights)

    names = {"bias": "e_score_correction_bias", "scale": "routed_scaling_factor"}
    plain = {ours: name for ours, name in names.items() if getattr(twin, name, None) is not None}
    settings = [plain]
    if (getattr(module, "num_group", None) or 1) > 1:
        settings.append(plain | {"groups": "num_group", "top_groups": "topk_group"})
    choices = itertools.product(("softmax", "sigmoid"), (True, False), settings[::-1])
    form = next(f for c in choices if agree(theirs, (f := Router(*c)).formula(twin, logits)))
    narrow = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    logits, weights, _ = run(module, x[:1].bfloat16(), **narrow)[::order]
    return dataclasses.replace(
        form,
        has_float32_logits=logits.dtype == torch.float32,
        has_float32_weights=weights.dtype == torch.float32,
        order=order,
    )
