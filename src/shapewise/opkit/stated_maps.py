"""From what a rule states about its indices to an IndexMap.

The walk only records the statements. They are worked out here, against the node's shapes, when the map is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shapewise.dims import Size
from shapewise.opkit.indexing import IndexMap, Link, Slide, Window
from shapewise.opkit.registry import MapKind
from shapewise.opkit.tensor import Fact, Shape, Tensor, Undetermined

# A function of the node's Operands, and its other arguments. It is no closure, so that a Step can be pickled.
Statement: TypeAlias = tuple[Callable[..., Iterable[Link | Slide]], tuple[Any, ...]]


@dataclass
class Operands:
    """The inputs that a node is given and the outputs that it names, by their places."""

    inputs: Mapping[int, Fact]
    outputs: Mapping[int, Fact]

    @staticmethod
    def of(inputs: Sequence[Fact | None], outputs: Sequence[Fact], wanted: Sequence[bool]) -> Operands:
        return Operands(
            {at: fact for at, fact in enumerate(inputs) if fact is not None},
            {at: fact for at, (fact, is_wanted) in enumerate(zip(outputs, wanted)) if is_wanted},
        )

    def input(self, at: int) -> Shape:
        return _shape(self.inputs.get(at))

    def output(self, at: int | None = None) -> Shape:
        """Without `at`, the first that the node names."""
        return _shape(self.outputs.get(min(self.outputs, default=0) if at is None else at))


def _shape(fact: Fact | None) -> Shape:
    if not isinstance(fact, Tensor):
        raise Undetermined("an input or an output is no tensor")
    return fact.shape


def built(kind: MapKind, statements: Iterable[Statement], node: Operands) -> IndexMap:
    """Raises Undetermined where the map needs a rank that is unknown."""
    found = [each for state, arguments in _KINDS.get(kind, statements) for each in state(node, *arguments)]
    links = tuple(each for each in found if isinstance(each, Link))
    return IndexMap(links, tuple(each for each in found if isinstance(each, Slide)), is_view=kind == "view")


def link(
    node: Operands,
    axis: int | Mapping[int, int],
    inputs: Mapping[int, int],
    broadcasts: bool = False,
    stated: tuple[int, int] | None = None,
    shifted: tuple[int, int] | None = None,
) -> Iterator[Link]:
    """An input drops out if it is absent, lacks the axis, or serves all of a longer axis with one element."""
    if isinstance(axis, int):
        axis = dict.fromkeys(node.outputs, axis if axis >= 0 else axis + len(node.output()))
    outputs = {at: own for at, own in axis.items() if at in node.outputs}
    if not outputs or not all(0 <= own < len(node.output(at)) for at, own in outputs.items()):
        return
    keeps_ones = broadcasts or all(node.output(at)[own] == 1 for at, own in outputs.items())
    linked = {}
    for at, own in inputs.items():
        shape = node.input(at) if at in node.inputs else ()
        if -len(shape) <= own < len(shape) and (keeps_ones or shape[own] != 1):
            linked[at] = own % len(shape)
    yield Link(linked, outputs, stated, shifted, broadcasts)


def all_but(
    node: Operands, axes: Collection[int], inputs: Collection[int] | None = (0,), broadcasts: bool = True
) -> Iterator[Link]:
    """The inputs line up with the output from the last axis. None stands for all of them."""
    rank, places = len(node.output()), node.inputs if inputs is None else inputs
    for axis in range(rank):
        if axis not in axes and axis - rank not in axes:
            yield from link(node, axis, dict.fromkeys(places, axis - rank), broadcasts)


def _batch(node: Operands) -> Iterator[Link]:
    if len(node.input(0)) > 1:  # a vector is one sample
        yield from link(node, 0, {0: 0})


def slide(node: Operands, axis: int, window: Window, at: int = 0) -> Iterator[Slide]:
    for output in node.outputs:
        yield Slide(output, axis % len(node.output(output)), at, axis % len(node.input(at)), window)


def shift(node: Operands, axis: int, start: Size, step: int = 1, at: int = 0, output: int = 0) -> Iterator[Slide]:
    """Position `i` of the output is position `start + i * step` of the input, where the input has one."""
    if output in node.outputs:
        after = start + (node.output(output)[axis] - 1) * step + 1 - node.input(at)[axis]
        yield Slide(output, axis, at, axis, Window(1, step, 1, -start, after, same=False))


_KINDS: dict[MapKind, Sequence[Statement]] = {
    "unary": [(all_but, ((),))],
    "elementwise": [(all_but, ((), None))],
    "rowwise": [(all_but, ([-1],))],
    "batch": [(_batch, ())],
    "view": [],
    "whole": [],
}
