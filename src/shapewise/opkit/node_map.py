"""The two questions that an index map answers: which region does this region need, and where does this axis go."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from shapewise.dims import Size, at_least, equal, maximum, minimum
from shapewise.opkit.indexing import (
    Box,
    IndexMap,
    Link,
    Part,
    Same,
    Sizes,
    Slide,
    Span,
    Spread,
    box_in_view,
    overlaps,
    places_in_view,
)
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Step


class Action(Enum):
    """What a node does along an axis."""

    SAME = auto()  # each position stays apart from the others
    BROADCAST = auto()  # an input of size 1 is, or may be, broadcast along it
    WINDOW = auto()  # as in a convolution, and in a Slice, Pad, Concat or Split
    REGROUPED = auto()  # a view merges, splits, adds or drops it
    REDUCED = auto()  # any position may depend on all of them
    OPAQUE = auto()


class Route(NamedTuple):
    """How a part of an axis passes through a node: the inputs and outputs that provably hold it unchanged."""

    action: Action
    inputs: Mapping[int, Part] = {}
    outputs: Mapping[int, Part] = {}
    link: Link | None = None


class NodeMap(NamedTuple):
    """An index map with the shapes of one node. A shape is None where it is absent or unknown."""

    index_map: IndexMap | None
    inputs: Sequence[Sizes | None]
    outputs: Sequence[Sizes | None]
    same: Same = equal

    @staticmethod
    def of(step: Step, same: Same = equal) -> NodeMap:
        return NodeMap(step.index_map, _shapes(step.inputs), _shapes(step.outputs), same)

    @property
    def links(self) -> tuple[Link, ...]:
        return self.index_map.links if self.index_map else ()

    @property
    def slides(self) -> tuple[Slide, ...]:
        return self.index_map.slides if self.index_map else ()

    @property
    def spreads(self) -> tuple[Spread, ...]:
        return self.index_map.spreads if self.index_map else ()

    @property
    def is_view(self) -> bool:
        return self.index_map is not None and self.index_map.is_view

    # Which region of each input does a region of an output need?

    def needed(self, box: Box, output: int = 0, *, clipped: bool = True) -> list[Box]:
        """A region for each input. It may hold more than is read, and never holds less.

        Unless `clipped`, a window's span takes in the padding, and so may reach outside the input.
        """
        boxes: list[dict[int, Span]] = [{} for _ in self.inputs]
        if (shape := self.outputs[output]) is None:
            return [*boxes]
        if self.is_view:
            return [{} if self.inputs[0] is None else box_in_view(box, shape, self.inputs[0], self.same), *boxes[1:]]
        for slide in self.slides:
            if slide.output == output and slide.axis in box and (source := self.inputs[slide.input]) is not None:
                span, length = slide.window.reads(box[slide.axis]), source[slide.input_axis]
                # Other padding than a constant is made of elements from elsewhere on the axis.
                if slide.fill == "constant" or (at_least(span[0], 0) and at_least(length, span[1])):
                    boxes[slide.input][slide.input_axis] = _clipped(span, length) if clipped else span
        for axis, window, _ in self.spreads:
            if axis in box and (source := self.inputs[0]) is not None:
                boxes[0][axis] = _clipped(window.touching(box[axis]), source[axis])
        for axis, span in box.items():
            for at, part in self.backward(Part(axis, shape[axis]), output).inputs.items():
                boxes[at][part.axis] = span
        return [*boxes]

    # Where does an axis go, and what acts along it?

    def forward(self, part: Part, input: int = 0) -> Route:
        """From a part of an input's axis."""
        if self.is_view and input == 0:
            places = self._places(part, self.inputs[0], self.outputs[0])
            return self._through_view((part, place) for place in places)
        if link := next((each for each in self.links if each.inputs.get(input) == part.axis), None):
            return self._along(link, part)
        windows = [(each.input, each.input_axis) for each in self.slides] + [(0, each.axis) for each in self.spreads]
        return self._unlinked((input, part.axis) in windows)

    def backward(self, part: Part, output: int = 0) -> Route:
        """From a part of an output's axis."""
        if self.is_view and output == 0:
            places = self._places(part, self.outputs[0], self.inputs[0])
            return self._through_view((place, part) for place in places)
        if link := next((each for each in self.links if each.outputs.get(output) == part.axis), None):
            return self._along(link, part)
        windows = [(each.output, each.axis) for each in self.slides] + [(0, each.axis) for each in self.spreads]
        return self._unlinked((output, part.axis) in windows)

    def source_axis(self, axis: int, output: int = 0) -> int | None:
        """The axis of the first input that an output has unchanged as this axis."""
        shape = self.outputs[output]
        route = None if shape is None else self.backward(Part(axis, shape[axis]), output)
        return route.inputs[0].axis if route and route.action is Action.SAME and 0 in route.inputs else None

    def axes_behind(self, axis: int, output: int = 0) -> list[tuple[int, int]]:
        """The (input, axis) pairs that an output's axis is made from, whatever the node does along it."""
        links = (link for link in self.links if link.outputs.get(output) == axis)
        found = [pair for link in links for pair in link.inputs.items()]
        found += [(each.input, each.input_axis) for each in self.slides if (each.output, each.axis) == (output, axis)]
        found += [(0, axis) for each in self.spreads if each.axis == axis]
        source, view = self.inputs[0] if self.is_view else None, self.outputs[output]
        if source is not None and view is not None:
            factors = (each for each in overlaps(source, view, self.same) or () if each.axis == axis)
            found += [(0, own) for each in factors for own in each.source]
        return list(dict.fromkeys(found))

    def _along(self, link: Link, part: Part) -> Route:
        def holders(axes: Mapping[int, int], shapes: Sequence[Sizes | None]) -> dict[int, Part]:
            sizes = {at: shape[axis] for at, axis in axes.items() if (shape := shapes[at]) is not None}
            return {at: part._replace(axis=axes[at]) for at, size in sizes.items() if self.same(size, part.axis_size)}

        inputs, outputs = holders(link.inputs, self.inputs), holders(link.outputs, self.outputs)
        return Route(Action.SAME if outputs else Action.BROADCAST, inputs, outputs, link)

    def _unlinked(self, has_window: bool) -> Route:
        return Route(Action.OPAQUE if self.index_map is None else Action.WINDOW if has_window else Action.REDUCED)

    def _places(self, part: Part, source: Sizes | None, view: Sizes | None) -> Iterable[Part]:
        return () if source is None or view is None else places_in_view(part, source, view, self.same)

    def _through_view(self, places: Iterable[tuple[Part, Part]]) -> Route:
        """A part of length 1 may fit in several places. The view's links, if it has any, say which."""
        for before, after in places:
            link = Link({0: before.axis}, {0: after.axis})
            if not self.links or link in self.links:
                action = Action.SAME if before.is_whole and after.is_whole else Action.REGROUPED
                return Route(action, {0: before}, {0: after}, link)
        return Route(Action.REGROUPED)


def _clipped(span: Span, length: Size) -> Span:
    start, stop = (minimum(maximum(each, 0), length) for each in span)
    return start, stop


def _shapes(facts: Iterable[Fact | None]) -> list[Sizes | None]:
    return [fact.dims if isinstance(fact, Tensor) else None for fact in facts]
