"""Where a size comes from: back through the nodes, to the input or the constant in which it starts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shapewise.dims import Dim, Size, symbols_of
from shapewise.graph.dtypes import INTEGERS
from shapewise.graph.records import Node
from shapewise.opkit.node_map import NodeMap
from shapewise.opkit.tensor import Element, Fact, Tensor
from shapewise.opkit.trace import Step, Trace

# The input that holds the output's sizes. Index maps name it only for an axis along which the node can be tiled.
_SIZES_AT = {"Reshape": 1, "Expand": 1, "Resize": 3}
_MOST_VALUES_SHOWN = 8


class Place(NamedTuple):
    """An axis of a tensor, or an element of one that holds sizes."""

    tensor: str
    at: int
    is_element: bool = False


class Cause(NamedTuple):
    place: Place
    size: Element
    node: Node | None  # None for an input or an initializer
    is_origin: bool


def shown(fact: Fact) -> str:
    """The values of a tensor that holds sizes, and else its type and shape."""
    values = fact.values if fact.dtype in INTEGERS and len(fact.dims or ()) <= 1 else None
    if not values or len(values) > _MOST_VALUES_SHOWN or None in values:
        return repr(fact)
    return f"[{','.join(map(str, values))}]" if fact.dims else str(values[0])


class Provenance:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._made = {
            name: each for each in enumerate(zip(trace.graph.nodes, trace.steps)) for name in each[1][0].outputs
        }

    def size_at(self, place: Place) -> Element:
        fact = self._trace.facts.get(place.tensor)
        listed = None if fact is None else fact.values if place.is_element else fact.dims
        return listed[place.at] if listed and place.at < len(listed) else None

    def places_in(self, names: Iterable[str]) -> Iterator[Place]:
        for name in filter(None, names):
            fact = self._trace.facts.get(name)
            if isinstance(fact, Tensor) and fact.values is not None and len(fact.dims or ()) <= 1:
                yield from (Place(name, at, True) for at in range(len(fact.values)))
            elif fact is not None:
                yield from (Place(name, at) for at in range(len(fact.dims or ())))

    def causes(self, starts: Iterable[Place]) -> list[Cause]:
        """In running order. A node that only hands the size on is left out."""
        pending, found = list(starts), dict[Place, Cause | None]()
        while pending:
            if (place := pending.pop()) in found:
                continue
            size, (_, (node, step)) = self.size_at(place), self._made.get(place.tensor, (0, (None, None)))
            sources = list(self._sources(node, step, place, size)) if node and step else []
            is_handed_on = [(each.is_element, self.size_at(each)) for each in sources] == [(place.is_element, size)]
            found[place] = None if is_handed_on else Cause(place, size, node, not sources)
            pending += sources
        causes = (each for each in found.values() if each)
        return sorted(causes, key=lambda each: self._made.get(each.place.tensor, (-1,))[0])

    def _sources(self, node: Node, step: Step, place: Place, size: Element) -> Iterable[Place]:
        if place.is_element:
            return self._of_element(node, step, place, size)
        at = _SIZES_AT.get(node.op_type, len(node.inputs))
        if at < len(node.inputs) and (target := step.inputs[at]) and target.values:
            stated = Place(node.inputs[at], place.at + len(target.values) - len(step.outputs[0].dims or ()), True)
            is_broadcast = node.op_type == "Expand" and size in ((step.inputs[0] or target).dims or ())
            if stated.at >= 0 and self.size_at(stated) == size and not is_broadcast:
                return [stated]
        known, output = NodeMap.of(step), list(node.outputs).index(place.tensor)
        axes = [Place(node.inputs[at], axis) for at, axis in known.axes_behind(place.at, output)]
        stating = [link.stated for link in known.links if link.stated and link.outputs.get(output) == place.at]
        mapped = [*axes, *(Place(node.inputs[at], element, True) for at, element in stating)]
        others = list(self.places_in(node.reads))
        if mapped:  # no other axis has a part in it, but a value may: the end of a Slice, for example
            return self._resembling(size, mapped, [each for each in others if each.is_element])
        return self._resembling(size, [Place(name, place.at) for name in node.inputs[:1]], others)

    def _resembling(self, size: Element, likeliest: Sequence[Place], others: Iterable[Place]) -> list[Place]:
        """The first place that has this very size, or else all that have a part in it."""
        places = [*likeliest, *others]
        if size is None or (same := [each for each in places if self.size_at(each) == size]):
            return [] if size is None else same[:1]
        names, parts = _symbols(size), dict[Element, Place]()
        for each in places:
            if not _symbols(self.size_at(each)).isdisjoint(names) or (each in likeliest and not names):
                parts.setdefault(self.size_at(each), each)
        return list(parts.values())

    def _of_element(self, node: Node, step: Step, place: Place, size: Element) -> list[Place]:
        inputs = [(name, fact.values or ()) for name, fact in zip(node.inputs, step.inputs) if fact]
        if node.op_type == "Shape":
            start = node.signature.attributes["start"].i if "start" in node.signature.attributes else 0
            return (
                [Place(node.inputs[0], range(len(step.inputs[0].dims or ()))[start:][place.at])]
                if step.inputs[0]
                else []
            )
        if node.op_type == "Concat":
            return list(self.places_in(node.inputs))[place.at :][:1]
        if node.op_type == "Gather" and inputs[0][1] and isinstance(index := [*inputs[1][1], None][place.at], int):
            return [Place(node.inputs[0], index % len(inputs[0][1]), True)]
        if (
            node.op_type == "Where"
            and all(values for _, values in inputs)
            and set(conditions := inputs[0][1]) <= {0, 1}
        ):
            name, values = inputs[1 if conditions[min(place.at, len(conditions) - 1)] == 1 else 2]
            return [Place(name, min(place.at, len(values) - 1), True)]
        if node.op_type in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"):
            return [Place(name, min(place.at, len(values) - 1), True) for name, values in inputs if values]
        likeliest = [Place(name, place.at, True) for name in node.inputs[:1]]
        return self._resembling(size, likeliest, self.places_in(node.reads))

    def constant_behind(self, node: Node, numbers: Iterable[Size]) -> Cause | None:
        """Where one of these numbers enters, on its way to this node's inputs."""
        wanted = {each for each in numbers if isinstance(each, int) and each > 1}
        starts = [each for each in self.places_in(node.reads) if self.size_at(each) in wanted]
        causes = self.causes(sorted(starts, key=lambda each: not each.is_element)[:1])
        used = [each for each in causes if each.size in wanted and each.node and each.node.op_type != "Constant"]
        return next(iter(used or causes), None)


def _symbols(size: Element) -> frozenset[str]:
    return symbols_of(size) if isinstance(size, Dim) else frozenset()
