"""The sizes and conditions of a translated torch program, which its protobuf can only show as text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shapewise.dims import Size
from shapewise.dims.solver.conditions import Clause


class ResultType(NamedTuple):
    dtype: int
    shape: Sequence[Size]


class Rounded(NamedTuple):
    """A size that float rounding may put 1 away from its formula."""

    about: Size
    operands: Mapping[str, Size]
    compute: Callable[[Mapping[str, int]], int | None]  # exactly, from a number for each operand


class DataSize(NamedTuple):
    """A size that depends on the data, with torch's bounds on it."""

    name: str
    low: int
    high: int | None
    rounded: Rounded | None = None  # for one that depends on rounding instead


@dataclass
class Formulas:
    """Each `add_` method stores an object and returns its label, which goes into an attribute or a declared shape.

    Listings show the label. Code looks the object up by it, so nodes can be copied and renamed freely.
    """

    symbols: list[str] = field(default_factory=list)  # those of the inputs, such as the h of an axis of 2*h
    sizes: dict[str, Size] = field(default_factory=dict)
    clauses: dict[str, Clause] = field(default_factory=dict)
    results: dict[str, ResultType] = field(default_factory=dict)
    unknowns: dict[str, DataSize] = field(default_factory=dict)

    def add_size(self, size: Size) -> str:
        self.sizes[label := str(size)] = size
        return label

    def add_clause(self, clause: Clause) -> str:
        label = " or ".join(f"{left} {sign} {right}" for left, sign, right in clause)
        self.clauses[label] = clause
        return label

    def add_result(self, result: ResultType) -> str:
        label = " ".join(map(str, (result.dtype, *result.shape)))
        self.results[label] = result
        return label

    def add_unknown(self, unknown: DataSize) -> str:
        label = f"{unknown.name} {unknown.low} {'' if unknown.high is None else unknown.high}"
        self.unknowns[label] = unknown
        return label
