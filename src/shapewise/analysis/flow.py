"""The main graph as tensors that can be cut along an axis, and the nodes that pass a cut on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from shapewise.cost.load_time import fixed_tensors
from shapewise.dims import Size, eq
from shapewise.graph.dtypes import BITS
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Link, Part, places_in_view
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.opkit.trace import Trace


class Member(NamedTuple):
    """A node as it computes one piece."""

    node: Node
    link: Link
    inputs: Mapping[int, Part]
    outputs: Mapping[int, Part]

    @property
    def takes(self) -> list[tuple[str, Part]]:
        return [(self.node.inputs[at], cut) for at, cut in self.inputs.items()]

    @property
    def makes(self) -> list[tuple[str, Part]]:
        return [(self.node.outputs[at], cut) for at, cut in self.outputs.items()]


class Flow:
    """`trace` holds only what is certain. `nonempty` are the symbols that it takes to be at least 1."""

    def __init__(self, trace: Trace, opset: int, nonempty: Collection[str] = ()) -> None:
        self.trace, self.opset, self.nonempty = trace, opset, nonempty
        self.barred: set[int] = set()  # the places in the file of nodes that must stay whole
        self.nodes, self.outputs = trace.graph.nodes, set(trace.graph.outputs)
        self.steps = dict(zip(self.nodes, trace.steps))
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.producer = {name: node for node in self.nodes for name in node.outputs if name}
        self.fixed = fixed_tensors(trace, (*trace.graph.inputs, *trace.graph.captures))
        self.consumers: dict[str, list[Node]] = {name: [] for name in self.producer}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                self.consumers.setdefault(name, []).append(node)
        self._inventors = {each.node for each in trace.findings.unknowns}  # a Loop would give their sizes new names
        self.index_map = cache(lambda node: self.steps[node].index_map)

    def links(self, node: Node) -> tuple[Link, ...]:
        return known.links if (known := self.index_map(node)) else ()

    def shape(self, name: str) -> Shape | None:
        """None for what cannot be cut: no tensor, or one that Gather or Transpose does not take."""
        fact = self.trace.facts.get(name)
        return fact.dims if isinstance(fact, Tensor) and BITS.get(fact.dtype, 0) >= 8 else None

    def cuts_of(self, name: str) -> list[Part]:
        return [Part(axis, size) for axis, size in enumerate(self.shape(name) or ()) if size != 1]

    def is_view(self, node: Node) -> bool:
        return (known := self.index_map(node)) is not None and known.is_view

    def making(self, name: str, cut: Part) -> Member | None:
        """The producer of a tensor, as it makes a piece of it."""
        node = self.producer.get(name)
        if node is None or name in self.fixed or self._stays_whole(node):
            return None
        if self.is_view(node):
            return self._view(node, self.carried(cut, name, node.inputs[0]), cut)
        place = list(node.outputs).index(name)
        return next(self._members(node, cut, (x for x in self._links(node) if x.outputs.get(place) == cut.axis)), None)

    def taking(self, node: Node, pieces: Mapping[str, Part]) -> Member | None:
        """A node as it works on pieces of these tensors, none of which it can have whole."""
        cuts = {at: pieces[name] for at, name in enumerate(node.inputs) if name in pieces}
        if self._stays_whole(node) or not cuts:
            return None
        first = next(iter(cuts.values()))
        if self.is_view(node):
            after = self.carried(first, node.inputs[0], node.outputs[0])
            return self._view(node, first, after) if list(cuts) == [0] else None
        members = self._members(node, first, self._links(node))
        return next((each for each in members if cuts.items() <= each.inputs.items()), None)

    def _links(self, node: Node) -> Iterator[Link]:
        """An input of size 1 is the same for every piece."""
        for link in self.links(node):
            shapes = {at: self.shape(node.inputs[at]) for at in link.inputs}
            varying = {at: axis for at, axis in link.inputs.items() if not (x := shapes[at]) or x[axis] != 1}
            yield link._replace(inputs=varying)

    def _stays_whole(self, node: Node) -> bool:
        """Values that the analysis follows may be sizes further on, and it would lose them in a Loop."""
        has_values = any(fact.values is not None for fact in self.steps[node].outputs)
        return node in self._inventors or has_values or node.index in self.barred or bool(node.signature.bodies)

    def _members(self, node: Node, like: Part, links: Iterator[Link]) -> Iterator[Member]:
        size = like.outer * like.length * like.inner
        for link in links:
            inputs, outputs = (
                {at: like._replace(axis=axis) for at, axis in each.items()} for each in (link.inputs, link.outputs)
            )
            member = Member(node, link, inputs, outputs)
            shapes = [(self.shape(name), cut.axis) for name, cut in (*member.takes, *member.makes)]
            fits = all(shape and self.same(shape[axis], size) for shape, axis in shapes)
            if fits and (like.is_whole or link.shifted is None):
                yield member

    def same(self, left: Size, right: Size) -> bool:
        return left == right or self.trace.decide(eq(left, right)) is True

    def carried(self, cut: Part, source: str, result: str) -> Part | None:
        """The same elements in a view of another shape, where they lie within one axis."""
        old, new = self.shape(source), self.shape(result)
        return None if old is None or new is None else next(places_in_view(cut, old, new, self.same), None)

    def _view(self, node: Node, before: Part | None, after: Part | None) -> Member | None:
        if before is None or after is None:
            return None
        link, attributes = Link({0: before.axis}, {0: after.axis}), node.signature.attributes
        if node.op_type == "Squeeze" and "axes" not in attributes and not any(node.inputs[1:]):
            return None  # it would drop the axis of a piece of one
        if node.op_type == "Reshape":
            target = self.trace.facts[node.inputs[1]].values
            if target is None or None in target:
                return None
            is_zero_a_size = "allowzero" in attributes and attributes["allowzero"].i
            copied = [] if is_zero_a_size else [axis for axis, entry in enumerate(target) if entry == 0]
            if (before.axis in copied or after.axis in copied) and before.axis != after.axis:
                return None
            if target[after.axis] != -1 and after.axis not in copied:
                if not self.same(target[after.axis], after.outer * after.length * after.inner):
                    return None
                link = link._replace(stated=(1, after.axis))
        return Member(node, link, {0: before}, {0: after})
