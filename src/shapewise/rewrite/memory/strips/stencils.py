"""How one node acts along the axis of the strips."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, le
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Link, Part, Slide, Spread
from shapewise.rewrite.memory.strips.resampling import can_resample
from shapewise.rewrite.memory.strips.statistics import can_normalize, can_reduce

_BOUNDS_TRIED = (0, 1, 2, 3, *(2**power for power in range(2, 11)))


class Margins(NamedTuple):
    """How many rows are spoiled where a tensor is cut short."""

    front: int = 0  # after the cut
    back: int = 0  # before it, counted from the end of what the nodes make of the shorter tensor
    spliced: int = 0  # before it, where other rows follow the cut


class Reach(NamedTuple):
    """How a node reads one input. It makes `times` rows for each `over` rows, and `widening` adds to the margins."""

    part: Part
    times: int = 1
    over: int = 1
    widening: Margins = Margins()
    least: int = 0  # rows that a strip must have for the node to treat it as it does the whole
    wraps: bool = False  # its padding comes from the other end

    def margins_after(self, margins: Margins) -> Margins:
        widened = (rows * self.times + more for rows, more in zip(margins, self.widening))
        return Margins(*(max(0, -(-rows // self.over)) for rows in widened))


class Kind(Enum):
    LOCAL = auto()  # a copy of the node runs on each strip
    RESAMPLED = auto()  # a Resize whose rows each pick their own rows from a stored tensor
    REDUCED = auto()  # it folds the whole axis, which takes a pass over the strips
    NORMALIZED = auto()  # it is local once such a pass has found its mean and variance


class Stencil(NamedTuple):
    """The inputs and outputs, by their places, that are strips. The other inputs are read whole."""

    kind: Kind
    inputs: Mapping[int, Reach]
    outputs: Mapping[int, Part]
    stated: tuple[int, int] | None = None  # the (input, element) that holds the size of the output's axis

    @property
    def is_pointwise(self) -> bool:
        return self.kind is Kind.LOCAL and all(each == Reach(each.part) for each in self.inputs.values())


def stencil_of(flow: Flow, node: Node, at: int, part: Part) -> Stencil | None:
    """The node, set up for strips of this part of an input. None where it needs that input whole."""
    known = flow.node_map(node)
    shapes = map(flow.shape, (node.inputs[at], *filter(None, node.outputs)))
    if flow.stays_whole(node) or known.index_map is None or None in shapes:
        return None
    if known.is_view:
        return _viewed(flow, node, part) if at == 0 else None
    if link := known.forward(part, at).link:
        return _linked(flow, node, link, part)
    if at == 0 and can_normalize(flow, node, part):
        return Stencil(Kind.NORMALIZED, {0: Reach(part)}, {0: part})
    if not part.is_whole or any(node.outputs[1:]):
        return None
    output = {0: _whole(flow, node.outputs[0], part.axis)} if part.axis < len(flow.dims(node.outputs[0])) else {}
    slides = [each for each in known.slides if each.input_axis == part.axis]
    if any(each.input == at for each in slides) and node.op_type not in ("Concat", "Split"):
        reaches = {each.input: reach for each in slides if (reach := _slid(flow, node, each))}
        return Stencil(Kind.LOCAL, reaches, output) if len(reaches) == len(slides) else None
    if at != 0:
        return None
    for spread in (each for each in known.spreads if each.axis == part.axis):
        return (reach := _spread(flow, part, spread)) and Stencil(Kind.LOCAL, {0: reach}, output, spread.stated)
    if can_resample(flow, node):
        return Stencil(Kind.RESAMPLED, {}, output)
    return Stencil(Kind.REDUCED, {0: Reach(part)}, {}) if can_reduce(flow, node, part) else None


def _whole(flow: Flow, name: str, axis: int) -> Part:
    return Part(axis, flow.dims(name)[axis])


def _most(flow: Flow, size: Size) -> int | None:
    """A proved upper bound. A padding that is computed from the sizes is mostly a remainder, and so has one."""
    return size if isinstance(size, int) else next((n for n in _BOUNDS_TRIED if flow.trace.decide(le(size, n))), None)


def _widening(flow: Flow, *sizes: Size) -> Margins | None:
    found = [rows for size in sizes if (rows := _most(flow, size)) is not None]
    return Margins(*found) if len(found) == len(sizes) else None


def _slid(flow: Flow, node: Node, slide: Slide) -> Reach | None:
    window = slide.window
    before, after, stride = window.before, 0 if node.op_type == "Slice" else window.after, window.stride
    # The last window of a pool may overhang the padding by less than a stride.
    widening = _widening(flow, before, after + stride - 1, window.extent - before - stride)
    if widening is None:
        return None
    copied = 0 if slide.fill == "constant" else max(widening.front, widening.back) + 1
    part = _whole(flow, node.inputs[slide.input], slide.input_axis)
    return Reach(part, 1, stride, widening, copied, wraps=slide.fill == "wrap")


def _spread(flow: Flow, part: Part, spread: Spread) -> Reach | None:
    window = spread.window
    overlap = window.extent - window.stride
    widening = _widening(flow, overlap - window.before, overlap - window.after, window.before)
    return widening and Reach(part, window.stride, 1, widening)


def _linked(flow: Flow, node: Node, link: Link, part: Part) -> Stencil | None:
    def part_of(name: str, axis: int) -> Part:
        return _whole(flow, name, axis) if part.is_whole else part._replace(axis=axis)

    if link.shifted or any(flow.shape(node.inputs[at]) is None for at in link.inputs):
        return None
    outputs = {at: part_of(node.outputs[at], axis) for at, axis in link.outputs.items()}
    first = min(outputs)
    size, inputs = flow.dims(node.outputs[first])[link.outputs[first]], {}
    for at, axis in link.inputs.items():
        own = flow.dims(node.inputs[at])[axis]
        if flow.same(own, size):
            inputs[at] = Reach(part_of(node.inputs[at], axis))
        elif own != 1:
            # It may have one row, and be broadcast. If the sizes are always close, that is so only in a lone strip.
            if not part.is_whole or (gap := _most(flow, size - own)) is None:
                return None
            inputs[at] = Reach(part_of(node.inputs[at], axis), least=gap + 2)
    return Stencil(Kind.LOCAL, inputs, outputs, link.stated)


def _viewed(flow: Flow, node: Node, part: Part) -> Stencil | None:
    """A view may also merge the axis with a fixed one after it, as a pixel shuffle does, or split one off."""
    view = flow.dims(node.outputs[0])
    splits = [
        Part(part.axis, length, 1, inner)
        for length, inner in pairwise(view)
        if part.is_whole and isinstance(inner, int) and inner > 1 and flow.same(length * inner, part.length)
    ]
    for each in (part, *splits):
        if member := flow.taking(node, {node.inputs[0]: each}):
            result, times, over = member.outputs[0], 1, 1 if each is part else int(each.inner)
            if result.outer == 1 and isinstance(inner := result.inner, int) and inner > 0:
                times, result = inner, _whole(flow, node.outputs[0], result.axis)
            return Stencil(Kind.LOCAL, {0: Reach(part, times, over)}, {0: result}, member.link.stated)
    return None
