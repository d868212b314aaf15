"""Placement in order of time, as a best-fit allocator would do it: quick however many spans are live."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from shapewise.memory.packing.spans import Span


def sweep(spans: Sequence[Span]) -> list[int]:
    """An offset for each span. Of those that start together, the longest-lived goes first."""
    gaps = _Gaps(sum(span.size for span in spans))
    offsets = [0] * len(spans)
    by_stop = sorted(range(len(spans)), key=lambda index: -spans[index].stop)
    for index in sorted(by_stop, key=lambda index: spans[index].start):
        while spans[by_stop[-1]].stop <= spans[index].start:
            ended = by_stop.pop()
            gaps.release(offsets[ended], offsets[ended] + spans[ended].size)
        offsets[index] = gaps.take(spans[index].size)
    return offsets


class _Gaps:
    """The free ranges of an arena so large that its top never runs out, and is never the best fit."""

    def __init__(self, total: int) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._high_of: dict[int, int] = {}
        self._low_of: dict[int, int] = {}
        self._add(0, 2 * total + 1)

    def take(self, size: int) -> int:
        room, low = self._by_size[bisect_left(self._by_size, (size, 0))]
        self._remove(low, low + room)
        if room > size:
            self._add(low + size, low + room)
        return low

    def release(self, low: int, high: int) -> None:
        if (below := self._low_of.get(low)) is not None:
            self._remove(below, low)
            low = below
        if (above := self._high_of.get(high)) is not None:
            self._remove(high, above)
            high = above
        self._add(low, high)

    def _add(self, low: int, high: int) -> None:
        insort(self._by_size, (high - low, low))
        self._high_of[low], self._low_of[high] = high, low

    def _remove(self, low: int, high: int) -> None:
        del self._by_size[bisect_left(self._by_size, (high - low, low))], self._high_of[low], self._low_of[high]
