"""The pairs of x and weight that the CUDA products are tested with."""

from typing import NamedTuple

import numpy as np
import pytest
from harness import normal
from weights import FLOAT8, random_codes, random_weight

#: The dtype of x, whether x has a scale per 128 inputs, the weight's kind, and what the Hopper and
#: the portable kernel call that pair. None leaves it out of that kernel's tests.
_TABLE = [
    *(
        (dtype, False, *rest)
        for dtype in ("float16", "bfloat16")
        for rest in (
            ("plain", "plain", "plain"),
            ("transposed", None, "transposed"),
            ("int8", "int8", "int8"),
            ("float8", "float8", None),
            ("float8 blocks", "float8 in groups of 128", "float8"),
            ("int4 32", "int4 in groups of 32", "int4"),
            ("int4 128", "int4 in groups of 128", "int4"),
        )
    ),
    ("float16", False, "mxfp4", "mxfp4 in groups of 32", "mxfp4"),
    ("bfloat16", False, "mxfp4", "mxfp4", "mxfp4"),
    ("float16", False, "int4 64", "int4 in groups of 32", None),
    ("bfloat16", False, "int4 symmetric", "int4 in groups of 128", None),
    ("bfloat16", False, "int4 channels", "int4 in groups of 128", "int4"),
    ("int8", False, "int8", "plain", "int8"),
    ("int8", True, "int8", "plain in groups of 128", "int8 groups"),
    (FLOAT8, False, "float8", "plain in groups of 128", None),
    (FLOAT8, True, "float8", None, "float8"),
    (FLOAT8, True, "float8 blocks", "plain in groups of 128", "float8"),
    *(
        ("float32", False, kind, None, "plain")
        for kind in ("plain", "int8", "float8", "int4 64", "mxfp4")
    ),
]


class Factors(NamedTuple):
    dtype: str
    x_has_groups: bool
    kind: str
    name: str

    def draw(self, rng, tokens, outputs, inputs, scale_dtype=None):
        """x, a weight and the options. A "transposed" weight is left for the caller to turn."""
        kind = self.kind.replace("transposed", "plain")
        weight = random_weight(rng, kind, (outputs, inputs), self.dtype, scale_dtype)
        if self.dtype not in ("int8", FLOAT8):
            return normal(rng, (tokens, inputs), self.dtype, 0.1), weight, {}
        groups = -(-inputs // 128) if self.x_has_groups else 1
        scale = rng.uniform(1e-3, 3e-3, (tokens, groups)).astype(np.float32)
        return random_codes(rng, (tokens, inputs), self.dtype), weight, {"x_scale": scale}


HOPPER = [Factors(*pair, name) for *pair, name, _ in _TABLE if name]
PORTABLE = [Factors(*pair, name) for *pair, _, name in _TABLE if name]


def each_of(factors):
    return pytest.mark.parametrize(
        "factors", list(factors), ids=lambda f: f"{f.dtype} {f.kind} {f.name}"
    )
