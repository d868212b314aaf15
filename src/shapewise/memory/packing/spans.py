"""Buffers as lifetimes and sizes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Span(NamedTuple):
    """A buffer of `size` bytes that is live from `start` up to, but not including, `stop`."""

    start: int
    stop: int
    size: int


def lower_bound(spans: Sequence[Span]) -> int:
    """The most bytes live at once: no arena is smaller."""
    changes: defaultdict[int, int] = defaultdict(int)
    for start, stop, size in spans:
        if start < stop:
            changes[start] += size
            changes[stop] -= size
    return max(accumulate(changes[time] for time in sorted(changes)), default=0)


def height(spans: Sequence[Span], offsets: Sequence[int]) -> int:
    """The size of the arena that these offsets need."""
    return max((offset + span.size for span, offset in zip(spans, offsets)), default=0)


def on_sections(spans: Sequence[Span]) -> list[Span]:
    """The spans with their times compressed, keeping which ones overlap.

    Each unit of the new time is a section: one maximal set of spans that are live together.
    """
    starts = sorted({span.start for span in spans})
    last_starts = sorted({starts[bisect_left(starts, span.stop) - 1] for span in spans})
    return [Span(bisect_left(last_starts, start), bisect_left(last_starts, stop), size) for start, stop, size in spans]
