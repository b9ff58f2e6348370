"""When this library may stand in for a host's code."""

import inspect
from typing import Any

import torch

from .._frameworks.torch_private import GLOBAL_HOOKS, GLOBAL_PRE_HOOKS

ACTIVATIONS = (torch.float16, torch.bfloat16, torch.float32)

# transformers decorates its layers with `kernels`, where that is installed.
_HOSTS = ("torch", "transformers", "kernels", "diffusers")


def class_in(package: str, module: Any) -> str | None:
    """The name of a module's exact class, if that is one of `package`'s own."""
    return type(module).__name__ if type(module).__module__.startswith(f"{package}.") else None


def is_hosts(module: Any) -> bool:
    return type(module).__module__.partition(".")[0] in ("torch", "transformers")


def is_from_a_host(function: Any) -> bool:
    """With all its decorators. `functools.wraps` copies `__module__`, but not the globals."""
    if not inspect.isfunction(function):
        return False
    if function.__globals__.get("__name__", "").partition(".")[0] not in _HOSTS:
        return False
    return not hasattr(function, "__wrapped__") or is_from_a_host(function.__wrapped__)


def are_plain(module: Any, children: dict[str, Any]) -> bool:
    """Whether each child still has its class, and nothing would notice that it is not called."""
    if GLOBAL_HOOKS or GLOBAL_PRE_HOOKS:
        return False
    for name, kind in children.items():
        child = module._modules.get(name)
        if type(child) is not kind or "forward" in child.__dict__:
            return False
        if child._forward_hooks or child._forward_pre_hooks:
            return False
    return True


def is_watched(module: Any) -> bool:
    """Whether anything would notice that `module` is not called."""
    if GLOBAL_HOOKS or GLOBAL_PRE_HOOKS or "forward" in module.__dict__:
        return True
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled(module: Any) -> bool:
    """By its own `compile`."""
    return "_compiled_call_impl" in module.__dict__


def is_result_watched(module: Any) -> bool:
    """Whether a user's hook or wrapper sees what `module` returns."""
    if GLOBAL_HOOKS or "forward" in module.__dict__:
        return True
    # transformers leaves its recorders in place for good. They read only what the call asks for.
    return any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for hook in module._forward_hooks.values()
    )


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_dense(weight: Any) -> bool:
    """Not a subclass, such as a shard or another library's quantised tensor."""
    return type(weight) is torch.nn.Parameter or type(weight) is torch.Tensor


def is_autocast(x: Any) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def serves(x: Any, *alike: Any) -> bool:
    """Whether the operators take `x`, each of `alike` is None or of its dtype and device, and none
    needs a gradient. The proxy of a symbolic trace is not a tensor."""
    if not isinstance(x, torch.Tensor):
        return False
    dtype, device = x.dtype, x.device
    if dtype not in ACTIVATIONS or not (x.is_cuda or x.is_cpu):
        return False
    for other in alike:
        if other is not None and (other.dtype != dtype or other.device != device):
            return False
    return not (torch.is_grad_enabled() and needs_gradient(x, *alike))
