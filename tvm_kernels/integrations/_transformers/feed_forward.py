"""Linear layers, activations, and the gated MLPs that are made of them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import functional

from ... import gated_activation, gated_linear, linear, nn
from .. import _speed
from .._guards import is_autocast, is_dense, is_hosts, is_watched, needs_gradient, serves
from .._swap import subclass_of
from .probe import Recorder, agree, noise, probe, run, takes_one_input, wide_noise

FORMULAS: dict[str, Callable[[Any], Any]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "sigmoid": torch.sigmoid,
}

#: The children that give the gate and the up, apart or as halves, and the one that follows.
_LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("w1", "w3", "w2"),
    ("wi_0", "wi_1", "wo"),
)

_PATCHED_LINEAR, _LINEAR_FORWARD = subclass_of(torch.nn.Linear), torch.nn.Linear.forward


def _is_plain(x: Any) -> bool:
    return is_dense(x) and serves(x) and x.ndim > 0 and not is_autocast(x)


def linear_forward(layer: Any, x: Any = None, **_: Any) -> Any:
    weight, bias = layer.weight, layer.bias
    if not (_is_plain(x) and is_dense(weight) and serves(x, weight, bias)):
        return NotImplemented
    # A wrong width gets the error that callers of PyTorch expect.
    is_ours = x.shape[-1] == weight.shape[1] and _speed.wins_linear(x, weight)
    return linear(x, weight, bias) if is_ours else NotImplemented


def _are_products(module: Any, names: Iterable[str], dtype: Any) -> bool:
    """Whether a call of each of these children is `_product`, and nothing more."""
    if torch.nn.Linear.forward is not _LINEAR_FORWARD:
        return False
    children, has_gradients = module._modules, torch.is_grad_enabled()
    for name in names:
        layer = children[name]
        parameters = layer._parameters
        if is_watched(layer) or "bias" not in parameters:
            return False
        if type(layer) is _PATCHED_LINEAR:
            weight = parameters.get("weight")
            if not is_dense(weight) or weight.dtype != dtype:
                return False
        elif type(layer) is not nn.Linear or "weight" in parameters:
            return False
        if has_gradients and needs_gradient(*parameters.values()):
            return False
    return True


def _weight_of(layer: Any) -> Any:
    weight = layer._parameters.get("weight")
    return layer.weight if weight is None else weight


def _product(layer: Any, x: Any) -> Any:
    return linear(x, _weight_of(layer), layer._parameters["bias"])


def _call(layer: Any, x: Any) -> Any:
    return layer(x)


def projector(module: Any, names: Iterable[str], x: Any) -> Callable[[Any, Any], Any]:
    """It gives `layer(y)` for these children, and any y with the rows of x, which must be plain.

    In a decode step, which the host bounds, it spares each layer its checks and its module's call.
    """
    is_direct = is_dense(x) and _speed.wins_any_linear(x) and _are_products(module, names, x.dtype)
    return _product if is_direct else _call


@probe
def activation_of(module: Any) -> str | None:
    holds_some = module._modules or module._parameters or module._buffers
    if holds_some or not (is_hosts(module) and takes_one_input(module)):
        return None
    x = wide_noise(2, 3, 64)
    theirs = run(module, x.clone())
    return next(name for name, formula in FORMULAS.items() if agree(theirs, formula(x)))


@probe
def takes_several_steps(activation: Any) -> bool:
    """As GPT-2's GELU, which is eight kernels. One that PyTorch does in one is left to it."""
    with torch.enable_grad():
        last = run(activation, noise(4).requires_grad_()).grad_fn
    return any(step.next_functions for step, _ in last.next_functions if step is not None)


def activation_forward(kind: str, _module: Any, x: Any = None, **_: Any) -> Any:
    if not serves(x) or is_autocast(x):
        return NotImplemented
    return gated_activation(x, activation=kind)


