"""Choosing the axis, the segments and the lengths of strips that keep within a limit with the least extra work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, pairwise
from math import inf
from typing import NamedTuple

from shapewise.analysis.flow import Flow
from shapewise.rewrite.memory.strips.frames import Frames, spatial_axes
from shapewise.rewrite.memory.strips.schedule import Schedule, Sizes
from shapewise.rewrite.memory.strips.segments import Prices, Segment, Strips

_MOST_RECOMPUTED = 3  # skips
_FOR_A_LATER_AXIS = 0.05  # of the work: its strips lie in memory as many short runs
_PRECISION = 256  # the least limit is found to within one part in so many


class Plan(NamedTuple):
    schedule: Schedule
    strips: tuple[Strips, ...] = ()
    extra_work: float = 0

    def then(self, strips: Strips) -> Plan:
        awkward = _FOR_A_LATER_AXIS * self.schedule.frames.direction * strips.segment.plain_work
        return Plan(self.schedule, (*self.strips, strips), self.extra_work + strips.extra_work + awkward)

    def thin(self) -> Plan:
        """With strips so short that a small input has several, but whose halos still take little time."""
        lengths = (max(each.segment.halo.least, min(each.length, each.segment.halo.both // 2)) for each in self.strips)
        return self._replace(strips=tuple(each._replace(length=n) for each, n in zip(self.strips, lengths)))


class Chooser:
    def __init__(self, flow: Flow, sizes: Sizes, leaving_others: bool) -> None:
        self._flow, self._sizes, self._leaving_others = flow, sizes, leaving_others

    @cached_property
    def _searches(self) -> list[_Search]:
        return list(map(_Search, self._schedules()))

    def _schedules(self) -> Iterator[Schedule]:
        directions = max((len(spatial_axes(self._flow, node)) for node in self._flow.nodes), default=0)
        for direction in range(directions):
            frames = Frames(self._flow, direction)
            sizes = self._of_images(frames) if self._leaving_others else self._sizes
            yield (plain := Schedule(frames, sizes))
            skips = plain.skips()
            for count in range(1, min(len(skips), _MOST_RECOMPUTED) + 1):
                yield Schedule(frames, sizes, dict(islice(skips.items(), count)))

    def _of_images(self, frames: Frames) -> Sizes:
        """Only the tensors that are as large as an image on the way, so that their views count too."""
        nbytes, graph = self._sizes.nbytes, self._flow.trace.graph
        images = (
            name for node in frames.stencils if spatial_axes(self._flow, node) for name in (*node.reads, *node.outputs)
        )
        kept = {nbytes.get(name) for name in (*images, *graph.inputs, *graph.outputs)}
        return self._sizes._replace(nbytes={name: size for name, size in nbytes.items() if size in kept})

    def cheapest(self, limit: int) -> Plan | None:
        """None where no plan keeps the live tensors within the limit."""
        plans = (plan for search in self._searches if (plan := search.cheapest(limit)))
        return min(plans, key=lambda plan: plan.extra_work, default=None)

    @cached_property
    def least(self) -> int:
        """The lowest limit that has a plan, or nearly."""
        low, high = 0, self._searches[0].untiled if self._searches else 0
        while high - low > high // _PRECISION + 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.cheapest(middle) else (middle, high)
        return high


class _Search:
    """A shortest path over the cuts of one schedule. From each cut, the steps either stay whole or form a segment."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._segments: dict[int, list[Segment]] = defaultdict(list)
        for segment in Prices(schedule).segments():
            self._segments[segment.start].append(segment)
        needs = [inf if step.is_copy else schedule.during(at) for at, step in enumerate(schedule.steps)]
        self._whole = {(start, stop): max(needs[start:stop]) for start, stop in pairwise(schedule.cuts)}

    @property
    def untiled(self) -> int:
        return int(max(self._whole.values(), default=0))

    def cheapest(self, limit: int) -> Plan | None:
        # At each cut: the best plan, and the best one after which there is room to join the strips for a whole node.
        best, joinable = {0: Plan(self._schedule)}, {0: Plan(self._schedule)}

        def offer(plan: Plan, cut: int, can_join: bool) -> None:
            for plans in (best, joinable) if can_join else (best,):
                if cut not in plans or plan.extra_work < plans[cut].extra_work:
                    plans[cut] = plan

        for (start, stop), needed in self._whole.items():
            if start in joinable and needed <= limit:
                offer(joinable[start], stop, can_join=True)
            for segment in self._segments[start] if start in best else ():
                if strips := segment.within(limit):
                    offer(best[start].then(strips), segment.stop, segment.joining <= limit)
        return best.get(len(self._schedule.steps))
