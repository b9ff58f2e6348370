"""The functions with which attention modules rotate q and k."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ... import rope
from .._guards import needs_gradient, serves
from .passes import shared
from .probe import agree, noise, probe, rounding_of, run

#: How a table holds its P angles: once, as two halves, or each twice in a row.
_REPEATS: dict[str, Callable[[Any], Any]] = {
    "halves": lambda table: torch.cat([table, table], -1),
    "pairs": lambda table: table.repeat_interleave(2, -1),
    "once": lambda table: table,
}


def _angles(repeat: str, table: Any) -> Any:
    if repeat == "halves":
        return table[..., : table.shape[-1] // 2]
    return table[..., ::2].contiguous() if repeat == "pairs" else table


def _rows(repeat: str, table: Any) -> Any:
    return _angles(repeat, table.flatten(0, 1))


def _evens_first(x: Any) -> Any:
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


@dataclasses.dataclass(frozen=True)
class Rotation:
    """A function of `(q, k, cos, sin)`."""

    #: 4 for `[B, H, S, D]`, or 3 for the `[S, H, D]` of vision towers.
    rank: int
    repeat: str
    is_interleaved: bool
    #: DeepSeek pairs neighbours, but returns halves.
    regroups: bool
    rounding: str = "once"
    takes_float32_tables: bool = False

    def serves(self, x: Any, cos: Any, sin: Any) -> bool:
        if cos.ndim != self.rank - 1:
            return False
        if self.takes_float32_tables and cos.dtype == torch.float32:
            return serves(x) and serves(cos, sin) and cos.device == x.device
        return serves(x, cos, sin)

    def angles(self, cos: Any, sin: Any) -> tuple[Any, Any]:
        return _angles(self.repeat, cos), _angles(self.repeat, sin)

    def rows_of(self, table: Any) -> Any:
        """`[B S, P]`. Layers share a view, which sees any write that a hook makes."""
        if (self.repeat != "pairs" and table.is_contiguous()) or torch.compiler.is_compiling():
            return shared("rows", table, self.repeat, lambda: _rows(self.repeat, table))
        return _rows(self.repeat, table)

    def rotate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4:
            return original(*args, **kwargs)
        q, k, cos, sin = args
        if not (serves(q, k) and q.ndim == k.ndim == self.rank and self.serves(q, cos, sin)):
            return original(*args)
        cos, sin = self.angles(cos, sin)
        return self._one(q, cos, sin), self._one(k, cos, sin)

    def _one(self, x: Any, cos: Any, sin: Any) -> Any:
        x = x.transpose(1, 2) if self.rank == 4 else x
        x = _evens_first(x) if self.regroups else x
        x = rope(x, cos, sin, interleaved=self.is_interleaved, rounding=self.rounding)
        return x.transpose(1, 2) if self.rank == 4 else x

    def formula(self, x: Any, cos: Any, sin: Any) -> Any:
        """In PyTorch, from tables that hold each angle once."""
        x, width = (_evens_first(x) if self.regroups else x), 2 * cos.shape[-1]
        a, b = (_evens_first(x[..., :width]) if self.is_interleaved else x[..., :width]).chunk(
            2, -1
        )
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        pairs = torch.stack(
            [a * cos - b * sin, b * cos + a * sin], -1 if self.is_interleaved else -2
        )
        return torch.cat([pairs.flatten(-2), x[..., width:]], -1)

    def tables(self, cos: Any, sin: Any) -> tuple[Any, Any]:
        return _REPEATS[self.repeat](cos), _REPEATS[self.repeat](sin)


class ComplexRotation:
    """Llama 4's function of `(q, k, table)`, for `[B, S, H, D]` and a complex `[B, S, D / 2]`."""

    def rotate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 3:
            return original(*args, **kwargs)
        q, k, table = args
        if not serves(q, k) or table.dtype != torch.complex64 or needs_gradient(table):
            return original(*args)
        cos, sin = torch.view_as_real(table).movedim(-1, 0).contiguous()
        return rope(q, cos, sin, interleaved=True), rope(k, cos, sin, interleaved=True)


def _inputs(rank: int, pairs: int) -> tuple[Any, ...]:
    """q, k, cos and sin. No two axes are alike, so that a mix-up fails."""
    q, k = (noise(2, heads, 5, 16) if rank == 4 else noise(5, heads, 16) for heads in (6, 3))
    return q, k, *noise(2, *(2, 5, pairs)[4 - rank :])


@probe
def _computes(function: Any, form: Rotation, pairs: int) -> bool:
    q, k, *angles = _inputs(form.rank, pairs)
    results = zip(function(q, k, *form.tables(*angles)), (q, k), strict=True)
    return all(agree(theirs, form.formula(x, *angles)) for theirs, x in results)


@probe
def _is_complex(function: Any) -> bool:
    q, k, cos, sin = _inputs(4, 8)
    theirs = function(q.transpose(1, 2), k.transpose(1, 2), torch.complex(cos, sin))
    ours = (Rotation(4, "once", True, False).formula(x, cos, sin).transpose(1, 2) for x in (q, k))
    return all(agree(*pair) for pair in zip(theirs, ours, strict=True))


@probe
def rotation_of(function: Any) -> Rotation | ComplexRotation | None:
    # With the `kernels` package it is a module, whose call a global hook would see.
    function = getattr(function, "forward", function)
    if _is_complex(function):
        return ComplexRotation()
    pairings = ((False, False), (True, False), (False, True))
    forms = (Rotation(r, t, *p) for r, t, p in itertools.product((4, 3), _REPEATS, pairings))
    form = next(form for form in forms if _computes(function, form, 8))
    # With a narrower table it must fail, or leave the last channels alone.
    if _computes(function, form, 4) is False:
        return None
    q, k, *angles = (x.bfloat16() for x in _inputs(form.rank, 8))
    theirs = function(q, k, *form.tables(*angles))[0]
    once = form.formula(q.float(), *angles).bfloat16()
    rounding = rounding_of(theirs, once, form.formula(q, *angles))
    beside_float32 = function(q, k, *form.tables(*(table.float() for table in angles)))[0]
    if theirs.dtype != q.dtype:
        return None
    return dataclasses.replace(
        form, rounding=rounding, takes_float32_tables=beside_float32.dtype == q.dtype
    )


@probe
def _table_of(embedding: Any, positions: tuple[int, ...], *more: str) -> Any:
    frequencies = {name: noise(*buffer.shape) for name, buffer in embedding.named_buffers()}
    _, sin = run(embedding, noise(1, 5, 8), torch.randint(1, 9, positions), *more, **frequencies)
    return sin if sin.shape[-1] > 1 else None


def tables_of(embedding: Any) -> list[Any]:
    """What a rotary embedding gives for positions in a text, an image or a video."""
    kinds = [(), *((kind,) for kind in getattr(embedding, "layer_types", None) or ())]
    calls = itertools.product(((1, 5), (5, 2), (3, 1, 5)), dict.fromkeys(kinds))
    tables = (_table_of(embedding, positions, *kind) for positions, kind in calls)
    return [table for table in tables if table is not None]


def fits(form: Rotation | ComplexRotation, table: Any) -> bool:
    """Whether the table repeats its angles as `form` takes for granted."""
    if isinstance(form, ComplexRotation):
        return True
    return torch.equal(_REPEATS[form.repeat](_angles(form.repeat, table)), table)
