"""Arrays of one framework in another's call, which runs on the stream of its first array."""

import contextlib
from collections.abc import Iterable, Iterator

from .._arguments import Array
from .._library import exported
from . import FRAMEWORKS


@contextlib.contextmanager
def joined_streams(arrays: Iterable[Array], device_id: int, stream: int) -> Iterator[None]:
    """Puts the call after the work that the arrays' frameworks have queued, and before what they
    queue next. The arrays have been exported."""
    others = {
        FRAMEWORKS[type(array)].current_stream(array)
        for array in arrays
        if hasattr(FRAMEWORKS.get(type(array)), "current_stream")
    } - {None, stream}
    for other in others:
        exported("_order_streams")(device_id, other, stream)
    yield
    for other in others:
        exported("_order_streams")(device_id, stream, other)
