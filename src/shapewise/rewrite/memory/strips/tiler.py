"""Keeping the live tensors within a limit by strips."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shapewise.analysis import SizedModel
from shapewise.cost.work import figures_of
from shapewise.results.optimization import TiledRegion
from shapewise.rewrite.engine.edit import Refusal
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.model_checks import DroppedChecks
from shapewise.rewrite.memory.editing import bar, finished, length_of
from shapewise.rewrite.memory.places import Place
from shapewise.rewrite.memory.runs import runs_in
from shapewise.rewrite.memory.strips.choice import Chooser, Plan
from shapewise.rewrite.memory.strips.schedule import Sizes
from shapewise.rewrite.memory.strips.writing import Writer
from shapewise.rewrite.memory.tiled import Tiled

_CORRECTIONS, _MARGIN = 3, 0.97  # where the estimate was too low, the aim is lowered so often, and a little further


@dataclass(frozen=True)
class Plans:
    """A plan for each graph that has strips."""

    whole: Tiled
    main: Place
    plans: Mapping[Place, Plan]

    def write(self) -> Tiled:
        """Raises Refusal."""
        editor = Editor(self.whole.model, self.main.flow.trace)
        for plan in self.plans.values():
            Writer(editor, plan).write()
        return finished(editor, self.whole, self.main, self.plans, self._report(), self._with_thin_strips)

    def _with_thin_strips(self) -> SizedModel:
        return replace(self, plans={place: plan.thin() for place, plan in self.plans.items()}).write().model

    def _report(self) -> Iterator[TiledRegion]:
        for place, plan in self.plans.items():
            frames = plan.schedule.frames
            for segment, length, count, _ in plan.strips:
                steps = [step for step in plan.schedule.steps[segment.start : segment.stop] if step.stencil]
                name, rows = segment.result, segment.halo.unit // frames.pitch[segment.result]
                along = length_of(self.whole.model, place, name, frames.parts[name].axis)
                yield TiledRegion(name, along, len(steps), length * rows, count, segment.halo.both * rows)


class StripTiler:
    """With `leaving_others`, it pays no heed to the tensors that only tiles without halos may reach, such as scores."""

    def __init__(self, whole: Tiled, places: Sequence[Place], *, leaving_others: bool = False) -> None:
        self._whole, self._places, self._leaving_others = whole, places, leaving_others
        self._written: dict[object, Tiled] = {}
        self._choosers = self._new_choosers()

    def _new_choosers(self) -> dict[Place, Chooser]:
        return {place: Chooser(place.flow, self._sizes(place), self._leaving_others) for place in self._places}

    def _sizes(self, place: Place) -> Sizes:
        sized, flops = self._whole.sized, dict.fromkeys(place.flow.nodes, 0)
        for run in (each for each in runs_in(sized) if each.trace.graph is place.flow.trace.graph):
            for node, step in zip(run.trace.graph.nodes, run.trace.steps):
                flops[node] = max(flops[node], run.largest(figures_of(node, step, sized.derivation.widths)[1]))
        reserved = place.flow.outputs if self._whole.reserves_outputs and place is self._places[0] else ()
        return Sizes(place.nbytes, place.shapes, flops, reserved)

    @property
    def least(self) -> int:
        """An estimate of the lowest peak that strips reach."""
        return max(place.outside + chooser.least for place, chooser in self._choosers.items())

    def within(self, limit: int) -> Tiled:
        """The strips with the least extra work that keep within the limit, or else those that come nearest."""
        aim, best = limit, self._planned(limit)
        for left in reversed(range(_CORRECTIONS)):
            if best.peak <= limit or aim <= self.least or self._leaving_others:
                break
            aim = int(aim * limit / best.peak * _MARGIN) if left else 0
            if (tiled := self._planned(aim)).peak <= max(limit, best.peak * _MARGIN):  # else they are thin for nothing
                best = tiled
        return best

    def _planned(self, limit: int) -> Tiled:
        while True:
            aim = max(limit, self.least)
            found = {place: chooser.cheapest(aim - place.outside) for place, chooser in self._choosers.items()}
            plans = {place: plan for place, plan in found.items() if plan and plan.strips}
            key = tuple((plan.schedule, *plan.strips) for plan in plans.values())
            if key in self._written or not plans:
                return self._written.get(key, self._whole)
            try:
                self._written = {key: Plans(self._whole, self._places[0], plans).write()}
            except DroppedChecks as refusal:
                if not bar(self._places, refusal.nodes):
                    return self._whole
                self._choosers = self._new_choosers()
            except Refusal:
                self._written[key] = self._whole
