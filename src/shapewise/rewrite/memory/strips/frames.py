"""Following one spatial axis through a graph."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from math import lcm

from shapewise.analysis.flow import Flow
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.rewrite.memory.strips.stencils import Stencil, stencil_of


def spatial_axes(flow: Flow, node: Node) -> list[int]:
    """The axes of the first input along which a node has windows. A Slice or a Concat may be along any, so has none."""
    known = flow.node_map(node)
    if node.op_type == "Resize":
        return sorted(set(range(len(flow.dims(node.inputs[0])))) - {link.inputs[0] for link in known.links})
    if node.op_type in ("Slice", "Concat", "Split"):
        return []
    return sorted({each.input_axis for each in known.slides} | {each.axis for each in known.spreads})


class Frames:
    """Where the axis lies in each tensor, and each node's stencil. `direction` is 0 for the first spatial axis.

    A tensor's `pitch` is the length of one of its rows, in a measure that all share: it doubles at a stride of 2.
    """

    def __init__(self, flow: Flow, direction: int) -> None:
        self.flow, self.direction = flow, direction
        self.parts: dict[str, Part] = {}
        self.stencils: dict[Node, Stencil] = {}
        self._pitches: dict[str, Fraction] = {}
        self._connected: dict[str, list[str]] = {}  # the tensors whose pitches are tied to this one's
        for node in flow.nodes:
            if not flow.fixed.issuperset(node.outputs):
                self._adopt(node, self._onward(node))
        for node in reversed(flow.nodes):  # those before the first window, as where an image is normalised
            if node not in self.stencils and not flow.fixed.issuperset(node.outputs):
                self._adopt(node, self._backward(node))
        scale = lcm(*(each.denominator for each in self._pitches.values()))
        self.pitch = {name: int(each * scale) for name, each in self._pitches.items()}

    def has(self, name: str, part: Part) -> bool:
        """Whether the tensor's own strips are along this part."""
        own = self.parts.get(name)
        return own is not None and own._replace(length=part.length) == part

    def _onward(self, node: Node) -> Iterator[Stencil | None]:
        for at, name in enumerate(node.inputs):
            if name in self.parts:
                yield stencil_of(self.flow, node, at, self.parts[name])
        if axes := spatial_axes(self.flow, node):
            axis = axes[min(self.direction, len(axes) - 1)]
            stencil = stencil_of(self.flow, node, 0, Part(axis, self.flow.dims(node.inputs[0])[axis]))
            # What is made of a pooled tensor, as the gate in squeeze-and-excite, is no part of the image.
            if stencil and all(part.length != 1 for part in stencil.outputs.values()):
                yield stencil

    def _backward(self, node: Node) -> Iterator[Stencil | None]:
        if part := self.parts.get(node.outputs[0]):
            for at, own in self.flow.node_map(node).backward(part).inputs.items():
                yield stencil_of(self.flow, node, at, own) if own.is_whole else None

    def _adopt(self, node: Node, candidates: Iterator[Stencil | None]) -> None:
        for stencil in filter(None, candidates):
            taken = {at: (node.inputs[at], reach.part) for at, reach in stencil.inputs.items()}
            made = [(node.outputs[at], part) for at, part in stencil.outputs.items()]
            if any(name in self.parts and not self.has(name, part) for name, part in (*taken.values(), *made)):
                continue
            rows = [(name, Fraction(1)) for name, _ in made]
            rows += [(node.inputs[at], Fraction(reach.times, reach.over)) for at, reach in stencil.inputs.items()]
            if len(dict(taken.values())) == len(set(taken.values())) and self._tie(rows):
                for name, part in (*taken.values(), *made):
                    self.parts.setdefault(name, part)
                self.stencils[node] = stencil
                return

    def _tie(self, pitches: list[tuple[str, Fraction]]) -> bool:
        """Give these tensors pitches in this proportion. False where they already have others."""
        first, base = pitches[0]
        for name, relative in pitches:
            own = self._connected.setdefault(name, [name])
            change = self._pitches.setdefault(first, base) * relative / base / self._pitches.setdefault(name, relative)
            if own is (joined := self._connected[first]):
                if change != 1:
                    return False
                continue
            if len(own) > len(joined):
                own, joined, change = joined, own, 1 / change
            for each in own:
                self._pitches[each] *= change
                self._connected[each] = joined
            joined += own
        return True
