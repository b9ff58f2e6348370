"""The model that holds a stack of layers. It makes their masks, and knows who reads their results.

It computes nothing of ours, and is not counted.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._guards import class_in, is_watched
from .._rebind import family_of, in_front_of, with_globals
from . import masks
from .passes import Pass, running


def _along(stack: Any, paths: list[list[str]]) -> Iterator[Any]:
    for path in paths:
        module = stack
        for name in path:
            module = module._modules.get(name)
            yield module


def _is_theirs(module: Any) -> bool:
    return type(module) is torch.nn.ModuleList or bool(class_in("transformers", module))


def _drops_weights(stack: Any, paths: list[list[str]], args: tuple, kwargs: dict) -> bool:
    is_asked = kwargs.get("output_attentions")
    is_asked = stack.config.output_attentions if is_asked is None else is_asked
    if is_asked or any(x is True for x in args):
        return False
    # A user's class around an attention module may read them.
    return all(map(_is_theirs, _along(stack, paths)))


def _is_untouched(stack: Any, paths: list[list[str]]) -> bool:
    for module in _along(stack, paths):
        if not _is_theirs(module) or is_watched(module):
            return False
    return True


def _forward(
    forwards: tuple[Any, Any], paths: list[list[str]], stack: Any, /, *args: Any, **kwargs: Any
) -> Any:
    plain, marking = forwards
    is_traced = torch.compiler.is_compiling()
    # A trace cannot tell whether other code has written into a mask, so there must be none.
    if is_traced and (torch.is_grad_enabled() or not _is_untouched(stack, paths)):
        return NotImplemented
    is_eager = not is_traced and stack.config._attn_implementation == "eager"
    outer = running.current
    running.current = Pass(is_eager and _drops_weights(stack, paths, args, kwargs), is_traced, {})
    try:
        return (plain if is_traced else marking)(stack, *args, **kwargs)
    finally:
        running.current = outer


def stack_forward(forward: Any, attentions: list[str]) -> Callable[..., Any]:
    """`attentions` are the names of the attention modules within the stack."""
    family = family_of(forward)
    makers = [
        n for n in vars(family) if re.fullmatch("create_.*_mask", n) and _is_shared(family, n)
    ]
    marking = with_globals(forward, {n: in_front_of(family, n, masks.marked) for n in makers})
    return functools.partial(_forward, (forward, marking), [name.split(".") for name in attentions])


def _is_shared(family: Any, name: str) -> bool:
    """A family's own maker of masks may add a bias."""
    return getattr(getattr(family, name, None), "__module__", "") == "transformers.masking_utils"
