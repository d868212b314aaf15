"""The roles that the user states, which overrule those that the graph shows."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shapewise.analysis.roles.record import CACHE, LOGITS, MASK, OF_INPUTS, OF_SYMBOLS, PADDINGS
from shapewise.errors import UsageError, not_found
from shapewise.memory.caches import one_to_one, pairs_by_pattern
from shapewise.opkit.trace import Trace

_NONE = "none"
_ROLES = (*OF_SYMBOLS, *OF_INPUTS, CACHE, LOGITS, _NONE)


@dataclass
class Stated:
    """A role of None takes away the one that was inferred."""

    symbols: dict[str, str | None] = field(default_factory=dict)
    tensors: dict[str, str | None] = field(default_factory=dict)
    paddings: dict[str, str] = field(default_factory=dict)
    cache: dict[str, str] = field(default_factory=dict)
    token_axis: int | None = None

    @property
    def logits(self) -> str | None:
        return next((name for name, role in self.tensors.items() if role == LOGITS), None)


class Reader:
    """Reads `ROLE` or `ROLE:DETAIL`, as in `batch`, `mask:1`, `logits:0` and `cache:present.*`."""

    def __init__(self, trace: Trace, inputs: Collection[str], symbols: Collection[str]) -> None:
        self._trace, self._inputs, self._symbols = trace, list(inputs), symbols
        self.stated = Stated()

    def read(self, name: str, text: str) -> None:
        """Raises UsageError, and then changes nothing."""
        role, _, detail = (part.strip() for part in text.partition(":"))
        role, outputs = role.lower(), self._trace.graph.outputs
        if role not in _ROLES:
            raise not_found("role", role, _ROLES)
        if detail and role not in (MASK, CACHE, LOGITS):
            raise UsageError(f"the role {role} takes nothing after a colon, so {text!r} is not understood")
        if role == CACHE:
            self._read_cache(name, detail)
        elif role == LOGITS:
            self._read_logits(self._among("output", outputs, name, role), detail)
        elif role in OF_SYMBOLS:
            self.stated.symbols[self._among("symbol", self._symbols, name, role)] = role
        elif role in OF_INPUTS:
            self._read_input(self._among("input", self._inputs, name, role), role, detail)
        else:
            self._among("name", [*self._symbols, *self._inputs, *outputs], name, role)
            self.stated.symbols[name] = self.stated.tensors[name] = None  # a symbol and a tensor may share a name

    def _among(self, kind: str, names: Collection[str], name: str, role: str) -> str:
        if name in names:
            return name
        if name in (*self._symbols, *self._inputs, *self._trace.graph.outputs):
            raise UsageError(f"{role} is a role for {kind}s, and {name!r} is no {kind}")
        raise not_found(kind, name, names)

    def _read_input(self, name: str, role: str, padding: str) -> None:
        if padding and padding not in PADDINGS:
            raise UsageError(f"a mask's padding is 0, 1 or -inf, as in mask:1, not {padding!r}")
        self.stated.tensors[name] = role
        if padding:
            self.stated.paddings[name] = padding

    def _read_cache(self, past: str, present: str) -> None:
        if "*" not in past:
            self._among("input", self._inputs, past, CACHE)
        if not present:
            raise UsageError(f"name the output that replaces {past!r} too, as in cache:OUTPUT")
        if "*" not in present:
            self._among("output", self._trace.graph.outputs, present, "the second part of cache")
        pairs = pairs_by_pattern(self._trace, self._inputs, {past: present})
        self.stated.cache = one_to_one([*self.stated.cache.items(), *pairs.items()])

    def _read_logits(self, name: str, axis: str) -> None:
        if self.stated.logits not in (None, name):
            raise UsageError(f"one output is the logits, not both {self.stated.logits!r} and {name!r}")
        if axis:
            fact = self._trace.facts[name]
            rank = len(fact.dims or ())
            if axis not in map(str, range(-rank, rank)):
                raise UsageError(f"{name!r} is {fact!r}, so it has no axis {axis}")
            self.stated.token_axis = int(axis) % rank
        self.stated.tensors[name] = LOGITS


def require_texts(roles: object) -> dict[str, str]:
    if not isinstance(roles, Mapping) or not all(isinstance(each, str) for each in (*roles, *roles.values())):
        raise UsageError("roles come as a mapping from names to roles, such as {'n': 'batch', 'x': 'mask'}")
    return dict(roles)
