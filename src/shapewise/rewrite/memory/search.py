"""Meeting a budget in a runtime, with a tiler that knows only the peak of the live tensors.

What a runtime needs mostly falls with that peak, but in steps, and each Loop adds a little. So the search tries a few
limits on the peak, and judges each result by what the runtime needs for that very model.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import at_larger_branches
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.sizes import Asked
from shapewise.errors import BudgetError
from shapewise.memory.budget import ARENA, Budget
from shapewise.results.needs import count_for, needed_by
from shapewise.rewrite.engine.edit import Refusal
from shapewise.rewrite.memory.pattern import has_memory_pattern, without_memory_pattern
from shapewise.rewrite.memory.shortfall import shortfall
from shapewise.rewrite.memory.tiled import Tiled, TileWithin
from shapewise.rewrite.memory.tilers import Tilers

_STEPS_DOWN, _STEPS_UP = 3, 3  # the most limits that are tried before one fits, and after
_MARGIN = 15 / 16  # a guess aims this far below the budget, so that it seldom misses by a little
_WORTH_TRYING = 9 / 8  # a limit that is higher by less helps only where tiles are very short
_ABOVE_THE_LOWEST = 5 / 4
_LITTLE_WORK = 0.02  # as a share. To save less, no graph is nested and no further limit is tried
_STEPS_FOR_HALOS, _NARROW = 4, 33 / 32  # their work rises steeply as strips shrink, so a closer search pays


class Trial(NamedTuple):
    tiled: Tiled
    needed: int  # the bytes that count against the budget
    peak: int  # as the tiler counts it


class Point(NamedTuple):
    """A trial's figures, without its model."""

    peak: int
    needed: int


def cheapest_that_fits(whole: Tiled, budget: Budget, asked: Asked) -> Trial:
    """A result must fit at every size that was `asked`. Raises BudgetError where no tiling that was tried does."""
    searching = partial(_Search, whole, Tilers(whole).within, budget, asked)
    search = searching(keeps_pattern=True)
    if budget.runtime == ARENA:
        return search.result()
    try:
        best = search.result()
    except BudgetError as first_error:
        if not search.met_halos:
            raise
        try:
            return searching(keeps_pattern=False).result()
        except BudgetError as error:
            raise min(first_error, error, key=attrgetter("least")) from None
    if search.is_wasteful(best):
        with suppress(BudgetError):
            other = searching(keeps_pattern=False).result()
            return other if best.tiled.work_beyond(other.tiled) > _LITTLE_WORK else best
    return best


