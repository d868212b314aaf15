"""How an operator's axes map: those along which it can be computed piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from onnx import helper

from shapewise.graph.records import Node
from shapewise.opkit.tensor import Shape, Tensor, Undetermined
from shapewise.opkit.trace import Step


class Link(NamedTuple):
    """A piece of each output along one axis needs only the same piece of these inputs, and the others whole."""

    inputs: Mapping[int, int]  # the axis, by the input's place
    outputs: Mapping[int, int]
    stated: tuple[int, int] | None = None  # an input that holds sizes, and its element for this axis
    shifted: tuple[int, int] | None = None  # an input that counts from the piece's start, and the sign of that
    broadcasts: bool = False  # an input of size 1 along the axis serves an output of any size


class NodeAxes:
    """A node, as a rule for its axes sees it."""

    def __init__(self, node: Node, step: Step, opset: int) -> None:
        self.node, self.step, self.opset = node, step, opset

    @property
    def given(self) -> list[int]:
        """The places of the inputs that are not left out."""
        return [at for at, name in enumerate(self.node.inputs) if name]

    @property
    def made(self) -> list[int]:
        return [at for at, name in enumerate(self.node.outputs) if name]

    def input(self, at: int) -> Tensor:
        if at not in self.given or not isinstance(fact := self.step.inputs[at], Tensor):
            raise Undetermined("an input is no tensor")
        return fact

    def output(self, at: int = 0) -> Shape:
        if not isinstance(fact := self.step.outputs[at], Tensor):
            raise Undetermined("an output is no tensor")
        return fact.shape

    @property
    def rank(self) -> int:
        return len(self.output())

    def attribute(self, name: str, default: Any = None) -> Any:
        proto = self.node.signature.attributes.get(name)
        return default if proto is None else helper.get_attribute_value(proto)

    def ints(self, name: str, at: int) -> tuple[int, ...] | None:
        """A list that is an attribute in older opsets and an input in newer ones. None where it is left out."""
        if at not in self.given:
            return None if (listed := self.attribute(name)) is None else tuple(listed)
        if (known := self.input(at).ints) is None:
            raise Undetermined(f"its {name} are not fixed")
        return known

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


def has_axis_rule(node: Node) -> bool:
    return node.signature.qualified_name in _rules


def links_of(node: Node, step: Step, opset: int) -> list[Link]:
    """None, for an operator that has no such rule: it is then computed whole."""
    rule = _rules.get(node.signature.qualified_name)
    try:
        return list(rule(NodeAxes(node, step, opset))) if rule and step.costed else []
    except Undetermined:
        return []
