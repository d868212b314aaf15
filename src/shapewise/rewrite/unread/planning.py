"""Choosing the cuts for one edit of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from shapewise.analysis.flow import Flow, Member
from shapewise.dims import Size, le
from shapewise.graph.records import Node
from shapewise.opkit.trace import Trace
from shapewise.rewrite.rules.input_sizes import MEASURES
from shapewise.rewrite.unread.cuts import ChannelFlow, Cut, cuts_behind, unmerged
from shapewise.rewrite.unread.picks import Pick, hull, picks_in
from shapewise.rewrite.unread.savings import Savings


@dataclass(frozen=True)
class Policy:
    """Which cuts to make."""

    paying: bool  # those that save work
    every: bool = False  # all, whatever they cost
    output: str | None = None  # the one behind this output, whatever it costs

    def demands(self, cut: Cut) -> bool:
        return self.every or any(pick.output == self.output for pick in cut.picks)


class Planner:
    def __init__(self, trace: Trace, savings: Savings, policy: Policy) -> None:
        self._trace, self._savings, self._policy = trace, savings, policy
        self._picks = list(picks_in(trace))
        self.measures: dict[str, list[Node]] = {}  # the excused ones, by the tensor that they read

    @cached_property
    def flow(self) -> Flow:
        return ChannelFlow(self._trace)

    def excuse_measures(self, can_replace: Callable[[Node], bool]) -> None:
        """A Shape or a Size does not need its tensor whole, if its value can be had from the model's inputs."""
        for node in self.flow.nodes:
            is_measure = node.signature.qualified_name in MEASURES and node.inputs[0] in self.flow.producer
            if is_measure and can_replace(node):
                self.flow.consumers[node.inputs[0]].remove(node)
                self.measures.setdefault(node.inputs[0], []).append(node)

    @cached_property
    def seeds(self) -> list[list[Pick]]:
        """The picks that leave rows of a computed tensor unread, by the length of the axis and the end they are at."""
        by_axis: dict[tuple[str, int, bool], list[Pick]] = {}
        for pick in self._picks:
            by_axis.setdefault((pick.tensor, pick.part.axis, pick.rows.start < 0), []).append(pick)
        groups: dict[tuple[Size, bool], list[Pick]] = {}
        axes: dict[tuple[str, Size, bool], int] = {}
        for (name, axis, from_end), picks in by_axis.items():
            length = picks[0].part.length
            is_partial = not self._trace.decide(le(length, hull(picks).most))
            # Of two axes of one length, the second waits for the next edit.
            if is_partial and axes.setdefault((name, length, from_end), axis) == axis:
                groups.setdefault((length, from_end), []).extend(picks)
        return list(groups.values())

    def plan(self, may_join: Callable[[Member], bool] = lambda _: True) -> list[Cut]:
        """Cuts that can be made together. Where a projection must be unmerged first, only the cuts that do that."""
        chosen: list[Cut] = []
        taken: set[Node] = set()
        for _, cut in sorted(self._wanted(may_join), key=lambda each: -each[0]):
            for parts in unmerged(self.flow, cut, self._picks, may_join):
                if self._savings.of_unmerging(self.flow, cut, parts) > 0:
                    return parts
            if taken.isdisjoint(cut.nodes):
                chosen.append(cut)
                taken |= cut.nodes
        return chosen

    @cached_property
    def reach(self) -> set[Node]:
        """The nodes that would compute fewer rows, if last bits were no concern."""
        cuts = [*self.plan(), *(cut for _, cut in self._wanted(lambda _: True))]
        return {node for cut in cuts for node in cut.region.replaced}

    def _wanted(self, may_join: Callable[[Member], bool]) -> Iterator[tuple[float, Cut]]:
        for picks in self.seeds:
            for cut in cuts_behind(self.flow, picks, may_join):
                length = cut.picks[0].part.length
                if all(node.op_type == "Slice" for node in cut.region.replaced):
                    continue  # two Slices would change places for ever
                # A length that is a formula is read from a tensor that stays whole.
                is_measurable = isinstance(length, int) or cut.region.inputs
                if not is_measurable or self._trace.decide(le(length, cut.rows.most)):
                    continue
                saved = self._savings.of(self.flow, cut)
                if self._policy.demands(cut) or (self._policy.paying and saved > 0):
                    yield saved, cut
