"""Whether a cut saves time. Work is counted in FLOPs, with a price for bytes and for nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow, Member
from shapewise.analysis.samples import SAMPLE_SIZE, SampleSizes
from shapewise.cost.widths import Widths
from shapewise.cost.work import figures_of
from shapewise.dims import Size, Substitution, product, symbols_of
from shapewise.graph.dtypes import BITS
from shapewise.graph.records import Node
from shapewise.rewrite.unread.cuts import Cut

_PER_BYTE = 2
_PER_NODE = 16_000  # what a runtime spends on calling a kernel
_MOST_KEPT = 0.75  # of the rows: a kernel's blocks and threads hide a smaller saving
# A runtime does these inside the convolution or the product before them, unless a Slice comes between.
_EPILOGUES = frozenset(
    ["Add", "Mul", "BatchNormalization", "Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"]
)


class Savings:
    """At the given sizes, and sample sizes for the rest."""

    def __init__(self, model: SizedModel, given: Mapping[str, Size]) -> None:
        self._model, self._widths = model, Widths()
        self._given = {name: size for name, size in given.items() if isinstance(size, int) and name in model.symbols}

    @cached_property
    def _sizes(self) -> Mapping[str, int]:
        return SampleSizes(self._model, self._given).sizes

    def _number(self, size: Size | None) -> int:
        if size is not None and not isinstance(size, int):
            size = Substitution({name: self._sizes.get(name, SAMPLE_SIZE) for name in symbols_of(size)})(size)
        return size if isinstance(size, int) else 0

    def _kept(self, cut: Cut) -> float:
        return min(1, cut.rows.most / max(self._number(cut.picks[0].part.length), 1))

    def _moving(self, flow: Flow, name: str) -> float:
        return _PER_BYTE * self._number(product(flow.dims(name))) * BITS[flow.facts[name].dtype] / 8

    def _work(self, flow: Flow, member: Member) -> float:
        """The part of a node's work that shrinks with its rows."""
        _, flops, traffic = figures_of(member.node, flow.steps[member.node], self._widths)
        moved = sum(self._moving(flow, name) for name, _ in (*member.takes, *member.makes))
        return self._number(flops) + min(moved, _PER_BYTE * self._number(traffic))

    def of(self, flow: Flow, cut: Cut) -> float:
        """The work that a cut saves, less a margin. It pays where that is positive."""
        if (kept := self._kept(cut)) > _MOST_KEPT:
            return 0
        region, fused = cut.region, _epilogues(flow, cut)
        gone = set(region.replaced)
        work = [(member.node, self._work(flow, member)) for member in region.members]
        saved = sum(each * ((node in gone and node not in fused) - kept) for node, each in work)
        slices = [name for name, _ in region.inputs if name not in flow.fixed]
        copied = sum(2 * kept * self._moving(flow, name) for name in slices)
        resized = sum(bool(member.link.stated or member.link.shifted) for member in region.members)
        added = (
            len(slices) + len(region.members) - len(gone) + resized * (not isinstance(cut.picks[0].part.length, int))
        )
        return saved - copied - _PER_NODE * max(added, 1)

    def of_unmerging(self, flow: Flow, cut: Cut, parts: Sequence[Cut]) -> float:
        """The same for computing a merged projection in these parts, so that the cut can go on into the first."""
        members = parts[0].region.members
        products = sum(self._work(flow, each) for each in members if flow.steps[each.node].contractions)
        saved = products * self._kept(parts[0]) * (1 - self._kept(cut))
        return saved - _PER_NODE * (len(members) + 1) * (len(parts) - 1)


def _epilogues(flow: Flow, cut: Cut) -> set[Node]:
    """The members that cost next to nothing as they are."""
    made = (name for name, _ in cut.region.inputs if name in flow.producer and name not in flow.fixed)
    inside = {name for name in made if flow.steps[flow.producer[name]].contractions}
    found = set()
    for node in (member.node for member in cut.region.members):
        if node.op_type in _EPILOGUES and not inside.isdisjoint(node.inputs):
            found.add(node)
            inside.update(node.outputs)
    return found
