"""From what a rule states about its indices to an IndexMap.

The walk only records the statements. They are worked out here, against the node's shapes, when the map is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shapewise.dims import Relation, Size, eq, le
from shapewise.opkit.indexing import IndexMap, Link, Slide, Spread, Window
from shapewise.opkit.registry import MapKind
from shapewise.opkit.tensor import Fact, Shape, Tensor, Undetermined

# A function of the node's Operands, and its other arguments. It is no closure, so that a Step can be pickled.
Statement: TypeAlias = tuple[Callable[..., Iterable[Link | Slide | Spread]], tuple[Any, ...]]
Decide: TypeAlias = Callable[[Relation], bool | None]


class MalformedMap(Exception):
    """A statement does not fit the node's shapes."""


@dataclass
class Operands:
    """The inputs that a node is given and the outputs that it names, by their places."""

    inputs: Mapping[int, Fact]
    outputs: Mapping[int, Fact]
    is_strict: bool = False  # for a user's rule, in which a statement that does not fit is a mistake

    @staticmethod
    def of(
        inputs: Sequence[Fact | None], outputs: Sequence[Fact], wanted: Sequence[bool], is_strict: bool = False
    ) -> Operands:
        return Operands(
            {at: fact for at, fact in enumerate(inputs) if fact is not None},
            {at: fact for at, (fact, is_wanted) in enumerate(zip(outputs, wanted)) if is_wanted},
            is_strict,
        )

    def input(self, at: int) -> Shape:
        return _shape(self.inputs.get(at))

    def output(self, at: int | None = None) -> Shape:
        """Without `at`, the first that the node names."""
        return _shape(self.outputs.get(min(self.outputs, default=0) if at is None else at))

    def has_axis(self, axis: int, shape: Shape, whose: str) -> bool:
        fits = -len(shape) <= axis < len(shape)
        if self.is_strict and not fits:
            raise MalformedMap(f"it names axis {axis} of {whose}, which has rank {len(shape)}")
        return fits


def _shape(fact: Fact | None) -> Shape:
    if not isinstance(fact, Tensor):
        raise Undetermined("an input or an output is no tensor")
    return fact.shape


def built(kind: MapKind, statements: Iterable[Statement], node: Operands) -> IndexMap:
    """Raises Undetermined where the map needs a rank that is unknown."""
    found = [each for state, arguments in _KINDS.get(kind, statements) for each in state(node, *arguments)]
    links = tuple(each for each in found if isinstance(each, Link))
    slides = tuple(each for each in found if isinstance(each, Slide))
    spreads = tuple(each for each in found if isinstance(each, Spread))
    return IndexMap(links, slides, spreads, is_view=kind == "view")


def check(kind: MapKind, statements: Iterable[Statement], node: Operands, decide: Decide) -> None:
    """Raises MalformedMap where an axis is out of range, or where sizes are proved to disagree."""

    def differ(size: Size, *others: Size) -> bool:
        return all(decide(eq(size, other)) is False for other in others)

    index_map = built(kind, statements, node)
    for each in index_map.links:
        sizes = {f"axis {axis} of input {at}": node.input(at)[axis] for at, axis in each.inputs.items()}
        for at, axis in each.outputs.items():
            size, place = node.output(at)[axis], f"axis {axis} of output {at}"
            for source, own in sizes.items():
                if differ(own, size, 1 if each.broadcasts else size):
                    raise MalformedMap(f"it links {source}, of size {own}, to {place}, of size {size}")
            if each.stated is None and differ(size, 1, *sizes.values()):
                raise MalformedMap(f"it links {place}, of size {size}, to no input of that size")
    for output, axis, at, own, window, _ in index_map.slides:
        if min(window.stride, window.dilation) < 1 or decide(le(window.kernel, 0)):
            raise MalformedMap("a window's kernel, stride and dilation must be at least 1")
        slack, size = window.slack(node.input(at)[own]), node.output(output)[axis]
        count = slack // window.stride + 1
        if differ(size, count, count + 1 if window.stride > 1 else count):  # the last window may overhang
            raise MalformedMap(f"its window has {count} positions, but axis {axis} of output {output} has size {size}")


def link(
    node: Operands,
    axis: int | Mapping[int, int],
    inputs: Mapping[int, int],
    broadcasts: bool = False,
    stated: tuple[int, int] | None = None,
    shifted: tuple[int, int] | None = None,
) -> Iterator[Link]:
    """Yield the Link. It omits an input that is absent, lacks the axis, or is broadcast along it."""
    named = axis if isinstance(axis, Mapping) else dict.fromkeys(node.outputs, axis)
    if node.is_strict and (omitted := node.outputs.keys() - named.keys()):
        raise MalformedMap(f"a link leaves out output {min(omitted)}")
    outputs = {at: own for at, own in named.items() if at in node.outputs}
    if not outputs or not all(node.has_axis(own, node.output(at), f"output {at}") for at, own in outputs.items()):
        return
    keeps_ones = broadcasts or all(node.output(at)[own] == 1 for at, own in outputs.items())
    linked = {}
    for at, own in inputs.items():
        if at not in node.inputs or (broadcasts and own < -len(node.input(at))):
            continue
        if node.has_axis(own, shape := node.input(at), f"input {at}") and (keeps_ones or shape[own] != 1):
            linked[at] = own % len(shape)
    yield Link(linked, {at: own % len(node.output(at)) for at, own in outputs.items()}, stated, shifted, broadcasts)


def all_but(
    node: Operands, axes: Collection[int], inputs: Collection[int] | None = (0,), broadcasts: bool = True
) -> Iterator[Link]:
    """The inputs line up with the output from the last axis. None stands for all of them."""
    rank, places = len(node.output()), node.inputs if inputs is None else inputs
    if node.is_strict:
        for axis in axes:
            node.has_axis(axis, node.output(), "the output")
        widest = max((len(node.input(at)) for at in places if at in node.inputs), default=0)
        if widest != rank:
            raise MalformedMap(f"it lines up inputs of rank {widest} with an output of rank {rank}")
    for axis in range(rank):
        if axis not in axes and axis - rank not in axes:
            yield from link(node, axis, dict.fromkeys(places, axis - rank), broadcasts)


def _batch(node: Operands) -> Iterator[Link]:
    if len(node.input(0)) > 1:  # a vector is one sample
        yield from link(node, 0, {0: 0})


def slide(node: Operands, axis: int, window: Window, at: int = 0, fill: str = "constant") -> Iterator[Slide]:
    for output in node.outputs if at in node.inputs else ():
        source, result = node.input(at), node.output(output)
        if node.has_axis(axis, source, f"input {at}") and node.has_axis(axis, result, f"output {output}"):
            yield Slide(output, axis % len(result), at, axis % len(source), window, fill)


def spread(
    node: Operands, axis: int, extent: Size, stride: int, before: Size = 0, stated: tuple[int, int] | None = None
) -> Iterator[Spread]:
    """Position `i` of the input bears on `extent` positions of the output, from `i * stride - before` on."""
    after = (node.input(0)[axis] - 1) * stride + extent - before - node.output()[axis]
    yield Spread(axis, Window(extent, stride, 1, before, after, same=False), stated)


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
    "whole": [],
}
