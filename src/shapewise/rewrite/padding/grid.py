"""The positions of a padded batch, and where each tensor holds them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, symbols_of
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.opkit.trace import Step
from shapewise.rewrite.padding.kernels import QUERIES, kernel_of
from shapewise.rewrite.rules.input_sizes import MEASURES

# Token by token, but for a range that they take from all the tokens of the batch.
TAKES_A_RANGE = ("DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")


class Place(NamedTuple):
    """Where a tensor has the batch and the tokens. Attention's scores have two places: by query and by key."""

    batch: Part
    token: Part | None  # None stands for whole rows

    @property
    def row(self) -> Place:
        return Place(self.batch, None)

    @property
    def parts(self) -> list[Part]:
        return [self.batch] if self.token is None else [self.batch, self.token]

    def shifted(self, axes: int) -> Place:
        """In a tensor with so many more axes in front."""
        batch, *token = (part._replace(axis=part.axis + axes) for part in self.parts)
        return Place(batch, next(iter(token), None))


class Grid:
    """The [batch, seq] positions of the input `like`, followed forward by the index maps.

    An activation is a tensor after a contraction. Only activations are ever packed, so all the other tensors are as in
    the original, and can be computed first. With `ranges_may_change`, dynamic quantisation counts as token by token.
    """

    def __init__(self, flow: Flow, like: str, masks: Collection[str], *, ranges_may_change: bool) -> None:
        self.flow, self.like, self._ranges_may_change = flow, like, ranges_may_change
        self.batch, self.seq = flow.dims(like)
        self._symbols = {x for name in flow.trace.graph.inputs for size in flow.dims(name) for x in symbols_of(size)}
        self.activations: set[str] = set()
        self.by_token: set[str] = set()  # what is made from a contraction, token by token
        self.masked = {name: frozenset([name]) for name in masks}  # the masks from whose elements a tensor is made
        # Each place has the inputs whose tokens it holds, since two texts may have one shape.
        self.places: dict[str, dict[Place, frozenset[str]]] = {}
        self._onward: dict[tuple[Step, int, Place], Mapping[int, Place]] = {}
        for name in flow.trace.graph.inputs:
            self._seed(name, frozenset([name]).difference(masks))
        for node in flow.nodes:
            self._follow(node)

    def at(self, batch_axis: int, token_axis: int) -> Place:
        return Place(Part(batch_axis, self.batch), Part(token_axis, self.seq))

    def masks_in(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(mask for name in names for mask in self.masked.get(name, ()))

    def reads_no_data(self, node: Node) -> bool:
        """Whether it is a Shape or a Size of a tensor whose sizes do not depend on the data."""
        dims = self.flow.facts[node.inputs[0]].dims if node.op_type in MEASURES else None
        return dims is not None and all(symbols_of(size) <= self._symbols for size in dims)

    def is_sizes(self, node: Node) -> bool:
        """Whether it gives sizes that the graph's inputs settle, so that it need not read its operand."""
        values = self.flow.facts[node.outputs[0]].values if node.op_type in MEASURES else None
        settled = {size for name in self.flow.trace.graph.inputs for size in self.flow.dims(name)} if values else ()
        return values is not None and all(isinstance(size, int) or size in settled for size in values)

    def _seed(self, name: str, inputs: frozenset[str] = frozenset()) -> None:
        dims = self.flow.dims(name)
        if len(dims) >= 2 and self.flow.same(dims[0], self.batch) and self.flow.same(dims[1], self.seq):
            self._add(name, self.at(0, 1), inputs)
            self._add(name, self.at(0, 1).row, inputs)

    def _add(self, name: str, place: Place, inputs: frozenset[str]) -> None:
        places = self.places.setdefault(name, {})
        places[place] = inputs.union(places.get(place, ()))

    def _follow(self, node: Node) -> None:
        outputs, reads = list(filter(None, node.outputs)), node.reads
        if self.is_sizes(node) or self.flow.fixed.issuperset(outputs):
            return
        if masks := self.masks_in(reads):
            self.masked.update(dict.fromkeys(outputs, masks))
        for at, name in enumerate(node.inputs):
            for place, inputs in self.places.get(name, {}).items():
                for output, found in self.onward(node, at, place).items():
                    self._add(node.outputs[output], found, inputs)
                    if found.token and (name in self.by_token or self.flow.steps[node].contractions):
                        self.by_token.add(node.outputs[output])
        if node.signature.qualified_name == "Softmax":  # it mixes the keys, and yet leaves each where it was
            self.places[node.outputs[0]] = dict(self.places.get(node.inputs[0], {}))
        if self.flow.steps[node].contractions or not self.activations.isdisjoint(reads):
            self.activations.update(outputs)
        else:
            for name in outputs:
                self._seed(name)

    def onward(self, node: Node, at: int, place: Place) -> Mapping[int, Place]:
        """The outputs in which an input's positions stay apart, each with their place there."""
        key = self.flow.steps[node], at, place
        if key not in self._onward:
            self._onward[key] = {out: found for out, found in self._routes(node, at, place) if node.outputs[out]}
        return self._onward[key]

    def _routes(self, node: Node, at: int, place: Place) -> Iterator[tuple[int, Place]]:
        flow, rank = self.flow, len(self.flow.dims(node.inputs[at]))
        if kernel := kernel_of(flow, node):
            if place == self.at(0, 0).row:
                yield from ((output, place) for output in range(len(node.outputs)))
            elif place == self.at(0, rank - 2) and (at == QUERIES or (at == kernel.bias and rank == 4)):
                yield 0, self.at(0, len(flow.dims(node.outputs[0])) - 2)
        elif self.takes_a_range(node):
            if at == 0 and all(part.axis < rank - 1 for part in place.parts):
                yield 0, place
        elif not ((operator := flow.steps[node].operator) and operator.random):
            batches, *tokens = (flow.node_map(node).forward(part, at).outputs for part in place.parts)
            if self.batch == 1:
                batches = {
                    at: self.single_row(name) for at, name in enumerate(node.outputs) if name and flow.dims(name)
                }
            for output, batch in batches.items():
                if all(output in each for each in tokens):
                    yield output, Place(batch, tokens[0][output] if tokens else None)

    def single_row(self, name: str) -> Part:
        """A batch of 1 would fit anywhere, so it is always said to start the first axis."""
        return Part(0, 1, inner=self.flow.dims(name)[0])

    def takes_a_range(self, node: Node) -> bool:
        return self._ranges_may_change and node.signature.qualified_name in TAKES_A_RANGE

    def is_matrix(self, name: str, place: Place) -> bool:
        """Whether the positions are its first two axes, or merged into its first, and its other sizes are numbers."""
        batch, token = place
        if token is None or (dims := self.flow.shape(name)) is None:
            return False
        if batch.axis == token.axis == 0:
            leading, fills = 1, self.flow.same(dims[0], self.batch * self.seq)
        else:
            leading, fills = 2, {batch.axis, token.axis} == {0, 1} and batch.is_whole and token.is_whole
        return fills and all(isinstance(size, int) and size > 0 for size in dims[leading:])

    def has_matrix(self, name: str) -> bool:
        return any(self.is_matrix(name, place) for place in self.places.get(name, ()))

    def packed_shape(self, name: str, place: Place, tokens: Size) -> list[Size]:
        """For a matrix: a batch of 1, with so many tokens."""
        shape = list(self.flow.dims(name))
        for part, size in zip(place.parts, (1, tokens)):
            shape[part.axis] = size
        return shape