@dataclasses.dataclass(frozen=True)
class GatedMlp:
    #: The names of its children.
    inputs: tuple[str, ...]
    output: str
    activation: str
    #: The activation's child first, then any dropout.
    fused: tuple[str, ...]
    has_dropout: bool
    casts_to_output: bool

    def __call__(self, mlp: Any, x: Any = None, **_: Any) -> Any:
        if x is None or (self.has_dropout and mlp.training):
            return NotImplemented
        return self.added_to(None, mlp, x)

    def added_to(self, residual: Any, mlp: Any, x: Any) -> Any:
        """`residual` is None, or has the shape of x. With one, grad mode is off."""
        children, output = mlp._modules, mlp._modules[self.output]
        hidden = self._in_one_pass(mlp, x)
        if hidden is not None and not self.casts_to_output:
            project = projector(mlp, (self.output,), hidden)
            is_row = residual is not None and residual.dtype == x.dtype and _speed.has_one_row(x)
            if is_row and project is _product and output._parameters["bias"] is None:
                # It can stand for the bias, which saves a launch.
                return linear(hidden, _weight_of(output), residual.view(-1))
            y = project(output, hidden)
        else:
            hidden = self._in_steps(children, x) if hidden is None else hidden
            weight: Any = output.weight if self.casts_to_output else None
            if torch.is_tensor(weight) and weight.is_floating_point():
                hidden = hidden.to(weight.dtype)
            y = output(hidden)
        return y if residual is None else residual + y

    def _in_steps(self, children: dict[str, Any], x: Any) -> Any:
        parts = [children[name](x) for name in self.inputs]
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
        if serves(gate, up):
            return gated_activation(gate, up, activation=self.activation, rounding="stepwise")
        return children[self.fused[0]](gate) * up

    def _in_one_pass(self, mlp: Any, x: Any) -> Any:
        if not (_is_plain(x) and _are_products(mlp, self.inputs, x.dtype)):
            return None
        first, last = mlp._modules[self.inputs[0]], mlp._modules[self.inputs[-1]]
        if first._parameters["bias"] is not None or last._parameters["bias"] is not None:
            return None
        gate, up = _weight_of(first), _weight_of(last)
        if is_dense(gate) and not _speed.wins_gated_linear(x):
            return None
        if len(self.inputs) == 1:
            if not is_dense(gate):  # A cut can copy the scales.
                return None
            gate, up = gate.chunk(2)
        return gated_linear(x, gate, up, activation=self.activation)


def parts_of_mlp(module: Any) -> tuple[tuple[str, ...], list[str]] | None:
    """The names of its layers, and of its other children: the activation, then any dropout."""
    children = module._modules
    layers = next((names for names in _LAYOUTS if {*names} <= {*children}), None)
    others = [name for name in children if name not in (layers or ())]
    dropouts = [name for name in others if type(children[name]) is torch.nn.Dropout]
    others = [name for name in others if name not in dropouts]
    return (layers, others + dropouts) if layers and len(others) == 1 else None


@probe
def gated_mlp_of(module: Any, layers: tuple[str, ...], others: list[str]) -> GatedMlp | None:
    *inputs, output = layers
    activation = activation_of(getattr(module, others[0]))
    if activation is None or not takes_one_input(module):
        return None
    x, gate, up = noise(2, 3, 8), wide_noise(2, 3, 32), wide_noise(2, 3, 32)
    parts = (gate, up) if len(inputs) == 2 else (torch.cat([gate, up], -1),)
    members = {n: Recorder(y) for n, y in zip(layers, (*parts, wide_noise(2, 3, 8)), strict=True)}
    last = members[output]
    last.weight = noise(1, dtype=torch.float64)
    steps = dict.fromkeys(others, lambda y: y) | {others[0]: FORMULAS[activation]}

    def is_gated(training: bool) -> bool:
        result = run(module, x.clone(), **members, **steps, training=training)
        return (
            all(torch.equal(members[name].args[0], x) for name in inputs)
            and agree(last.args[0], FORMULAS[activation](gate) * up)
            and torch.equal(result, last.result)
        )

    if not is_gated(training=False):
        return None
    has_dropout = len(others) > 1 or not is_gated(training=True)
    casts = last.args[0].dtype == torch.float64
    return GatedMlp(tuple(inputs), output, activation, tuple(others), has_dropout, casts)
