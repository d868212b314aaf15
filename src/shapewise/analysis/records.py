"""The read-only records that an Analysis hands out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shapewise.dims import Condition, Relation, Size


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """One node of the main graph. Its figures include those of its subgraphs."""

    name: str
    op_type: str
    domain: str
    module: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    macs: Size
    flops: Size
    traffic: Size
    parameters: Size
    weight_bytes: Size
    peak_memory: Size  # the activation bytes that are live while it runs
    load_time: bool  # it depends on no graph input, so a runtime runs it once


@dataclass(frozen=True, init=False)
class Requirement:
    """A condition on the sizes without which `node` cannot run.

    At least one of its `relations` must hold, and `condition` is their text. A requirement that a user makes from
    text, to compare with another, has no relations.
    """

    condition: str
    node: str
    branch: str | None = None  # set where it binds only if the data takes this branch

    def __init__(self, condition: Condition | str, node: str, branch: str | None = None) -> None:
        self.relations: tuple[Relation, ...]  # not a field, so equality, `repr` and JSON go by the text
        relations = condition.relations if isinstance(condition, Condition) else ()
        vars(self).update(condition=str(condition), node=node, branch=branch, relations=relations)

    @property
    def symbols(self) -> tuple[str, ...]:
        """The names that it depends on, in alphabetical order."""
        return Condition(self.relations).symbols

    def __str__(self) -> str:
        return f"{self.condition} (in {self.branch})" if self.branch else self.condition


class Worst(NamedTuple):
    """The greatest value of a figure over ranges of sizes."""

    value: Size
    sizes: dict[str, int]  # in the ranges, at which it has that value, or the greatest that was found
    is_exact: bool = True  # False where `value` is only an upper bound


@dataclass(frozen=True, slots=True)
class Unknown:
    """A size that the input shapes do not settle. It is at most `bound`, where that is not None."""

    name: str
    node: str
    bound: Size | None
    about: Size | None = None  # set where only float rounding keeps it from being this formula

    def __str__(self) -> str:
        if self.about is not None:
            return f"{self.name} is about {self.about}"
        return self.name if self.bound is None else f"{self.name} <= {self.bound}"


@dataclass(frozen=True, slots=True)
class Gap:
    """A node that was not understood."""

    node: str
    op_type: str
    reason: str

    def __str__(self) -> str:
        return f"{self.node} ({self.op_type}): {self.reason}"


@dataclass(frozen=True, slots=True)
class Conflict:
    """A type or shape that the file declares and the analysis contradicts."""

    tensor: str
    declared: str
    derived: str

    def __str__(self) -> str:
        return f"{self.tensor} is declared as {self.declared}, but is {self.derived}"
