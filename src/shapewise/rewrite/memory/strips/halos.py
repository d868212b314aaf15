"""How many more rows a strip must compute than it gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import lcm
from typing import NamedTuple

from shapewise.rewrite.memory.strips.schedule import Key, Step
from shapewise.rewrite.memory.strips.stencils import Margins


class Halo(NamedTuple):
    """Lengths in units. A unit is the shortest length that is a whole number of rows in each of the tensors."""

    unit: int  # in the measure of pitches
    before: int
    after: int
    least: int  # that a strip must give
    ends: int  # where padding wraps around: of `before` and `after`, so much is the two ends of the whole axis

    @property
    def both(self) -> int:
        return self.before + self.after


class Spoilage:
    """Follows the spoiled rows through steps in running order. A tensor that none of them makes has no such rows."""

    def __init__(self, pitch: Mapping[str, int], steps: Iterable[Step] = (), unit: int = 1) -> None:
        self._pitch, self._margins = pitch, dict[Key, Margins]()
        self._unit, self._widest, self._least, self._wraps = unit, Margins(), 0, False
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        assert step.stencil is not None
        margins = Margins()
        for at, reach in step.stencil.inputs.items():
            key = step.takes[at]
            margins = Margins(*map(max, margins, reach.margins_after(self._margins.get(key, Margins()))))
            self._unit = lcm(self._unit, self._pitch[key.name])
            self._least = max(self._least, reach.least * self._pitch[key.name])
            self._wraps |= reach.wraps
        for key in (step.makes[at] for at in step.stencil.outputs):
            self._margins[key], pitch = margins, self._pitch[key.name]
            self._unit = lcm(self._unit, pitch)
            self._widest = Margins(*(max(widest, rows * pitch) for widest, rows in zip(self._widest, margins)))

    @property
    def halo(self) -> Halo:
        front, back, spliced, least = (-(-length // self._unit) for length in (*self._widest, self._least))
        if not self._wraps:
            return Halo(self._unit, front, back, least + 1, 0)
        # Each strip then lies between the first and the last rows of the whole, so that the padding finds them.
        ends = max(spliced, front + back) + least + 1
        return Halo(self._unit, front + ends, max(back, spliced) + ends, least + 1, ends)
