"""Which positions must be computed. Each demand is evaluated in each run, from tensors that are never packed.

So nothing is assumed of a mask's values: a position is dropped only where the very numbers that the model computes show
that it does not matter.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.opkit.tensor import Shape
from shapewise.rewrite.padding.grid import Place


@dataclass(frozen=True)
class Masking:
    """A node that puts a mask on attention's scores. Those of different layers are equal."""

    op_type: str
    inputs: tuple[str, ...]  # "" stands for the scores
    dtype: int
    node: Node = field(compare=False)


@dataclass(frozen=True)
class VisibleKeys:
    """The keys that some query may attend to. A query that sees no key weighs them all, so its whole row is needed."""

    bias: str | tuple[Masking, ...]  # a tensor, or the nodes that would make it from scores of 0
    rank: int
    keys: Place
    queries: Part | None  # where the results of dropped queries do not matter
    is_causal: bool = False
    is_mask: bool = False  # the tensor is no bias yet, but a mask of [batch, seq] or each row's length

    @property
    def sources(self) -> list[str]:
        """The tensors that make the bias."""
        return [self.bias] if isinstance(self.bias, str) else [name for step in self.bias for name in step.inputs]


@dataclass(frozen=True)
class Weighted:
    """The positions at which a weight or a condition is not 0, or with `is_negated`, at which it is."""

    weights: str
    rank: int  # of the tensor that it is broadcast to
    place: Place
    is_negated: bool = False


@dataclass(frozen=True)
class RowsWith:
    """The whole row, wherever a condition holds at a position that is needed."""

    condition: Weighted


@dataclass(frozen=True)
class Picked:
    """The positions that a Slice or a Gather takes, which is found by running it on their numbers."""

    node: Node
    place: Place
    others: Shape  # the shape for those numbers, with 1 on the axes of the place


Demand: TypeAlias = VisibleKeys | Weighted | RowsWith | Picked
