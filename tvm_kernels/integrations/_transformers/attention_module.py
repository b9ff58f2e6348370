"""An attention module: its class's own forward, with our functions behind its global names."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from .._guards import class_in
from .._patch import HOOKED, Patch, obstacle
from .._rebind import family_of, in_front_of, own_function, uses, with_globals
from .._swap import host_class, is_wrapped
from . import attention, growth, rotation
from .fused import Fused, fused_of

_CACHE_NAMES = ("cache", "past_key_values", "layer_past")


def is_attention(module: Any) -> bool:
    if not class_in("transformers.models", module):
        return False
    forward = host_class(module).forward
    return inspect.isfunction(inspect.unwrap(forward)) and uses(forward, "ALL_ATTENTION_FUNCTIONS")


@dataclasses.dataclass(frozen=True)
class _Forward:
    rebound: Callable[..., Any]
    cache_name: str
    fused: Fused | None

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.fused is not None and len(args) <= 1:
            result = self.fused.forward(
                module, args[0] if args else kwargs.get("hidden_states"), kwargs
            )
            if result is not NotImplemented:
                return result
        if growth.may_grow(cache := kwargs.get(self.cache_name)):
            kwargs[self.cache_name] = growth.Growing(cache)
        return self.rebound(module, *args, **kwargs)


class AttentionPatcher:
    """For one call of `patch`, as the modelling files may have changed by the next."""

    def __init__(self, changes: Patch, modules: list[Any]) -> None:
        self._changes = changes
        #: The ids of the modules that `Fused` serves.
        self.fused: set[int] = set()
        self._attentions = functools.cache(attention.Attentions)
        self._rotation_of = functools.cache(rotation.rotation_of)
        self._rebound = functools.cache(self._rebind)
        embeddings = [m for m in modules if any(n.endswith("inv_freq") for n in m._buffers)]
        self._tables = [
            (type(getattr(embedding, "config", None)), table)
            for embedding in embeddings
            for table in rotation.tables_of(embedding)
        ]

    def _rebind(self, forward: Any, rotations: tuple[tuple[str, Any], ...]) -> Any:
        family = family_of(forward)
        names: dict[str, Any] = {n: in_front_of(family, n, form.rotate) for n, form in rotations}
        return with_globals(forward, names | {"ALL_ATTENTION_FUNCTIONS": self._attentions(family)})

    def _rotations(self, module: Any) -> tuple[dict[str, Any], list[str]]:
        """By the names of their functions, and the reasons for those that stay."""
        forward = host_class(module).forward
        family, used = family_of(forward), inspect.unwrap(forward).__code__.co_names
        names = [n for n in used if re.search("apply.*(rotary|rope)", n) and hasattr(family, n)]
        if names and is_wrapped(module):
            return {}, [f"rope: {HOOKED}"]
        tables = [table for config, table in self._tables if config is type(module.config)]
        forms, reasons = {}, []
        for name in names:
            function = own_function(family, name)
            form = function and self._rotation_of(function)
            if not function:
                reasons.append(f"other code has replaced {name}")
            elif form and all(rotation.fits(form, table) for table in tables):
                forms[name] = form
            else:
                reasons.append(f"its {name} is of an unknown kind")
        return forms, reasons

    def patch(self, module: Any) -> None:
        changes, forward = self._changes, host_class(module).forward
        if reason := obstacle(module, allow_dispatch=True):
            return changes._skip(module, reason)
        family, code = family_of(forward), inspect.unwrap(forward).__code__
        if "position_bias" in code.co_varnames:
            return changes._skip(module, "it adds a position bias")
        has_parts = hasattr(family, "eager_attention_forward") and hasattr(module, "config")
        if not (has_parts and uses(forward, "get_interface")):
            return changes._skip(module, "its forward is not the expected one")

        attentions, (rotations, reasons) = self._attentions(family), self._rotations(module)
        cache_name = next((name for name in _CACHE_NAMES if name in code.co_varnames), "cache")
        fused = None if reasons else fused_of(module, attentions, rotations, cache_name)
        rebound = self._rebound(forward, tuple(rotations.items()))
        changes._install(module, changes._first_like(_Forward(rebound, cache_name, fused)).forward)
        if fused:
            self.fused.add(id(module))
        if rotations:
            changes._count("rope")
        implementation = module.config._attn_implementation
        if implementation not in attention.IMPLEMENTATIONS:
            reasons.append(f'its attention is "{implementation}", not "sdpa" or "eager"')
        elif implementation == "eager" and attentions.eager is None:
            reasons.append("its eager attention is of an unknown kind")
        else:
            changes._count("attention")
        if reasons:
            changes._skip(module, "; ".join(reasons))
