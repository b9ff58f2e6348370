"""What the layers of a stack share during one of its calls."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling


@dataclasses.dataclass
class Pass:
    #: Whether nothing above the attention modules reads the weights that "eager" returns.
    drops_weights: bool
    #: A layer that is compiled alone must not see what eager code has derived.
    is_traced: bool
    #: It must not outlast the call, which a graph may then repeat.
    derived: dict[str, list[tuple[Any, Any, Any]]]


class _Running(threading.local):
    current: Pass | None = None


running = _Running()


def current_pass() -> Pass | None:
    current = running.current
    return current if current is not None and current.is_traced == is_compiling() else None


def shared(name: str, source: Any, key: Any, derive: Callable[[], Any]) -> Any:
    """What the first layer derived that had this very `source`, and an equal `key`.

    Neither is hashed: a trace has no ids, and would fix a symbolic size.
    """
    current = current_pass()
    if current is None:
        return derive()
    known = current.derived.setdefault(name, [])
    for its_source, its_key, result in known:
        if its_source is source and its_key == key:
            return result
    known.append((source, key, derive()))
    return known[-1][2]
