"""How an operator's axes map: those along which it can be computed piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from shapewise.graph.records import Node
from shapewise.opkit.indexing import IndexMap, Link
from shapewise.opkit.tensor import Undetermined
from shapewise.opkit.trace import Step
from shapewise.opkit.walked import WalkedNode


class NodeAxes(WalkedNode):
    def link(self, axis: int, inputs: Mapping[int, int]) -> Link:
        """For this axis of every output. Inputs that are absent, or lack the axis, drop out."""
        present = {at: own for at, own in inputs.items() if at in self.given and 0 <= own < self.input(at).rank}
        return Link(present, dict.fromkeys(self.made, axis))

    def aligned(self, axis: int, places: Iterable[int] | None = None) -> Link:
        """As `link`, for inputs that line up with the output from the last axis, as in broadcasting."""
        present = [at for at in self.given if places is None or at in places]
        link = self.link(axis, {at: axis - self.rank + self.input(at).rank for at in present})
        return link._replace(broadcasts=True)

    def all_but(self, axes: Iterable[int], places: Iterable[int] | None = (0,)) -> Iterator[Link]:
        barred = {axis % self.rank for axis in axes}
        return (self.aligned(axis, places) for axis in range(self.rank) if axis not in barred)


AxisRule: TypeAlias = Callable[[NodeAxes], Iterable[Link]]

_rules: dict[str, AxisRule] = {}


def axes_of(*names: str, domain: str = "") -> Callable[[AxisRule], AxisRule]:
    def register(rule: AxisRule) -> AxisRule:
        _rules.update({f"{domain}.{name}" if domain else name: rule for name in names})
        return rule

    return register


def index_map(node: Node, step: Step, opset: int) -> IndexMap | None:
    """None where the node is opaque: its operator has no map, or the facts do not settle it."""
    if node.signature.qualified_name in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        return IndexMap(is_view=True)
    rule = _rules.get(node.signature.qualified_name)
    try:
        return IndexMap(tuple(rule(NodeAxes(node, step, opset)))) if rule and step.costed else None
    except Undetermined:
        return None
