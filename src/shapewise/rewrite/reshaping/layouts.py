"""Layouts: what a merged axis is made of. A detector's 8400 anchors are 80x80, 40x40 and 20x20 cells, end to end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, total
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Fact
from shapewise.rewrite.reshaping.factors import Factor, merged, regrouped

Block = tuple[Factor, ...]  # axes that were merged, the outermost first
Layout = tuple[Block, ...]  # blocks that were concatenated


def plain(old: Size, new: Size) -> Layout:
    """The layout of an axis that is not known to be made of others."""
    return ((Factor(old, new),),)


def whole(layout: Layout) -> Factor:
    return Factor(total(merged(block).old for block in layout), total(merged(block).new for block in layout))


def through_view(axes: Sequence[Layout], dims: Sequence[Size]) -> list[Layout] | None:
    """The layouts of a view with these old `dims`. None where it splits a size that varies."""
    joined = {whole(each): each for each in axes if len(each) > 1}
    factors = [factor for each in axes for factor in (each[0] if len(each) == 1 else [whole(each)])]
    if any(factors.count(each) > 1 for each in joined) or (blocks := regrouped(factors, dims)) is None:
        return None
    return [joined[each[0]] if len(each) == 1 and each[0] in joined else (tuple(each),) for each in blocks]


def part_of(layout: Layout, start: Size, length: Size) -> Layout | None:
    """The blocks that held these old positions. None where that would cut through a block."""
    borders = [0, *accumulate(merged(block).old for block in layout)]
    if start not in borders or start + length not in borders:
        return None
    return layout[borders.index(start) : borders.index(start + length)]


class Layouts:
    """Follows the nodes that the walk has passed, but only when it is asked, since most models never ask."""

    def __init__(self, flow: Flow, facts: Mapping[str, Fact]) -> None:
        """`facts` are at the new sizes, and the walk fills them in."""
        self._flow, self._facts = flow, facts
        self._known: dict[tuple[str, int], Layout] = {}
        self._passed = 0
        self.reached = 0  # how many nodes the walk has passed

    def forget(self) -> None:
        self._known, self._passed = {}, 0

    def of(self, name: str, axis: int) -> Layout:
        self._catch_up()
        return self._of(name, axis)

    def of_size(self, size: Factor) -> Layout:
        """The layout that every merged axis of this size has had so far."""
        found = [each for each in self.all_of(size.old) if whole(each) == size]
        return found[0] if len(found) == 1 else plain(*size)

    def all_of(self, old: Size) -> list[Layout]:
        """Those of the merged axes so far that had this size, and now vary."""
        self._catch_up()
        return [each for each in dict.fromkeys(self._known.values()) if whole(each).old == old and whole(each).varies]

    def _of(self, name: str, axis: int) -> Layout:
        return self._known.get((name, axis)) or plain(*self._sizes(name)[axis])

    def _sizes(self, name: str) -> list[Factor]:
        return list(map(Factor, self._flow.dims(name), self._facts[name].dims or ()))

    def _catch_up(self) -> None:
        for node in self._flow.nodes[self._passed : self.reached]:
            if any(each.varies for name in node.outputs if name for each in self._sizes(name)):
                for name, axis, layout in self._made_by(node):
                    is_merged = len(layout) > 1 or len(layout[0]) > 1
                    if is_merged and self._sizes(name)[axis : axis + 1] == [whole(layout)]:
                        self._known[name, axis] = layout
        self._passed = self.reached

    def _made_by(self, node: Node) -> Iterator[tuple[str, int, Layout]]:
        node_map, made = self._flow.node_map(node), node.outputs[0]
        for link in node_map.links:
            found = {self._known.get((node.inputs[at], axis)) for at, axis in link.inputs.items()} - {None}
            if len(found) == 1 and (layout := found.pop()):
                yield from ((node.outputs[at], axis, layout) for at, axis in link.outputs.items() if node.outputs[at])
        if node_map.is_view:
            axes = [self._of(node.inputs[0], axis) for axis in range(len(self._sizes(node.inputs[0])))]
            yield from ((made, *each) for each in enumerate(through_view(axes, self._flow.dims(made)) or ()))
        elif node.op_type == "Concat" and all(map(self._sizes, node.inputs)):
            axis = node.attribute("axis") % len(self._sizes(made))
            yield made, axis, tuple(block for name in node.inputs for block in self._of(name, axis))
        elif node.op_type == "Slice":
            yield from self._sliced(node)

    def _sliced(self, node: Node) -> Iterator[tuple[str, int, Layout]]:
        """A Slice may take whole blocks, as it does to drop a class token."""
        source, made = node.inputs[0], node.outputs[0]
        starts, _, axes, steps = ((self._flow.facts[x].values if x else None) for x in (*node.inputs, "", "")[1:5])
        for start, axis in zip(starts or (), axes or range(len(starts or ()))):
            if isinstance(start, int) and isinstance(axis, int) and set(steps or [1]) == {1} and self._sizes(source):
                axis %= len(self._sizes(source))
                if layout := part_of(self._of(source, axis), start, self._flow.dims(made)[axis]):
                    yield made, axis, layout
