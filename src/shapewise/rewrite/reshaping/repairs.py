"""The record of a change, and the error for a stuck node. Freeing a length and adding a batch share them."""

from __future__ import annotations

from typing import NamedTuple

from shapewise.analysis.flow import Flow
from shapewise.errors import ShapeError
from shapewise.graph.records import Node


class Change(NamedTuple):
    node: Node
    what: str
    constant: tuple[str, int] | None = None  # the tensor and the element that held the old size
    outcome: str = ""  # a clause that follows `what` in the report


class Stuck(ShapeError):
    """A node that cannot be given another size. `is_limit` where a weight or an attribute is the reason."""

    def __init__(self, node: Node, reason: str, *, is_limit: bool = False) -> None:
        super().__init__(f"node {node.name!r} ({node.op_type}) {reason}", node=node.name)
        self.place, self.reason, self.is_limit = node, reason, is_limit


def is_layer(flow: Flow, node: Node) -> bool:
    """Whether the node's stored inputs are learnt weights, whatever their values."""
    return bool(flow.steps[node].contractions) or node.op_type.endswith("Normalization")
