"""Ways to lay an array out in a larger buffer of poison."""

from typing import NamedTuple

import numpy as np

POISON = 0xFF  # NaN in every float dtype.
MARGIN = 64  # Elements of poison on both sides.
LAYOUTS = ("contiguous", "padded", "misaligned", "transposed", "stepped", "reversed")


class Arbitrary(NamedTuple):
    """Axes in any order, each with a step, in padded rows, from any offset."""

    order: list
    steps: list
    padding: int
    offset: int


def _c_strides(shape):
    return [int(np.prod([max(n, 1) for n in shape[i + 1 :]])) for i in range(len(shape))]


def place(shape, layout):
    """(buffer size, offset, strides), in elements."""
    offset, strides = MARGIN, _c_strides(shape)
    if isinstance(layout, Arbitrary):
        offset, span = offset + layout.offset, 1
        for axis in reversed(layout.order):
            strides[axis] = span * layout.steps[axis]
            offset += max(-strides[axis] * max(shape[axis] - 1, 0), 0)
            span = abs(strides[axis]) * max(shape[axis], 1) + layout.padding
    elif layout == "misaligned":
        offset += 1
    elif not shape:
        pass
    elif layout == "padded":
        strides = _c_strides([*shape[:-1], shape[-1] + 16])
    elif layout == "transposed":
        strides = _c_strides(shape[::-1])[::-1]
    elif layout == "stepped":
        strides = [2 * stride for stride in _c_strides([n + 1 for n in shape])]
    elif layout == "reversed":
        offset += max(int(np.prod(shape)) - 1, 0)
        strides = [-stride for stride in strides]
    reach = sum(max(stride * (n - 1), 0) for n, stride in zip(shape, strides, strict=True))
    return offset + reach + 1 + MARGIN, offset, strides


def view_of(buffer, dtype, shape, offset, strides):
    """A NumPy view of a buffer of bytes."""
    size = dtype.itemsize
    return np.ndarray(shape, dtype, buffer, offset * size, [stride * size for stride in strides])


def aligned_bytes(count):
    """Poison that starts on a 64-byte boundary."""
    raw = np.full(count + 64, POISON, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + count]
