"""The nodes in running order, with numbers for their work and memory, and the places at which to cut them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import NamedTuple

from shapewise.analysis.flow import Flow
from shapewise.graph.records import Node
from shapewise.rewrite.memory.strips.frames import Frames
from shapewise.rewrite.memory.strips.stencils import Kind, Stencil

_MOST_CUTS = 64  # the search is quadratic in them
_LONGEST_RECOMPUTATION = 48  # nodes
_LONG_ROW = 64  # elements, beside which an index for each row costs little


class Sizes(NamedTuple):
    """A graph's figures at the sizes that the budget is for."""

    nbytes: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]
    flops: Mapping[Node, int]
    reserved: Collection[str]  # the outputs that count as live from the start


class Key(NamedTuple):
    """A tensor, or a second copy of it that is computed again for one late reader."""

    name: str
    reader: Node | None = None


class Step(NamedTuple):
    node: Node
    stencil: Stencil | None  # None for a node that stays whole
    takes: Mapping[int, Key]  # as strips, by the input's place
    wholes: tuple[Key, ...]  # the other tensors that it reads
    makes: Mapping[int, Key]

    @property
    def is_copy(self) -> bool:
        return any(key.reader for key in self.makes.values())

    @property
    def takes_a_pass(self) -> bool:
        """Whether it needs a statistic of the whole axis. A copy uses the one that was found for its original."""
        return self.stencil is not None and self.stencil.kind in (Kind.REDUCED, Kind.NORMALIZED) and not self.is_copy


def only_measures(flow: Flow, node: Node) -> bool:
    """Whether it reads nothing but sizes, which can be worked out without the tensor."""
    if node.signature.qualified_name not in ("Shape", "Size"):
        return False
    values = flow.facts[node.outputs[0]].values
    return values is not None and None not in values


