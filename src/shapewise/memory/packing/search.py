"""A backtracking search for a packing under a given capacity.

It builds from the bottom up. Each step goes to the tightest section, descends from there to a valley of the
skyline, and lays a span in it; on backtracking, that span has to rest on one of its neighbours instead. An
attempt ends after a few dead ends, and the sections that overflowed count as tighter in the next.
"""

from collections import deque
from collections.abc import Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray

from shapewise.memory.packing.spans import Span

_DEAD_ENDS = 100  # in one attempt
_STEP_OVERHEAD = 8_000  # numpy's fixed cost for a step, in array elements
_PLACED = 1 << 61  # the floor given to a placed span, so that it is never chosen again
_SIZE_BITS = 59  # sizes are scaled until their sum has at most this many, so that int64 never overflows

_Integers = NDArray[np.int64]


def step_cost(spans: Sequence[Span]) -> int:
    """The work of one step, in array elements. An attempt that succeeds takes at least a step for each span."""
    return _STEP_OVERHEAD + sum(span.stop - span.start + 1 for span in spans)


class Search:
    """Attempts at one set of spans, whose times are sections. `work` counts their cost so far."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.work = 0
        self._step_cost = step_cost(spans)
        self._unit = 1 << max(0, sum(span.size for span in spans).bit_length() - _SIZE_BITS)
        self._starts = np.array([span.start for span in spans], np.int64)
        self._stops = np.array([span.stop for span in spans], np.int64)
        self._sizes = np.array([-(-span.size // self._unit) for span in spans], np.int64)
        self._live = [np.flatnonzero((self._starts <= at) & (at < self._stops)) for at in range(self._stops.max())]
        self._all_live = np.concatenate(self._live)
        self._section_begins = np.cumsum([0, *map(len, self._live[:-1])])
        self._loads = np.add.reduceat(self._sizes[self._all_live], self._section_begins)
        self._blame = np.ones(len(self._live))
        self._random = Random(0)

    def attempt(self, capacity: int, work_limit: int) -> list[int] | None:
        """Offsets that fit the capacity, if this attempt finds some."""
        capacity //= self._unit
        preference = self._preference()
        floors = np.zeros_like(self._sizes)  # the lowest offset that each span can still take
        loads = self._loads.copy()  # what is yet to be placed in each section
        offsets = np.zeros_like(floors)
        choices: deque[tuple[int, _Integers, _Integers]] = deque(maxlen=_DEAD_ENDS)
        dead_ends = 0
        while self.work < work_limit and dead_ends < _DEAD_ENDS:
            self.work += self._step_cost
            skyline = np.minimum.reduceat(floors[self._all_live], self._section_begins)
            constraints = np.where(loads, skyline + loads, 0)
            fullest = constraints.argmax()
            if constraints[fullest] == 0:
                return [int(offset) * self._unit for offset in offsets]
            if constraints[fullest] <= capacity:
                # The extra 2% keeps the tightness of a full section finite, so that earlier overflows break the tie.
                tightness = np.where(loads, self._blame / (1.02 * capacity - constraints), 0)
                span = self._in_valley(int(tightness.argmax()), skyline, floors, preference)
                choices.append((span, floors.copy(), loads.copy()))
                offsets[span] = floors[span]
                np.maximum(floors, floors[span] + self._sizes[span], out=floors, where=self._neighbours(span))
                floors[span] = _PLACED
                loads[self._starts[span] : self._stops[span]] -= self._sizes[span]
                continue
            self._blame[fullest] += 1
            dead_ends += 1
            if not choices:
                break
            span, floors, loads = choices.pop()
            floors[span] = (floors + self._sizes)[self._neighbours(span)].min(initial=capacity)
        return None

    def _preference(self) -> NDArray[np.float64]:
        """Which spans go lower: the long-lived or those of large area, a little shuffled in each attempt."""
        preference = np.array([1 + 2 * self._random.random() for _ in self._sizes], np.float64)
        preference *= self._stops - self._starts
        if self._random.random() < 0.25:
            preference *= self._sizes
        return preference

    def _in_valley(self, section: int, skyline: _Integers, floors: _Integers, preference: NDArray[np.float64]) -> int:
        """A span in or downhill of this section, under which nothing else could go."""
        while True:
            live = self._live[section]
            span = int(live[np.where(floors[live] == skyline[section], preference[live], 0).argmax()])
            lowest = self._starts[span] + skyline[self._starts[span] : self._stops[span]].argmin()
            if skyline[lowest] == skyline[section]:
                return span
            section = lowest

    def _neighbours(self, span: int) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = (self._starts < self._stops[span]) & (self._stops > self._starts[span])
        mask[span] = False
        return mask
