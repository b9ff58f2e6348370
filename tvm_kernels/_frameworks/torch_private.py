"""Every private name of PyTorch's that we use. Any release may drop one, which must cost only
speed, or else give an error."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


def find(module: str, name: str) -> Any:
    """None if it is not there."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None


def _find_watchers() -> tuple[Callable[[], Any], ...] | None:
    names = ("_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing")
    plain = [find("torch._C", name) for name in names]
    includes = find("torch._C", "_dispatch_tls_is_dispatch_key_included")
    key = getattr(find("torch._C", "DispatchKey"), "PreDispatch", None)
    if any(part is None for part in (*plain, includes, key)) or not HAS_TANGENT_LEVEL:
        return None
    return (*plain, functools.partial(includes, key))


HAS_TANGENT_LEVEL = hasattr(forward_ad, "_current_level")

#: Each tells whether a mode, a transform or a tracer has to see every operator of this thread.
#: None if that cannot be known.
WATCHERS = _find_watchers()

#: Takes a sequence of tensors.
increment_version = find("torch._C", "_increment_version") or torch.autograd.graph.increment_version

#: Takes (bias, x, weight.T). With `use_gelu`, cuBLAS applies GELU by tanh to its sums. Or None.
addmm_activation = find("torch", "_addmm_activation")

#: Each is true while a hook on all modules may be registered.
GLOBAL_HOOKS = getattr(torch.nn.modules.module, "_global_forward_hooks", True)
GLOBAL_PRE_HOOKS = getattr(torch.nn.modules.module, "_global_forward_pre_hooks", True)


def may_have_tangents() -> bool:
    return HAS_TANGENT_LEVEL and forward_ad._current_level >= 0


def watching_keys() -> tuple[int, ...]:
    """The dispatch keys of tracers and transforms, if they can be known."""
    parse = find("torch._C", "_dispatch_key_parse")
    names = "Tracer PreDispatch FuncTorchDynamicLayerFrontMode FuncTorchDynamicLayerBackMode"
    return tuple(int(parse(name)) for name in names.split()) if parse else ()


def quick_allocator(device_type: str) -> Any:
    """What Inductor's code calls with (shape, strides, dtype), in half the time of `empty`."""
    guards = getattr(find("torch._C", "_dynamo"), "guards", None)
    return getattr(guards, f"_empty_strided_{device_type}", None)


def example_value(value: Any) -> Any:
    """What a symbolic number is in the traced example, or None. Reading it adds no guard."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    return getattr(getattr(value, "node", None), "hint", None)


@functools.cache
def give_inductor_storage_offsets() -> bool:
    """Inductor rebuilds a written view from its base, but has no lowering for a symbolic offset,
    and takes it as 0: a write to `kv[:, 1]` would land on `kv[:, 0]`. False if it gets none."""
    register_lowering = find("torch._inductor.lowering", "register_lowering")
    state = find("torch._inductor.virtualized", "V")
    if register_lowering is None or state is None:
        return False

    @register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
    def storage_offset(_: Any) -> Any:
        offset = state.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    return True
