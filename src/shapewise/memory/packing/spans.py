"""Buffers as lifetimes and sizes."""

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
