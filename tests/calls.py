"""One small call of every operator, for what must hold of all of them."""

import numpy as np
import pytest

import tvm_kernels as tk
from tvm_kernels import _reference
from tvm_kernels._operator import OPERATORS
from tvm_kernels._selftest import samples

NAMES = sorted(OPERATORS)
every_operator = pytest.mark.parametrize("name", NAMES)


def _completed(name, args, heads):
    """The arguments of a sample, and the options that give it each array that it lacks."""
    rng, first = np.random.default_rng(0), args[0]

    def positive(*shape, dtype="float32"):
        return rng.uniform(0.5, 2, shape).astype(dtype)

    def rows(*names):
        return {key: positive(first.shape[-1], dtype=first.dtype) for key in names}

    scales = {"k_scale": positive(heads), "v_scale": positive(heads)}
    if name == "decode_attention":
        batch, q_heads, _ = first.shape
        *caches, table, lengths = args[1:]
        drafts = np.stack([first, first[::-1], -first], axis=1)
        return [drafts, *caches, table, lengths + 40], {
            **scales,
            "sinks": 5 * positive(q_heads),
            "seq_starts": np.full(batch, 20, np.int32),
            "q_lens": np.arange(batch, dtype=np.int32) % 2 + 2,
            "draft_mask": np.tile(np.eye(3, dtype=bool), (batch, 1, 1)),
        }
    return args, {
        "fused_rms_norm": {"smooth_scale": positive(first.shape[-1]), "static_scale": positive(1)},
        "norm_modulate": rows("weight", "bias"),
        "gate_add_norm_modulate": rows("weight", "bias"),
        "append_kv": scales,
        "rope_append_kv": scales | rows("q_norm_weight", "k_norm_weight"),
    }.get(name, {})


class Sample:
    """`sample.function(*sample.arrays)` is the call, with every array as a positional argument.

    A complete one has all of the operator's optional inputs, and a float8 cache.
    """

    def __init__(self, name, dtype="bfloat16", tokens=4, heads=1, head_size=16, is_complete=False):
        stored = "float8_e4m3fn" if is_complete else None
        found = next(s for s in samples(dtype, tokens, heads, head_size, stored) if s[0] == name)
        args = [a.astype("f") if getattr(a, "dtype", None) == np.float64 else a for a in found[1]]
        args, more = _completed(name, args, heads) if is_complete else (args, {})
        self.op, self.args, self.options = getattr(tk, name), args, found[2] | more
        given = {**dict(enumerate(args)), **self.options}
        self.keys = [key for key, value in given.items() if isinstance(value, np.ndarray)]
        self.arrays = [given[key] for key in self.keys]
        self.constants = {key: value for key, value in given.items() if key not in self.keys}
        self.count = len(args)

    def function(self, *arrays, **more):
        return self._call(self.op, arrays, more)

    def reference(self, *arrays):
        return self._call(getattr(_reference, self.op.__name__), arrays, {})

    def _call(self, function, arrays, more):
        given = {**self.constants, **dict(zip(self.keys, arrays, strict=True))}
        options = {key: value for key, value in given.items() if isinstance(key, str)}
        return function(*[given[i] for i in range(self.count)], **options, **more)

    def on(self, host, layout="contiguous"):
        return [host.put(array, layout) for array in self.arrays]
