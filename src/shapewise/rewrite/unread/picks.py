"""The nodes that read only some rows of a tensor, and which rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shapewise.dims import Size, ge
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.opkit.trace import Step, Trace
from shapewise.rewrite.rules.layout.slices import END, TO_THE_END
from shapewise.rewrite.rules.layout.slices import Cut as Bounds


class Rows(NamedTuple):
    """As the bounds of a Slice.

    On an axis whose length is a formula, they are the first rows or the last. So they are empty only where the axis
    is, no kernel meets a new empty tensor, and an index is out of range among them just where it was before.
    """

    start: int
    stop: int

    @property
    def most(self) -> int:
        """How many they are, unless the axis is shorter."""
        return -self.start if self.start < 0 else self.stop - self.start


class Pick(NamedTuple):
    node: Node
    output: str
    part: Part  # a whole axis of `tensor`
    rows: Rows
    bounds: Mapping[int, Bounds] = {}  # as a Slice, by axis; a Gather has none
    indices: tuple[int, ...] = ()  # of a Gather, counted as `rows` are

    @property
    def tensor(self) -> str:
        return self.node.inputs[0]


def hull(picks: Iterable[Pick]) -> Rows:
    """For picks that all count from the same end."""
    starts, stops = zip(*(pick.rows for pick in picks))
    return Rows(min(starts), max(stops))


def picks_in(trace: Trace) -> Iterator[Pick]:
    """Those of the graph itself, and not of its bodies. A Slice of several axes gives one for each."""
    read = {*trace.graph.outputs, *(name for node in trace.graph.nodes for name in node.reads)}
    for node, step in zip(trace.graph.nodes, trace.steps):
        find = _FINDERS.get(node.signature.qualified_name)
        if find and step.costed and trace.facts[node.inputs[0]].dims and step.outputs[0].values is None:
            yield from (pick for pick in find(trace, node, step) if pick.output in read)


def _of_gather(trace: Trace, node: Node, step: Step) -> Iterator[Pick]:
    shape, indices = trace.facts[node.inputs[0]].dims or (), trace.facts[node.inputs[1]].values
    if not indices or not all(isinstance(index, int) for index in indices):
        return
    axis = node.attribute("axis", 0) % len(shape)
    if isinstance(length := shape[axis], int):
        if not all(-length <= index < length for index in indices):
            return
        indices = tuple(index % length for index in indices)
        rows = Rows(min(indices), max(indices) + 1)
    elif min(indices) < 0 <= max(indices):
        return
    else:
        rows = Rows(min(indices), END) if min(indices) < 0 else Rows(0, max(indices) + 1)
    yield Pick(node, node.outputs[0], Part(axis, length), rows, indices=indices)


def _of_slice(trace: Trace, node: Node, step: Step) -> Iterator[Pick]:
    shape = trace.facts[node.inputs[0]].dims or ()
    given = {at: trace.facts[name].values for at, name in enumerate(node.inputs) if at and name}
    starts, ends = given.get(1), given.get(2)
    if not starts or not ends:
        return
    axes, steps = given.get(3, range(len(starts))), given.get(4, [1] * len(starts))
    if not axes or not steps or not all(isinstance(each, int) for each in (*axes, *steps)):
        return
    bounds = {}
    for axis, start, end, stride in zip(axes, starts, ends, steps):
        first, last = (_as_number(trace, bound, shape[axis], stride) for bound in (start, end))
        if first is None or last is None:
            return
        bounds[axis % len(shape)] = Bounds(first, END if last in TO_THE_END else last, stride)
    for axis, each in bounds.items():
        if isinstance(length := shape[axis], int) and each.step > 0 and (taken := each.positions(length)):
            own = Bounds(taken[0], taken[-1] + 1, each.step)
            yield Pick(node, node.outputs[0], Part(axis, length), Rows(own.start, own.end), bounds | {axis: own})
        elif not isinstance(length, int) and (rows := _at_one_end(each)):
            yield Pick(node, node.outputs[0], Part(axis, length), rows, bounds)


def _as_number(trace: Trace, bound: Size | None, length: Size, stride: int) -> int | None:
    """A bound that means the same at every length: `seq-1` is -1."""
    if bound is None or isinstance(bound, int):
        return bound
    if stride < 0 or not isinstance(offset := bound - length, int):
        return None
    if offset >= 0:
        return END
    return offset if offset == -1 or trace.decide(ge(bound, 0)) else None


def _at_one_end(bounds: Bounds) -> Rows | None:
    start, end, stride = bounds
    if stride > 0 and 0 <= start < end < END:
        return Rows(0, end)
    if stride > 0 and -min(TO_THE_END) < start < 0 and (start < end < 0 or end == END):
        return Rows(start, END)
    return None


def _of_split(trace: Trace, node: Node, step: Step) -> Iterator[Pick]:
    shape = trace.facts[node.inputs[0]].dims or ()
    for slide in step.index_map.slides if step.index_map else ():
        output, length = node.outputs[slide.output], shape[slide.axis]
        start, stop = slide.window.reads((0, (trace.facts[output].dims or ())[slide.axis]))
        if isinstance(length, int) and isinstance(start, int) and isinstance(stop, int) and start < stop:
            yield Pick(node, output, Part(slide.axis, length), Rows(start, stop), {slide.axis: Bounds(start, stop)})


_FINDERS = {"Gather": _of_gather, "Slice": _of_slice, "Split": _of_split}