class _Search:
    def __init__(self, whole: Tiled, within: TileWithin, budget: Budget, asked: Asked, *, keeps_pattern: bool) -> None:
        self.within, self.budget, self.asked, self._keeps_pattern = within, budget, asked, keeps_pattern
        self.met_halos = False
        self._given, self.whole = whole, self._judged(whole)
        self.last = self.whole
        self.too_much = [Point(whole.peak, self.whole.needed)]  # the trials that did not fit

    def result(self) -> Trial:
        if self._fits(self.whole):
            return self.whole
        limit, trial = self._descend()
        if self.budget.runtime == ARENA:
            return trial
        return self._lengthen_strips(limit, trial) if trial.tiled.has_halos else self._ascend(limit, trial)

    def is_wasteful(self, trial: Trial) -> bool:
        return trial.tiled.has_halos and trial.tiled.work_beyond(self.whole.tiled) > _LITTLE_WORK

    @property
    def _origin(self) -> Point:
        """For a guess that all but the weights shrinks with the peak, which for an arena is exact."""
        return Point(0, int(self.whole.tiled.sized.weight_bytes) if self.budget.weights else 0)

    def _descend(self) -> tuple[int, Trial]:
        """The first limit that fits, and its trial."""
        limit = self._between(self._origin, self.too_much[0])
        for _ in range(_STEPS_DOWN):
            if self._fits(trial := self._tried(limit)):
                return limit, trial
            if trial.peak > limit:
                break
            earlier, latest = self.too_much[-2:]
            limit = int(self._between(latest, earlier) * _MARGIN)
        return self._last_resort()

    def _last_resort(self) -> tuple[int, Trial]:
        """These limits do not depend on the budget, so a second call meets the least that the error names."""
        trials = [self.whole, lowest := self._tried(0)]
        if self._fits(lowest):
            return 0, lowest
        if self.budget.runtime != ARENA:  # the last few Loops may cost a runtime more than they save
            trials.append(self._tried(limit := int(lowest.peak * _ABOVE_THE_LOWEST)))
            if self._fits(trials[-1]):
                return limit, trials[-1]
        least = min(trials, key=lambda trial: trial.needed)
        worst = self._as_asked(least.tiled).at_worst(count_for(self.budget))
        raise shortfall(at_larger_branches(worst), least.needed, self.budget)

    def _ascend(self, limit: int, best: Trial) -> Trial:
        """A higher limit gives fewer and longer tiles. Find one that still fits, below the next that did not."""
        for _ in range(_STEPS_UP):
            reached = max(limit, best.peak)
            above = min((each for each in self.too_much if each.peak > reached), default=None)
            if above is None:
                break
            guess = self._between(Point(best.peak, best.needed), above)
            guess = reached + int(max(guess - reached, 0) * _MARGIN)
            if guess <= limit * (_WORTH_TRYING if best.tiled.has_low_loop_overhead else 1):
                break
            if self._fits(trial := self._tried(guess)):
                limit, best = guess, trial
            elif trial.peak <= reached:
                break
        return best

    def _lengthen_strips(self, low: int, best: Trial) -> Trial:
        """Halve the span between a limit that fits and one that does not, and keep the least work that fits."""
        low = max(low, best.peak)
        guess = int(self._between(self._origin, Point(best.peak, best.needed)) / _MARGIN)
        high = min([2 * guess - low, *(each.peak for each in self.too_much if each.peak > low)])
        for _ in range(_STEPS_FOR_HALOS):
            if not self.is_wasteful(best) or high <= low * _NARROW:
                break
            if self._fits(trial := self._tried(middle := (low + high) // 2)):
                low, best = middle, trial if trial.tiled.work_beyond(best.tiled) < 0 else best
            else:
                high = min(middle, trial.peak)
        return best

    def _between(self, low: Point, high: Point) -> int:
        """The peak at which the line through these meets the budget. Half the lower peak where it does not rise."""
        if high.needed <= low.needed or high.peak <= low.peak:
            return low.peak // 2
        return max(
            0, low.peak + (self.budget.usable - low.needed) * (high.peak - low.peak) // (high.needed - low.needed)
        )

    def _tried(self, limit: int) -> Trial:
        if (tiled := self.within(limit)) is not self._given:
            self._given, self.last = tiled, self._judged(tiled)
        if not self._fits(self.last):
            self.too_much.append(Point(tiled.peak, self.last.needed))
        return self.last

    def _judged(self, tiled: Tiled) -> Trial:
        peak = tiled.peak
        self.met_halos |= tiled.has_halos
        if tiled.has_halos and not self._keeps_pattern and has_memory_pattern(tiled.model):
            with suppress(Refusal):
                tiled = replace(tiled, model=without_memory_pattern(tiled.model))
        require_settled(needed := needed_by(self._as_asked(tiled), self.budget), "a memory budget")
        return Trial(tiled, int(needed), peak)

    def _as_asked(self, tiled: Tiled) -> SizedModel:
        """Tiles are planned at one size of a range, but a tiled model may need more at another."""
        if self.asked == tiled.sizes:
            return tiled.sized
        return tiled.model.at({name: size for name, size in self.asked.items() if name in tiled.model.free})

    def _fits(self, trial: Trial) -> bool:
        return trial.needed <= self.budget.usable
