"""Sets of integers that repeat within each of a few stretches, however far apart those lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd, inf, lcm
from typing import NamedTuple, Protocol, TypeVar

MAX_PERIOD = 1 << 13


class Irregular(Exception):
    """No short periodic description was found."""


class _Stretch(Protocol):
    @property
    def start(self) -> int: ...


_S = TypeVar("_S", bound=_Stretch)


def stretches(parts: Sequence[_S], end: float = inf) -> Iterator[tuple[_S, float]]:
    """Each part with the place where the next one starts."""
    return zip(parts, [*(part.start for part in parts[1:]), end])


def overlaps(left: Sequence[_S], right: Sequence[_S], end: float = inf) -> Iterator[tuple[int, float, _S, _S]]:
    """(start, stop, a, b) for each stretch in which neither side changes parts."""
    i = j = 0
    while True:
        a_stop = left[i + 1].start if i + 1 < len(left) else end
        b_stop = right[j + 1].start if j + 1 < len(right) else end
        start, stop = max(left[i].start, right[j].start), min(a_stop, b_stop)
        if start < stop:
            yield start, stop, left[i], right[j]
        if stop == end:
            return
        i, j = i + (a_stop == stop), j + (b_stop == stop)


def fitted(period: float, start: int, stop: float) -> int:
    """The period, or the length of the stretch if that is shorter."""
    if stop != inf:
        period = min(period, stop - start)
    if period > MAX_PERIOD:
        raise Irregular
    return int(period)


class Pattern(NamedTuple):
    """From `start` on, x is a member where bit (x - start) % period is set."""

    start: int
    period: int
    bits: int

    def window(self, start: int, count: int) -> int:
        """The bits for `count` integers from `start`."""
        shift = (start - self.start) % self.period
        bits, width = self.bits, self.period
        while width < shift + count:
            bits, width = bits | bits << width, 2 * width
        return bits >> shift & (1 << count) - 1

    def shortest(self) -> Pattern:
        """The same with its smallest period."""
        text = f"{self.bits:0{self.period}b}"
        period = (text + text).index(text, 1)
        return Pattern(self.start, period, self.bits & (1 << period) - 1)


@dataclass(frozen=True, slots=True)
class IntegerSet:
    """Each pattern holds until the next one starts. Nothing below the first is a member."""

    patterns: tuple[Pattern, ...]

    @staticmethod
    def of(patterns: Sequence[Pattern]) -> IntegerSet:
        kept: list[Pattern] = []
        for pattern, stop in stretches(patterns):
            if pattern.start < stop:
                short = pattern.shortest()
                last = kept[-1] if kept else None
                if not last or (last.period, last.window(short.start, last.period)) != short[1:]:
                    kept.append(short)
        return IntegerSet(tuple(kept))

    @staticmethod
    def between(low: int, high: float) -> IntegerSet:
        ending = [] if high == inf else [Pattern(max(int(high) + 1, low), 1, 0)]
        return IntegerSet.of([Pattern(low, 1, 1), *ending])

    def __and__(self, other: IntegerSet) -> IntegerSet:
        return self._combine(other, lambda a, b: a & b)

    def __or__(self, other: IntegerSet) -> IntegerSet:
        return self._combine(other, lambda a, b: a | b)

    def __sub__(self, other: IntegerSet) -> IntegerSet:
        return self._combine(other, lambda a, b: a & ~b)

    def __bool__(self) -> bool:
        return next(self.upward(), None) is not None

    def _combine(self, other: IntegerSet, merge: Callable[[int, int], int]) -> IntegerSet:
        before = Pattern(min(self.patterns[0].start, other.patterns[0].start), 1, 0)
        patterns = []
        for start, stop, a, b in overlaps((before, *self.patterns), (before, *other.patterns)):
            period = fitted(lcm(a.period, b.period), start, stop)
            patterns.append(Pattern(start, period, merge(a.window(start, period), b.window(start, period))))
        return IntegerSet.of(patterns)

    def upward(self, first: float = -inf) -> Iterator[int]:
        """The members from `first` on, in rising order."""
        for pattern, stop in stretches(self.patterns):
            x = int(max(first, pattern.start))
            while pattern.bits and x < stop:
                ahead = pattern.window(x, pattern.period)
                x += (ahead & -ahead).bit_length()
                if x <= stop:
                    yield x - 1

    def downward(self, first: int) -> Iterator[int]:
        """The members from `first` down."""
        for pattern, stop in reversed(list(stretches(self.patterns))):
            above = int(min(first + 1, stop))
            while pattern.bits and above > pattern.start:
                above -= pattern.period
                above += pattern.window(above, pattern.period).bit_length() - 1
                if above >= pattern.start:
                    yield above

    def span(self) -> tuple[int, float]:
        """The least and the greatest member of a set that has some."""
        last = self.patterns[-1]
        return next(self.upward()), inf if last.bits else next(self.downward(last.start))

    def step(self) -> int:
        """The greatest number that divides the distance between any two members: 0 where there is only one."""
        low, step = next(self.upward()), 0
        for pattern, stop in stretches(self.patterns):
            for value in self.upward(pattern.start):
                if step == 1 or value >= min(stop, pattern.start + 2 * pattern.period):
                    break
                step = gcd(step, value - low)
        return step
