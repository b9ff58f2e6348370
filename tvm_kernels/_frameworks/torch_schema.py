"""An operator's overloads in PyTorch's terms.

The default overload returns new tensors, and takes a flag for each optional one. The overload
`into` takes the outputs after the inputs, and returns nothing. An operator that updates an input
has only that form, as its default. What a later release added comes last, with a default, so that
saved programs still load.
"""

from .._arguments import Argument
from .._operator import Operator

_TYPES = {float: "float", int: "SymInt", bool: "bool", str: "str"}


class Schema:
    """Our code holds a call's values by role: the inputs, and then either the outputs and the
    attributes, or the attributes and the flags."""

    def __init__(self, op: Operator, takes_outputs: bool) -> None:
        inputs, outputs, options = (
            [a for a in op.arguments if a.role == role] for role in ("input", "output", "option")
        )
        flagged = [a for a in outputs if a.is_optional]
        by_role = inputs + outputs + options if takes_outputs else inputs + options + flagged
        self._order = sorted(range(len(by_role)), key=lambda i: by_role[i].since)
        self._is_as_by_role = len(op.versions) == 1
        self._defaults = [False if a in flagged and not takes_outputs else None for a in by_role]

        def parameter(position: int, a: Argument) -> str:
            if a.role == "option":  # None reaches the library, which reads it as the default.
                return f"{_TYPES[a.kind]}? {a.name}"
            if a.role == "output" and not takes_outputs:
                return f"bool return_{a.name.split('.')[-1]}"
            alias = f"(a{position}!)" * (a.is_updated or a.role == "output")
            return f"Tensor{alias}{'?' * a.is_optional} {a.name.replace('.', '_')}"

        parameters = [
            parameter(position, by_role[i])
            + f"={self._defaults[i]}" * (by_role[i].since > op.versions[0])
            for position, i in enumerate(self._order)
        ]
        self.returns_list = bool(flagged)
        returns = "Tensor[]" if flagged else f"({', '.join(['Tensor'] * len(outputs))})"
        self.text = f"({', '.join(parameters)}) -> {'()' if takes_outputs else returns}"

    def ordered(self, by_role: tuple) -> list:
        return [by_role[i] for i in self._order]

    def by_role(self, ordered: tuple) -> tuple:
        """The dispatcher leaves defaults off the end."""
        if self._is_as_by_role:
            return ordered
        values: list = list(self._defaults)
        for i, value in zip(self._order, ordered, strict=False):
            values[i] = value
        return tuple(values)