class Schedule:
    """A skip in `recomputed` is not kept until its last reader: the steps that make it are repeated there."""

    def __init__(self, frames: Frames, sizes: Sizes, recomputed: Mapping[Key, Collection[Node]] = {}) -> None:
        self.frames, self.flow, self.sizes = frames, frames.flow, sizes
        self.steps = list(self._steps(recomputed))
        self.made = {key: at for at, step in enumerate(self.steps) for key in step.makes.values()}
        self.last = dict(self.made)
        for at, step in enumerate(self.steps):
            self.last.update(dict.fromkeys((*step.takes.values(), *step.wholes), at))
        self.last.update(dict.fromkeys(map(Key, self.flow.outputs), len(self.steps)))

    def _steps(self, recomputed: Mapping[Key, Collection[Node]]) -> Iterator[Step]:
        late = {key.reader: (key.name, nodes) for key, nodes in recomputed.items()}
        for node in self.flow.nodes:
            if not self.flow.fixed.issuperset(node.outputs) and not only_measures(self.flow, node):
                skip, nodes = late.get(node, ("", ()))
                copies = {name: Key(name, node) for each in nodes for name in each.outputs}
                yield from (self._step(each, copies) for each in sorted(nodes, key=self.flow.position.__getitem__))
                yield self._step(node, {skip: copies[skip]} if nodes else {})

    def _step(self, node: Node, copies: Mapping[str, Key]) -> Step:
        stencil = self.frames.stencils.get(node)
        takes = {at: copies.get(node.inputs[at]) or Key(node.inputs[at]) for at in (stencil.inputs if stencil else ())}
        others = [name for at, name in enumerate(node.inputs) if name and at not in takes]
        makes = {at: copies.get(name) or Key(name) for at, name in enumerate(node.outputs) if name}
        return Step(node, stencil, takes, tuple(map(Key, (*others, *node.signature.captures))), makes)

    def nbytes(self, key: Key) -> int:
        return self.sizes.nbytes.get(key.name, 0)

    def rows(self, key: Key) -> int:
        """The length of a tensor's axis. One that is merged with others counts as the input's from which it came."""
        part = self.frames.parts[key.name]
        if part.is_whole:
            return self.sizes.shapes[key.name][part.axis]
        step = self.steps[self.made[key]]
        assert step.stencil is not None  # only a stencil gives a tensor a merged axis
        at, reach = next(iter(step.stencil.inputs.items()))
        return self.rows(step.takes[at]) * reach.times // reach.over

    def has_long_rows(self, name: str) -> bool:
        return prod(self.sizes.shapes.get(name, ())[self.frames.parts[name].axis + 1 :]) >= _LONG_ROW

    def is_storable(self, key: Key) -> bool:
        part = self.frames.parts.get(key.name)
        return key.reader is None and (part is None or part.is_whole)

    # Memory, with nothing tiled

    @cached_property
    def live(self) -> list[int]:
        """The bytes that are live before each step, and after the last."""
        changes = [0] * (len(self.steps) + 2)
        changes[0] = sum(self.nbytes(Key(name)) for name in self.flow.trace.graph.inputs)
        for key, at in self.made.items():
            changes[0 if key.name in self.sizes.reserved else at + 1] += self.nbytes(key)
            changes[self.last[key] + 1] -= self.nbytes(key)
        return list(accumulate(changes))[:-1]

    def new_bytes(self, at: int) -> int:
        """What a step needs beyond that. It needs nothing for an output that can take an input's place."""
        step = self.steps[at]
        operator, made = self.flow.steps[step.node].operator, sum(map(self.nbytes, step.makes.values()))
        dying = (key for key in (*step.takes.values(), *step.wholes) if key in self.made and self.last[key] == at)
        return 0 if operator and (operator.view or operator.inplace) and made in map(self.nbytes, dying) else made

    def during(self, at: int) -> int:
        reserved = sum(self.nbytes(key) for key in self.steps[at].makes.values() if key.name in self.sizes.reserved)
        return self.live[at] + max(self.new_bytes(at) - reserved, 0)

    # Cuts

    @cached_property
    def cuts(self) -> list[int]:
        """Where a segment may start or end: around a node that needs a tensor whole, and where the least is live."""
        unstorable = {at for key in self.made if not self.is_storable(key) for at in self._lifetime(key)}
        forced, optional, run = {0, len(self.steps)}, list[int](), list[int]()
        for at, step in enumerate(self.steps):
            run += [] if at in unstorable else [at]
            if any(key in self.made and key.name in self.frames.parts for key in step.wholes):
                forced.update((at, at + 1))
            if run and step.stencil and not step.stencil.is_pointwise:
                optional.append(min(reversed(run), key=self.live.__getitem__))  # late, so as to part no fusion
                run = []
        for cut in forced & unstorable:  # as after a Reshape that flattens the image
            forced.add(max(at for at in range(cut) if at not in unstorable))
        size = len(optional) // _MOST_CUTS + 1
        groups = (optional[first : first + size] for first in range(0, len(optional), size))
        return sorted(forced.union(min(group, key=self.live.__getitem__) for group in groups))

    def _lifetime(self, key: Key) -> range:
        return range(self.made[key] + 1, self.last[key] + 1)

    # Skips

    def skips(self) -> dict[Key, list[Node]]:
        """The tensors that wait long for their last reader and come from much smaller ones, the largest first."""
        used = dict(self.made)  # where each was last needed, before its last reader
        found = []
        for at, step in enumerate(self.steps):
            for key in dict.fromkeys(step.takes.values()):
                is_late = key in self.made and self.last[key] == at and key not in step.wholes
                if is_late and at - used[key] > 2 and 0 < len(nodes := self._makers(key)) < at - used[key]:
                    found.append((self.nbytes(key), at - used[key], Key(key.name, step.node), nodes))
            used.update(dict.fromkeys((*step.takes.values(), *step.wholes), at))
        return {key: nodes for _, _, key, nodes in sorted(found, key=lambda each: each[:2], reverse=True)}

    def _makers(self, skip: Key) -> list[Node]:
        """The nodes that make it from inputs and from tensors of at most half its size. Empty where none can."""
        nodes: dict[Node, None] = {}
        pending = [skip]
        while pending:
            key = pending.pop()
            if key in self.made and (2 * self.nbytes(key) > self.nbytes(skip) or not self.is_storable(key)):
                step = self.steps[self.made[key]]
                if step.stencil is None or not step.stencil.outputs or len(nodes) == _LONGEST_RECOMPUTATION:
                    return []
                if step.node not in nodes:
                    nodes[step.node] = None
                    pending += step.takes.values()
        return list(nodes)
