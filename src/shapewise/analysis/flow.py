"""A graph's producers and consumers, and which of its nodes can compute a tile of a tensor along an axis."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from functools import cache
from typing import NamedTuple

from shapewise.cost.load_time import fixed_tensors
from shapewise.dims import Size, eq
from shapewise.graph.dtypes import BITS
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Link, Part
from shapewise.opkit.node_map import NodeMap, Route
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.opkit.trace import Trace


class Member(NamedTuple):
    """A node that computes one tile, with the part of each input and output that is tiled."""

    node: Node
    link: Link
    inputs: Mapping[int, Part]
    outputs: Mapping[int, Part]

    @property
    def takes(self) -> list[tuple[str, Part]]:
        return [(self.node.inputs[at], part) for at, part in self.inputs.items()]

    @property
    def makes(self) -> list[tuple[str, Part]]:
        return [(self.node.outputs[at], part) for at, part in self.outputs.items()]


class Flow:
    """`trace` holds only what is certain. `nonempty` are the symbols that it takes to be at least 1.

    For a body, `fixed_outside` are the tensors of the graph around it that depend on no input.
    """

    def __init__(self, trace: Trace, nonempty: Collection[str] = (), fixed_outside: Container[str] = ()) -> None:
        self.trace, self.facts, self.nonempty = trace, trace.facts, nonempty
        self.barred: set[int] = set()  # the indices of nodes that must not be tiled
        self.nodes, self.outputs = trace.graph.nodes, set(trace.graph.outputs)
        self.steps = dict(zip(self.nodes, trace.steps))
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.producer = {name: node for node in self.nodes for name in node.outputs if name}
        varying = (name for name in trace.graph.captures if name not in fixed_outside)
        self.fixed = fixed_tensors(trace, (*trace.graph.inputs, *varying))
        self.consumers: dict[str, list[Node]] = {name: [] for name in self.producer}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                self.consumers.setdefault(name, []).append(node)
        self._with_unknowns = {each.node for each in trace.findings.unknowns}  # a Loop would rename their unknown sizes
        self.node_map = cache(lambda node: NodeMap.of(self.steps[node], self.same))

    def dims(self, name: str) -> Shape:
        """Empty where the rank is unknown."""
        return self.facts[name].dims or ()

    def tensor(self, name: str) -> Tensor:
        fact = self.facts[name]
        assert isinstance(fact, Tensor)
        return fact

    def made_by(self, name: str) -> str:
        """The operator of its producer, or "" where it has none."""
        return self.producer[name].op_type if name in self.producer else ""

    def shape(self, name: str) -> Shape | None:
        """None for what cannot be tiled: no tensor, or a type that Gather or Transpose does not take."""
        fact = self.facts.get(name)
        return fact.dims if isinstance(fact, Tensor) and BITS.get(fact.dtype, 0) >= 8 else None

    def parts_of(self, name: str) -> list[Part]:
        return [Part(axis, size) for axis, size in enumerate(self.shape(name) or ()) if size != 1]

    def copied_axes(self, reshape: Node) -> list[int]:
        """The axes for which a Reshape's target has a 0 that means the input's size."""
        target = () if reshape.attribute("allowzero") else self.facts[reshape.inputs[1]].values or ()
        return [axis for axis, entry in enumerate(target) if entry == 0]

    def making(self, name: str, part: Part) -> Member | None:
        """The tensor's producer, set up to compute a tile of it. None where it cannot."""
        node = self.producer.get(name)
        if node is None or name in self.fixed or self.stays_whole(node):
            return None
        return self._member(node, self.node_map(node).backward(part, list(node.outputs).index(name)))

    def taking(self, node: Node, tiles: Mapping[str, Part]) -> Member | None:
        """The node, set up to read only tiles of these tensors. None where it cannot."""
        parts = {at: tiles[name] for at, name in enumerate(node.inputs) if name in tiles}
        if self.stays_whole(node) or not parts:
            return None
        first = min(parts)
        member = self._member(node, self.node_map(node).forward(parts[first], first))
        return member if member and parts.items() <= member.inputs.items() else None

    def stays_whole(self, node: Node) -> bool:
        """Whether a node must not be tiled. Known values may become sizes later, and a Loop would hide them."""
        has_values = any(fact.values is not None for fact in self.steps[node].outputs)
        return node in self._with_unknowns or has_values or node.index in self.barred or bool(node.signature.bodies)

    def _member(self, node: Node, route: Route) -> Member | None:
        """Every tensor that has the axis must be tiled along it, but an input of size 1 is the same for every tile."""
        link = route.link
        if link is None or link.outputs.keys() != route.outputs.keys():
            return None
        if link.shifted and not all(part.is_whole for part in route.outputs.values()):
            return None
        shapes = {at: self.shape(node.inputs[at]) for at in link.inputs}
        if None in shapes.values() or any(self.shape(node.outputs[at]) is None for at in link.outputs):
            return None
        if self.node_map(node).is_view:
            return self._view(Member(node, link, route.inputs, route.outputs))
        varying = {at: axis for at, axis in link.inputs.items() if (shapes[at] or ())[axis] != 1}
        if not varying.keys() <= route.inputs.keys():
            return None
        return Member(node, link._replace(inputs=varying), {at: route.inputs[at] for at in varying}, route.outputs)

    def same(self, left: Size, right: Size) -> bool:
        return left == right or self.trace.decide(eq(left, right)) is True

    def _view(self, member: Member) -> Member | None:
        """Find the entry of a Reshape's target that must change for a tile. None where no one entry would do."""
        node, before, after = member.node, member.inputs[0], member.outputs[0]
        if node.op_type == "Squeeze" and not self.node_map(node).links:
            return None  # it lists no axes, so it would also squeeze a tile of length 1
        if node.op_type != "Reshape":
            return member
        target, copied = self.facts[node.inputs[1]].values, self.copied_axes(node)
        if target is None or None in target:
            return None
        if before.axis in copied or after.axis in copied:
            return member if before.axis == after.axis else None
        if target[after.axis] == -1:
            return member
        is_stated = self.same(target[after.axis], after.axis_size)
        return member._replace(link=member.link._replace(stated=(1, after.axis))) if is_stated else None
