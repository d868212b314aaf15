"""Meeting a budget in a runtime, with a tiler that knows only the peak of the live tensors.

What a runtime needs mostly falls with that peak, but in steps, and each Loop adds a little. So the search tries a few
limits on the peak, and judges each result by what the runtime needs for that very model.
"""

from __future__ import annotations

from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import at_larger_branches
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.sizes import Asked
from shapewise.memory.budget import ARENA, Budget
from shapewise.results.needs import count_for, needed_by
from shapewise.rewrite.memory.shortfall import shortfall
from shapewise.rewrite.memory.tiled import Tiled, TileWithin

_STEPS_DOWN, _STEPS_UP = 3, 3  # the most limits that are tried before one fits, and after
_MARGIN = 15 / 16  # a guess aims this far below the budget, so that it seldom misses by a little
_WORTH_TRYING = 9 / 8  # a limit that is higher by less helps only where tiles are very short
_ABOVE_THE_LOWEST = 5 / 4


class Trial(NamedTuple):
    tiled: Tiled
    needed: int  # the bytes that count against the budget


class Point(NamedTuple):
    """A trial's figures, without its model."""

    peak: int
    needed: int


def cheapest_that_fits(whole: Tiled, within: TileWithin, budget: Budget, asked: Asked) -> Trial:
    """A result must fit at every size that was `asked`. Raises BudgetError where no tiling that was tried does."""
    return _Search(whole, within, budget, asked).result()


class _Search:
    def __init__(self, whole: Tiled, within: TileWithin, budget: Budget, asked: Asked) -> None:
        self.within, self.budget, self.asked = within, budget, asked
        self.whole = self.last = self._judged(whole)
        self.too_much = [Point(whole.peak, self.whole.needed)]  # the trials that did not fit

    def result(self) -> Trial:
        if self._fits(self.whole):
            return self.whole
        limit, trial = self._descend()
        return trial if self.budget.runtime == ARENA else self._ascend(limit, trial)

    def _descend(self) -> tuple[int, Trial]:
        """The first limit that fits, and its trial."""
        # The first guess takes all but the weights to shrink with the peak, which for an arena is exact.
        weights = int(self.whole.tiled.sized.weight_bytes) if self.budget.weights else 0
        limit = self._between(Point(0, weights), self.too_much[0])
        for _ in range(_STEPS_DOWN):
            if self._fits(trial := self._tried(limit)):
                return limit, trial
            if trial.tiled.peak > limit:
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
            trials.append(self._tried(limit := int(lowest.tiled.peak * _ABOVE_THE_LOWEST)))
            if self._fits(trials[-1]):
                return limit, trials[-1]
        least = min(trials, key=lambda trial: trial.needed)
        worst = self._as_asked(least.tiled).at_worst(count_for(self.budget))
        raise shortfall(at_larger_branches(worst), least.needed, self.budget)

    def _ascend(self, limit: int, best: Trial) -> Trial:
        """A higher limit gives fewer and longer tiles. Find one that still fits, below the next that did not."""
        for _ in range(_STEPS_UP):
            reached = max(limit, best.tiled.peak)
            above = min((each for each in self.too_much if each.peak > reached), default=None)
            if above is None:
                break
            guess = self._between(Point(best.tiled.peak, best.needed), above)
            guess = reached + int(max(guess - reached, 0) * _MARGIN)
            if guess <= limit * (_WORTH_TRYING if best.tiled.has_low_loop_overhead else 1):
                break
            if self._fits(trial := self._tried(guess)):
                limit, best = guess, trial
            elif trial.tiled.peak <= reached:
                break
        return best

    def _between(self, low: Point, high: Point) -> int:
        """The peak at which the line through these meets the budget. Half the lower peak where it does not rise."""
        if high.needed <= low.needed or high.peak <= low.peak:
            return low.peak // 2
        return max(
            0, low.peak + (self.budget.usable - low.needed) * (high.peak - low.peak) // (high.needed - low.needed)
        )

    def _tried(self, limit: int) -> Trial:
        if (tiled := self.within(limit)) is not self.last.tiled:
            self.last = self._judged(tiled)
        if not self._fits(self.last):
            self.too_much.append(Point(tiled.peak, self.last.needed))
        return self.last

    def _judged(self, tiled: Tiled) -> Trial:
        require_settled(needed := needed_by(self._as_asked(tiled), self.budget), "a memory budget")
        return Trial(tiled, int(needed))

    def _as_asked(self, tiled: Tiled) -> SizedModel:
        """Tiles are planned at one size of a range, but a tiled model may need more at another."""
        if self.asked == tiled.sizes:
            return tiled.sized
        return tiled.model.at({name: size for name, size in self.asked.items() if name in tiled.model.free})

    def _fits(self, trial: Trial) -> bool:
        return trial.needed <= self.budget.usable
