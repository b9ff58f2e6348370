"""One small call of every operator, for what must hold of all of them."""

import numpy as np
import pytest

import tvm_kernels as tk
from tvm_kernels._operator import OPERATORS
from tvm_kernels._selftest import samples

NAMES = sorted(OPERATORS)
every_operator = pytest.mark.parametrize("name", NAMES)


class Sample:
    """`sample.function(*sample.arrays)` is the call, with every array as a positional argument."""

    def __init__(self, name, dtype="bfloat16", tokens=4, heads=1, head_size=16):
        found = next(s for s in samples(dtype, tokens, heads, head_size) if s[0] == name)
        args = [a.astype("f") if getattr(a, "dtype", None) == np.float64 else a for a in found[1]]
        self.op, self.args, self.options = getattr(tk, name), args, found[2]
        given = {**dict(enumerate(args)), **self.options}
        self.keys = [key for key, value in given.items() if isinstance(value, np.ndarray)]
        self.arrays = [given[key] for key in self.keys]
        self.constants = {key: value for key, value in given.items() if key not in self.keys}
        self.count = len(args)

    def function(self, *arrays, **more):
        given = {**self.constants, **dict(zip(self.keys, arrays, strict=True))}
        options = {key: value for key, value in given.items() if isinstance(key, str)}
        return self.op(*[given[i] for i in range(self.count)], **options, **more)

    def on(self, host):
        return [host.put(array) for array in self.arrays]
